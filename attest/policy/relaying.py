"""Which secrets a policy relays. A secret is relayed by every grant that gives it, or by none."""

from collections.abc import Sequence

from attest.documents import Place
from attest.policy.model import Grant


def relayed_secrets(grants: Sequence[Grant]) -> set[tuple[str, str]]:
    """Each as its agent and its name."""
    return {(grant.agent, name) for grant in grants for name in grant.relay}


def exposed_by(grant: Grant, relayed: set[tuple[str, str]]) -> list[str]:
    """Those of the `relayed` secrets that this grant would release."""
    released = (name for name in grant.secrets if name not in grant.relay)
    return [name for name in released if (grant.agent, name) in relayed]


def check_none_exposed(grants: Sequence[Grant], place: Place) -> None:
    relayed = relayed_secrets(grants)
    for index, grant in enumerate(grants):
        for name in exposed_by(grant, relayed):
            (place / index / "secrets").fault(
                f"This releases {grant.agent}/{name}, which another grant relays.",
                "Relay it in every grant, or withdraw this one (`allow --only` does).",
            )
