"""One committed history, whatever the host does with its files and its copies of the agent."""

import asyncio
import shutil

import pytest

from attest.broker.runs import checkpoints
from attest.errors import Refused, Unavailable
from tests.enclave.services.sealed.support import read_tree

pytestmark = pytest.mark.slow

SHOWS = "print(Path('f').read_text())"


def writes(text):
    return f"Path('f').write_text({text!r}); checkpoint()"


async def refusal(stage, job):
    result = await stage.run(job, "print('the agent ran')")
    assert (result.report.outcome, result.stdout) == ("refused", b""), result
    return result.report.code


async def test_the_host_cannot_roll_back_mix_truncate_or_withhold(stage):
    order, earlier, later = await stage.order(), stage.folder / "earlier", stage.folder / "later"
    await stage.killed(order, writes("old"))
    old = {path.suffix: path.read_bytes() for path in stage.files(order)}
    shutil.copytree(stage.out, earlier)
    await stage.killed(order, writes("new"))
    shutil.copytree(stage.out, later)
    state = stage.out / f"{order}.state"
    root = state / f"{(await stage.broker.state(order)).head.name}.root"
    pack = state / f"{root.read_bytes().split(bytes([10]))[0].split()[-1].decode()}.pack"

    def go_back():
        shutil.rmtree(stage.out)
        shutil.copytree(earlier, stage.out)

    for tamper, code in [
        (go_back, "checkpoint-missing"),
        (lambda: shutil.rmtree(stage.out), "checkpoint-missing"),
        (pack.unlink, "checkpoint-missing"),
        (lambda: root.write_bytes(old[".root"]), "checkpoint-mismatch"),
        (lambda: pack.write_bytes(old[".pack"]), "checkpoint-mismatch"),
        (lambda: pack.write_bytes(pack.read_bytes()[:-1]), "checkpoint-mismatch"),
    ]:
        tamper()
        left = stage.files(order)
        assert await refusal(stage, order) == code
        assert stage.files(order) == left  # so putting back the one file is enough
        with pytest.raises(Refused) as refused:
            await stage.opened(order)
        assert refused.value.code == code.replace("checkpoint-mismatch", "bad-sealed-file")
        assert not (stage.folder / "opened").exists()
        shutil.copytree(later, stage.out, dirs_exist_ok=True)
    assert await stage.output(order, SHOWS) == "new\n"


TWIN = """
Path('f').write_text('first'); checkpoint()
print(flush=True)
while True:
    Path('g').write_text(str(time.time()))
    try:
        checkpoint()
    except Refused as refusal:
        print(refusal.code, flush=True)
        time.sleep(600)
    time.sleep(0.2)
"""


async def test_a_stale_twin_can_commit_nothing(stage):
    order = await stage.order()
    twin = await stage.start(order, TWIN)
    assert await stage.output(order, SHOWS + "\nPath('f').write_text('second')") == "first\n"
    while b"lease-replaced" not in twin.output.seen:
        assert not twin.done(), twin.result()
        await asyncio.sleep(0.05)
    twin.cancel()
    await asyncio.wait([twin])
    assert read_tree(await stage.opened(order))["f"] == b"second"


async def test_a_successor_ends_its_predecessors_lease_and_is_the_only_one(stage):
    job = await stage.job()
    twin = await stage.start(job, writes("first") + "; print(flush=True); time.sleep(600)")
    passed_over, successor = await stage.job(after=job), await stage.job(after=job)
    assert await refusal(stage, passed_over) == "state-moved"
    assert await stage.output(successor, SHOWS) == "first\n"
    assert (await stage.broker.job(job)).state == "never-closed"
    assert await stage.broker.leases() == []  # so it can neither renew nor spend
    twin.cancel()
    await asyncio.wait([twin])


async def test_a_commit_whose_answers_are_lost_counts_once(stage, monkeypatch):
    commit, asked = checkpoints.Checkpointing.commit, []

    async def losing(self, caller, request):
        answer = await commit(self, caller, request)
        asked.append(request.number)
        if len(asked) <= 5:  # every attempt of the first call
            raise Unavailable("The answer was lost.")
        return answer

    monkeypatch.setattr(checkpoints.Checkpointing, "commit", losing)
    code = """
    try:
        Path('f').write_text('one'); checkpoint()
    except Unavailable:
        Path('f').write_text('two'); print(checkpoint(), end='')
    """
    job = await stage.job()
    assert await stage.killed(job, code) == "2\n"
    assert asked == [1] * 6 + [2]
    assert [read_tree(await stage.opened(job, n)) for n in (1, 2)] == [{"f": b"one"}, {"f": b"two"}]


async def test_an_agent_cannot_push_out_the_history_and_its_owner_goes_back(stage):
    order = await stage.order()
    poisons = """
    import json, socket
    for _ in range(12):
        Path('f').write_bytes(os.urandom(300_000)); checkpoint()
    with socket.create_connection(('127.77.255.0', 7001)) as runner:
        runner.sendall(json.dumps({'kind': 'commitment', 'statement': 'a.b.c'}).encode() + b'\\n')
        print(runner.makefile().readline(), end='')
    """
    await stage.killed(order, writes("sound"))
    assert "refuses this commitment" in await stage.killed(order, poisons)
    history = (await stage.broker.state(order)).history
    assert len(history) <= 5  # an hour may have begun meanwhile
    assert sum(stage.files(order).values()) < 5 * 350_000
    await stage.restore(order, history[0].number)
    assert await stage.output(order, SHOWS) == "sound\n"


async def test_files_that_the_host_loses_during_a_run_are_sent_again(stage):
    order = await stage.order()
    code = """
    Path('f').write_text('kept'); first = checkpoint()
    print(flush=True)
    for number in range(10**6):
        Path('g').write_text(str(number)); checkpoint()
        time.sleep(0.2)
    """
    running = await stage.start(order, code)
    for path in stage.files(order):
        path.unlink(missing_ok=True)
    lost_at = (await stage.broker.state(order)).number
    while (await stage.broker.state(order)).number < lost_at + 2:
        assert not running.done(), running.result()
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    assert read_tree(await stage.opened(order))["f"] == b"kept"
