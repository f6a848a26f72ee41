import pytest

from tests.agents import write_agent
from tests.support import enclave


@pytest.mark.slow
def test_dev_ignores_a_master_key_that_is_meant_for_a_real_broker(tmp_path):
    manifest = write_agent(tmp_path / "a", "print('ran')", attestation={"tpm": False})
    for name, value in [("KEY", "ab" * 32), ("KEY_FILE", tmp_path / "absent")]:
        env = {"ENCLAVE_HOME": tmp_path / "home", f"ENCLAVE_MASTER_{name}": value}
        done = enclave("run", manifest, "--dev", env=env)
        assert done.stdout == "ran\n", done.stderr
