from tests.attest.tpm.conftest import blank_tpm, evidence, identity, tpm, tpm_state, tpm_vendor

__all__ = ["blank_tpm", "evidence", "identity", "tpm", "tpm_state", "tpm_vendor"]
