"""The same agents on the rehearsal and under gramine-direct, with the same outcome on both."""

import ast
import errno

import pytest
import pytest_asyncio

import enclave
from enclave.guest.shim.differences import DIFFERENCES
from enclave.jail import syscalls
from enclave.services.rehearsal import calls
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.services.rehearsal.cases import CASES, LIMITS, MET, WITH_EDMM, write_sample

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=["sim", pytest.param("gramine-direct", marks=needs_gramine)],
)
async def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    manifest = write_sample(folder / "agent", limits=LIMITS)
    await enclave.build(manifest, folder / "bundle", dev=True, backend=request.param)
    async with enclave.Runner(dev=True, backend=request.param) as runner:
        yield lambda code: runner.run(
            folder / "bundle", args=[code], mounts={"/out": tmp_path_factory.mktemp("out")}
        )


@pytest.mark.parametrize("name", CASES)
async def test_the_outcome_is_the_same_and_the_difference_is_named(run, name):
    case = CASES[name]
    result = await run(case.source)
    report, stderr = result.report, result.stderr.decode()
    assert (result.stdout.decode().strip(), report.outcome) == (case.printed, case.outcome), stderr
    if report.backend == "sim":
        met = {each.name: each.how for each in report.differences if each.calls}
        if case.row != "optional_calls":
            met.pop("optional_calls", None)  # glibc and Python try some, and do without
        assert met == ({case.row: "met" if name in MET else "refused"} if case.row else {})
    else:
        named = [row for row, each in DIFFERENCES.items() if each.message in stderr]
        assert named == ([case.row] if case.row and DIFFERENCES[case.row].error else [])


@pytest.mark.parametrize("backend", ["sim", pytest.param("gramine-direct", marks=needs_gramine)])
async def test_with_edmm_a_child_dies_only_if_it_touches_its_parents_mapping(backend, tmp_path):
    manifest = write_sample(tmp_path / "agent", limits={**LIMITS, "edmm": True})
    await enclave.build(manifest, tmp_path / "bundle", dev=True, backend=backend)
    async with enclave.Runner(dev=True, backend=backend) as runner:
        result = await runner.run(
            tmp_path / "bundle", args=[WITH_EDMM.source], mounts={"/out": tmp_path / "out"}
        )
    assert result.stdout.decode().strip() == WITH_EDMM.printed, result.stderr
    told = [each.message for each in result.report.differences if each.how == "refused"]
    assert DIFFERENCES[WITH_EDMM.row].message in " ".join([*told, result.stderr.decode()])


# With such arguments these would block, end the process, or start another. The last four
# answer ENOSYS to a command that they do not know.
_NOT_TRIED = """exit exit_group fork vfork clone pause rt_sigreturn restart_syscall rt_sigsuspend
    alarm brk close_range futex arch_prctl getitimer setitimer"""


async def test_the_same_system_calls_are_lacking(run):
    allowed = {
        rule.name for rule in syscalls.rules(pinned=False) if not rule.where and not rule.error
    }
    numbers = {name: calls.number_of(name) for name in allowed - {*_NOT_TRIED.split(), "rseq"}}
    result = await run(
        "call, bad = ctypes.CDLL(None, use_errno=True).syscall, ctypes.create_string_buffer(9999)\n"
        "def lacks(number):\n"
        "    ctypes.memset(bad, 0, 9999), ctypes.set_errno(0)\n"
        "    failed = call(number, bad, bad, bad, bad, bad, bad) < 0\n"
        "    return failed and ctypes.get_errno() == errno.ENOSYS\n"
        f"print([name for name, number in {numbers!r}.items() if number >= 0 and lacks(number)])"
    )
    assert result.exit_code == 0, result.stderr
    expected = {name for name, (_, error) in calls.ALWAYS_REFUSED.items() if error == errno.ENOSYS}
    assert set(ast.literal_eval(result.stdout.decode())) == expected & numbers.keys()
