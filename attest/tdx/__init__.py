"""Intel TDX: a trust domain's event log, held against its quote. attest.sgx verifies the quote."""

from attest.tdx.ccel import UnverifiedCcel, is_ccel, replay_ccel

__all__ = ["UnverifiedCcel", "is_ccel", "replay_ccel"]
