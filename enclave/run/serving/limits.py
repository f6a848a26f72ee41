"""Which of a manifest's limits a service that is kept running cannot live with."""

from attest.errors import BadInput
from enclave.config import BundleConfig

MIN_TIME = 86400.0  # seconds


def require_lasting(config: BundleConfig) -> None:
    """Refuse a server that still has a batch job's `time`, as `enclave init` writes it."""
    if config.listen and (seconds := config.limits.time) and seconds < MIN_TIME:
        raise BadInput(
            f"`time` under [limits] would end this service, and its requests, every {seconds:g} s.",
            "Remove it, or set it to a day or more, and rebuild.",
        )
