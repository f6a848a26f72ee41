"""What an agent gets from a room, and what a snippet gets from being in one."""

import asyncio
import contextlib
import errno

import jsonschema
import pytest
from msgspec.structs import replace

import enclave.services.rooms.room
from enclave.contract import layout
from enclave.contract.rooms import MAX_INPUT_BYTES, ROOMS_ADDRESS
from enclave.services.rooms.service import MAX_ROOMS
from tests.enclave.run.processes import alive, descendants
from tests.enclave.services.rooms.support import LIMITS, agent, calls
from tests.support import failing_accept


@pytest.fixture
def jails(monkeypatch):
    """Every room's jail, and the most that were alive at once."""
    start_jail = enclave.services.rooms.room.start_jail

    class Jails(list):
        most = 0

    @contextlib.asynccontextmanager
    async def watched(spec):
        async with start_jail(spec) as jail:
            jails.append(jail)
            jails.most = max(jails.most, sum(not each.has_ended for each in jails))
            yield jail

    jails = Jails()
    monkeypatch.setattr(enclave.services.rooms.room, "start_jail", watched)
    return jails


async def test_a_snippet_runs_as_a_script_beside_the_files_passed(scene):
    summed, failed, silent = await agent(
        scene,
        """
        code = "import helper; print(__name__, helper.total(open('in/a.bin', 'rb').read()))"
        call(code, {"in/a.bin": bytes([1, 255]), "helper.py": "total = sum"})
        call("print('so far'); 1 / 0")
        call("import os; os._exit(7)")
        """,
    )
    assert (summed["outcome"], summed["exit_code"], summed["signed"]) == ("exited", 0, True)
    assert summed["text"] == "__main__ 256"
    assert failed["text"].startswith("so far\n[stderr]\nTraceback")
    assert failed["text"].endswith("ZeroDivisionError: division by zero\n[exit code 1]")
    assert "/enclave/guest" not in failed["stderr"]
    assert silent["text"] == "[exit code 7]"


@pytest.mark.slow
async def test_a_call_outlasts_a_failed_accept(scene, monkeypatch):
    failures = failing_accept(monkeypatch, errno.EMFILE, at=ROOMS_ADDRESS)
    [answer] = await calls(scene, "print(1)")
    assert (answer["text"], failures) == ("1", [])


async def test_the_broker_audits_each_room_and_gives_it_no_lease(scene, owner):
    await calls(scene, "pass")
    records = [entry.fields for entry in await scene.broker.audit_page()]
    [vouched] = [record["details"] for record in records if record["action"] == "room"]
    assert (vouched["room"], vouched["lease"]) == (owner.room, scene.result.report.lease)
    assert owner.room != scene.result.report.measurement
    assert [lease.id for lease in await scene.broker.leases(ended=True)] == [vouched["lease"]]


EXPLORE = """
import importlib.util, os
paths = ['/app/notes.txt', '/app/agent.py', '/data', '/run/secrets/pem', '/enclave/room',
         '/enclave/modules/agent.index']
print([os.path.exists(path) for path in paths], 'KEY' in os.environ,
      [any(word in open(path).read() for word in ('example.test', '/run/secrets'))
       for path in ('/etc/hosts', '/enclave/config.json')],
      bool(importlib.util.find_spec('enclave_agent')), file=out)
"""


async def test_a_room_has_nothing_of_the_agents(scene):
    room, control = await agent(
        scene,
        f"""
        import io
        call("from sys import stdout as out" + {EXPLORE!r})
        exec({EXPLORE!r}, {{"out": (out := io.StringIO())}})
        print(json.dumps(out.getvalue()))
        """,
    )
    assert control == f"{[True] * 6} True [True, True] True\n"
    assert room["stdout"] == control.replace("True", "False")


async def test_a_snippet_reaches_neither_the_runner_nor_the_broker(scene):
    addresses = [layout.RUNNER_ADDRESS, layout.BROKER_ADDRESS, ROOMS_ADDRESS]
    dial = f"import socket; dialled = [socket.socket().connect_ex(a) for a in {addresses}]"
    held = "[os.readlink(e.path).partition(':')[0] for e in os.scandir('/proc/self/fd')][:-1]"
    room, control = await agent(
        scene,
        f"""
        call({f"import os; print({held}); {dial}; print(all(dialled))"!r})
        {dial}
        print(dialled)
        """,
    )
    assert control == [0, 0, 0]
    assert room["stdout"] == "['/dev/null', 'pipe', 'pipe']\nTrue\n"


