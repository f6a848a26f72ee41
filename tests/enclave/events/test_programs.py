"""The agent chooses the name of a missing program, so only a plain one reaches the advice."""

from tests.enclave.events.support import EXITED


async def test_only_a_name_that_the_manifest_would_take_is_suggested(hear, recorder):
    for name in (b'a"]\n[[network]]', b"../a", b"-a", b"a b", b"\xff", b"a" * 64, b"g++"):
        hear(b"program 0 " + name)
    [denial] = (await recorder.finish(EXITED)).denials
    assert denial.allow.endswith('\nprograms = ["g++"]')
