"""What a caller demands of a service, beyond the broker's word for it. No I/O."""

from collections.abc import Mapping

import msgspec

from attest.errors import Refused
from attest.identity import BrokerIdentity
from attest.services.statement import AttestedService, verify_certificate


class Expected(msgspec.Struct, frozen=True, kw_only=True):
    """None demands nothing. An empty list refuses everything."""

    broker: BrokerIdentity
    simulated: bool = False  # whether a simulated platform will do
    agent: str | None = None
    measurements: tuple[str, ...] | None = None
    boot: Mapping[str, str] = {}  # what a VM must have booted, by the keys of a grant
    max_age: float | None = None  # seconds since the service last attested

    @property
    def names_the_service(self) -> bool:
        """If so, the host name is only a way to reach it."""
        return self.agent is not None or self.measurements is not None

    def judge(self, certificate: bytes, host: str | None, at: float) -> AttestedService:
        """The service that proved this certificate's key, or Refused. None is any host name."""
        service = verify_certificate(certificate, self.broker, at)
        if service.simulated and not self.simulated:
            remedy = "Outside production, pass simulated=True to accept it."
            raise Refused("simulated-evidence", "The service's platform is simulated.", remedy)
        if self.agent not in (None, service.agent):
            cause = f"The agent {service.agent} answers, and not {self.agent}."
            raise Refused("wrong-agent", cause, "Check the address.")
        if self.measurements is not None and service.measurement not in self.measurements:
            raise Refused(
                "measurement-mismatch",
                f"The code that answers has measurement {service.measurement}, "
                f"and not {' or '.join(self.measurements) or 'any that is accepted'}.",
                "Ask its owner which build runs. `enclave diff` compares two bundles.",
            )
        if not self.names_the_service and host not in (None, *service.names):
            raise Refused(
                "wrong-name",
                f"The agent {service.agent} answers, and {host} is not among its names: "
                f"{', '.join(service.names) or 'it has none'}.",
                "Use one of those, or say which agent or bundle you expect.",
            )
        for key, value in self.boot.items():
            if (shown := service.claims.get(key)) != value:
                cause = f"The service's {key} is {shown or 'not attested'}, and not {value}."
                raise Refused("boot-mismatch", cause, "Ask its owner which image runs.")
        # A VM with an image of its own can name any code, even an SGX enclave's MRENCLAVE.
        unnamed = [keys[0] for keys in service.image_keys if self.boot.keys().isdisjoint(keys)]
        if unnamed and self.measurements is not None:
            raise Refused(
                "image-not-named",
                "The service runs in a confidential VM, where only a known image proves which "
                "code answers.",
                f"Give the {', '.join(unnamed)} of an image that you trust: with --vm DIR or "
                "--boot KEY=HEX, or in Python with boot=. Do not take them from the service.",
            )
        if at >= self.deadline(service):
            cause = f"The service last attested {at - service.attested:.0f} s ago."
            raise Refused("attestation-stale", cause, "Allow more than its grant's `renew`.")
        return service

    def deadline(self, service: AttestedService) -> float:
        """When this statement stops being good enough."""
        if self.max_age is None:
            return service.expires
        return min(service.expires, service.attested + self.max_age)