async def test_a_snippet_shares_no_standard_stream_with_the_host(scene, monkeypatch, tmp_path):
    start_jail, console = enclave.services.rooms.room.start_jail, tmp_path / "console"
    console.write_text("from the host")
    with open(console, "a+") as file:
        file.seek(0)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), file.fileno())
        monkeypatch.setattr(
            enclave.services.rooms.room,
            "start_jail",
            lambda spec: start_jail(replace(spec, **streams)),
        )
        [result] = await calls(scene, "import sys; print([sys.stdin.read()]); sys.exit('said')")
    assert (result["stdout"], result["stderr"]) == ("['']\n", "said\n")
    assert console.read_text() == "from the host"


async def test_each_call_has_a_fresh_room_and_none_outlives_the_run(scene, jails):
    leave = "import os, time; open('/tmp/left', 'w'); os.fork() or time.sleep(60); print('left')"
    look = "import os; print(os.listdir('/tmp'), sum(map(str.isdigit, os.listdir('/proc'))))"
    left, looked = await calls(scene, leave, look)
    assert (left["text"], looked["text"]) == ("left", "['work'] 3")
    assert len(jails) >= 2
    assert alive(jail.pid for jail in jails) == []


async def test_a_running_snippet_dies_with_a_cancelled_run(scene, jails, tamperer):
    run = asyncio.create_task(calls(scene, "import time; time.sleep(60)"))
    while not (tamperer.carried["snippet"] or run.done()):
        await asyncio.sleep(0.01)
    inside = [jails[0].pid, *descendants(jails[0].pid)]
    assert len(alive(inside)) == 2
    run.cancel()
    await asyncio.gather(run, return_exceptions=True)
    assert alive(inside) == []


async def test_a_room_that_died_while_it_waited_is_replaced(scene, jails, monkeypatch):
    booted = enclave.services.rooms.room.Room.__init__

    def first_one_dies(room, launch, jail, line):
        booted(room, launch, jail, line)
        if jail is jails[0]:
            jail.kill()

    monkeypatch.setattr(enclave.services.rooms.room.Room, "__init__", first_one_dies)
    [result] = await calls(scene, "print('served')")
    assert result["text"] == "served"


async def test_whatever_befalls_a_room_is_a_result_and_the_agent_goes_on(scene):
    crashed, hog, forks, supervisor, fine = await calls(
        scene,
        "import ctypes; print('before'); ctypes.string_at(0)",
        "held = [b'x' * 2**20 for _ in range(400)]",
        "import os, time\nfor n in range(40): os.fork() or (time.sleep(1), os._exit(0))\nos.wait()",
        "import os; os.kill(os.getppid(), 9)",
        "print('still here')",
    )
    assert (crashed["text"], crashed["exit_code"]) == ("before\n[crashed]", -11)
    assert (hog["outcome"], hog["signed"]) == ("memory-limit", False)
    assert "BlockingIOError" in forks["stderr"] or forks["outcome"] == "process-limit"
    assert (supervisor["outcome"], supervisor["signed"]) == ("crashed", False)
    assert fine["text"] == "still here"


@pytest.mark.slow
async def test_the_time_limit_holds_even_if_the_snippet_stops_its_supervisor(scene):
    [result] = await calls(scene, "import os, signal; os.kill(os.getppid(), signal.SIGSTOP)")
    assert (result["outcome"], result["signed"]) == ("time-limit", False)


async def test_a_time_out_returns_the_output_so_far(scene):
    [result] = await calls(scene, "import time; print('begun'); time.sleep(60)")
    assert (result["text"], result["signed"]) == ("begun\n[stopped at the time limit]", True)


async def test_output_is_capped_and_made_plain(scene):
    flood, tricks, escapes = await calls(
        scene,
        "import sys; print('x' * 2**22); print('end', file=sys.stderr)",
        r"print('\x1b]0;title\x07 \x9b2J a\rb \u202eéω\U000e0041\ttab')",
        r"print('\x1b' * 4000)",
    )
    assert (flood["stdout"], flood["stderr"], flood["truncated"]) == ("x" * 4096, "end\n", True)
    assert tricks["stdout"] == r"\x1b]0;title\x07 \x9b2J a\rb \u202eéω\U000e0041" + "\ttab\n"
    assert (escapes["stdout"], escapes["truncated"]) == (r"\x1b" * 1024, True)


async def test_a_secret_neither_enters_nor_leaves(scene, owner, tamperer):
    results = await agent(
        scene,
        """
        import base64
        key, pem = os.environ["KEY"], open("/run/secrets/pem", "rb").read()
        call(f"key = {key!r}")
        call("pass", {"a.txt": base64.b64encode(b"x" + pem)})
        call("pass", {key: ""})
        smuggled = f"import sys; key = bytes(n - 1 for n in {[n + 1 for n in key.encode()]})\\n"
        call(smuggled + "print(key.hex(), file=sys.stderr)")
        call(smuggled + "print('x' * 4066 + key.decode())")
        call(smuggled + "print(len(key))")
        """,
    )
    assert [each.get("raised") for each in results[:3]] == ["secret-in-snippet"] * 3
    assert "the secret 'pem'" in results[1]["text"]
    assert len(tamperer.carried["wish"]) == 3
    withheld = "[output withheld, because it held a secret]"
    assert [each["text"] for each in results[3:]] == [withheld, withheld, "43"]
    assert not any(value in str(results) for value in owner.secrets.values())


async def test_what_is_withheld_does_not_confirm_a_guess_at_a_secrets_start(scene):
    """Or a script could learn a key letter by letter, from a prefix that all such keys share."""
    right, wrong = await agent(
        scene,
        """
        start = os.environ["KEY"][:12].encode().hex()
        for guess in (start, start[:-1] + "z"):
            call(f"print('.' * {4096 - len(guess)} + {guess!r} + '.')")
        """,
    )
    assert [(each["outcome"], each["truncated"]) for each in (right, wrong)] == [
        ("exited", True)
    ] * 2


async def test_calls_are_counted_and_rooms_at_once_are_bounded(scene, jails):
    results = await agent(
        scene,
        f"""
        from concurrent.futures import ThreadPoolExecutor
        def attempt(number):
            try:
                return enclave_agent.run_code(f"print({{number}})").stdout == f"{{number}}\\n"
            except enclave_agent.Refused as refusal:
                return refusal.code
        for each in ThreadPoolExecutor(8).map(attempt, range({LIMITS["calls"] + 2})):
            print(json.dumps(each))
        """,
    )
    assert sorted(results, key=str) == [True] * LIMITS["calls"] + ["too-many-calls"] * 2
    assert (len(jails), jails.most <= MAX_ROOMS) == (LIMITS["calls"], True)
    assert ["calls that [exec] allows" in each.reason for each in scene.result.report.denials] == [
        True
    ]


async def test_bad_input_is_named(scene):
    bad = await agent(
        scene,
        f"""
        call(b"pass")
        call("pass", ["a.txt"])
        call("pass", {{"a": 1}})
        for name in ("../a", "/etc/a", "", "a\\0", "a" * 256, "__snippet__.py"):
            call("pass", {{name: ""}})
        call("pass", {{"a/b": "", "a": ""}})
        call("pass", {{str(n): "" for n in range(257)}})
        call("pass", {{"a": bytes({MAX_INPUT_BYTES})}})
        """,
    )
    assert [each["raised"] for each in bad] == ["TypeError"] * 3 + ["ValueError"] * 9


@pytest.mark.slow
async def test_the_largest_input_is_taken(scene):
    [largest] = await agent(
        scene,
        f"""
        code = "import os; print(os.path.getsize('a') + os.path.getsize(__file__))"
        call(code, {{"a": bytes({MAX_INPUT_BYTES} - len(code))}})
        """,
    )
    assert largest["text"] == str(MAX_INPUT_BYTES)


async def test_junk_on_the_line_costs_the_run_one_call_and_no_more(scene):
    [result] = await agent(
        scene,
        f"""
        import socket
        for junk in (b"[[[", b'{{"kind": "snippet"}}', b'{{"kind": "wish", "body": "?"}}'):
            with socket.socket() as line:
                line.connect({ROOMS_ADDRESS})
                line.sendall(junk + b"\\n")
                assert line.recv(1) == b""
        call("print('served')")
        """,
    )
    assert result["text"] == "served"


async def test_the_tool_definitions_describe_run_code(scene):
    chat, responses, anthropic, result = await agent(
        scene,
        """
        for shape in ("openai", "openai-responses", "anthropic"):
            print(json.dumps(enclave_agent.code_tool(shape)))
        print(json.dumps(str(enclave_agent.run_code(**{"code": "print(6 * 7)"}))))
        """,
    )
    assert responses == {"type": "function", **chat["function"]}
    assert anthropic.keys() == {"name", "description", "input_schema"}
    assert anthropic["input_schema"] == responses["parameters"]
    jsonschema.validate({"code": "print(6 * 7)"}, anthropic["input_schema"])
    assert (anthropic["name"], result) == ("run_code", "42")
    assert "2 seconds" in anthropic["description"]
