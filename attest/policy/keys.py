"""The keys of a policy file, and how each value may be typed."""

from datetime import UTC, date, datetime
from functools import partial
from typing import Any

from attest.base.documents import (
    BOOLEAN,
    DURATION,
    Key,
    ListOf,
    MapOf,
    Place,
    Scalar,
    Table,
    choice,
    number,
    parse_duration,
    shown,
    text,
)
from attest.base.net.relay_keys import MAX_CA_CHARACTERS, RELAY_KEYS, read_certificates
from attest.base.net.service_keys import CALLER, SERVICE_NAME
from attest.errors import BadInput
from attest.evidence.messages import NAME_PATTERN
from attest.evidence.shapes import DIGEST, MAX_ITEMS, NAME, PPID, Several
from attest.evidence.verifier import DEFAULT_TEE, parse_tcb_statuses
from attest.policy.model import ANY_PLATFORM, AUDIT_HOOK, BROKER_AUDIENCE, FORMAT, NO_BUDGET
from attest.tees import TEES
from attest.tpm.structures import PCR_COUNT

MAX_GRANTS = 4096


def _tcb_status(typed: str) -> str:
    status, *others = parse_tcb_statuses([typed])
    if others:
        raise BadInput("A policy cannot accept any status.", "Name each one that you accept.")
    return status


def _audience(typed: str) -> str:
    if typed == BROKER_AUDIENCE:
        raise BadInput("This is the broker's own audience.", "Name the service that reads it.")
    return typed


def moment(typed: date | str) -> datetime:
    """A date is its first instant, and a time with no offset is in UTC."""
    try:
        read = datetime.fromisoformat(typed.strip() if isinstance(typed, str) else str(typed))
        return read.replace(tzinfo=read.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadInput(
            f"{shown(typed)} is not a date.", "Write it like 2031-01-31 or 2031-01-31T18:00:00Z."
        ) from None


_AUDIENCE = text(_audience, pattern="[!-~]{1,256}", remedy="Use ASCII, with no spaces.")
_ADVISORY = text(str.upper, pattern="[A-Za-z0-9-]{3,64}", remedy='Write it like "INTEL-SA-00615".')
_PCR_KEY = text(int, pattern="[01]?[0-9]|2[0-3]", remedy="Use a PCR's number, from 0 to 23.")
_MOMENT = Scalar((datetime, date, str), moment, {})
_WAIVER = text(
    pattern=f"{ANY_PLATFORM}|{AUDIT_HOOK}|{NO_BUDGET}{NAME_PATTERN}",
    remedy=f'Write "{ANY_PLATFORM}", "{AUDIT_HOOK}", or "{NO_BUDGET}" and a secret\'s name.',
)
_CA = text(read_certificates, limit=MAX_CA_CHARACTERS)

_RELAY = Table(
    {
        **RELAY_KEYS,
        "ca": Key(_CA, "PEM certificates to trust for the host, in place of the system's."),
        "private": Key(BOOLEAN, "Whether the host may resolve to a non-public address."),
        "token_ca": Key(_CA, "As `ca`, for the host of `token_url`."),
        "token_private": Key(BOOLEAN, "As `private`, for the host of `token_url`."),
    }
)

_COMMON_KEYS = {
    "agent": Key(NAME, "The name in the agent's manifest.", required=True),
    "why": Key(text(), "A remark for readers."),
    "secrets": Key(Several(NAME), "The agent's secrets that this grant releases."),
    "relay": Key(MapOf(NAME, _RELAY, MAX_ITEMS), "Those that it relays instead, by name."),
    "audiences": Key(Several(_AUDIENCE), "Services for which the agent may get a token."),
    "names": Key(Several(SERVICE_NAME), "The host names and addresses in its certificate."),
    "callers": Key(Several(CALLER), "The agents and clients that may call it."),
    "public": Key(BOOLEAN, "Whether its public ports may serve anyone."),
    "calls": Key(Several(NAME), "The agents that it may call."),
    "waive": Key(Several(_WAIVER), "What a hardware broker need not demand of it."),
    "tee": Key(text(), "The kind of TEE that the grant is for."),
    "measurements": Key(Several(DIGEST), "The code that may run, by its measurement."),
    "rooms": Key(Several(DIGEST), "The clean rooms that the agent may use."),
    "tcb": Key(Several(text(_tcb_status)), "Accepted TCB statuses."),
    "advisories": Key(Several(_ADVISORY), "The vendor's advisories whose risk is accepted."),
    "tcb_grace": Key(
        Scalar((str, int, float), partial(parse_duration, allow_zero=True), {}),
        "How long a rating that is lowered still counts.",
    ),
    "tcb_grace_until": Key(_MOMENT, "A date to which every such grace is extended."),
    "ppids": Key(Several(PPID), "The only platforms allowed."),
    "tpm": Key(BOOLEAN, "Whether a quote from an enrolled TPM is required."),
    "hosts": Key(Several(NAME), "The only enrolled hosts allowed."),
    "paired": Key(BOOLEAN, "Whether the TPM must have enrolled with this platform."),
    "secure_boot": Key(BOOLEAN, "Whether a replayed event log must show Secure Boot on."),
    "steady_pcrs": Key(Several(number(0, PCR_COUNT - 1)), "PCRs fixed during a lease."),
    "pcrs": Key(MapOf(_PCR_KEY, Several(DIGEST), PCR_COUNT), "Allowed SHA-256 PCR values."),
    "expires": Key(_MOMENT, "When the grant ends."),
    "job": Key(BOOLEAN, "Whether each run needs a job of the owner's."),
    "max_leases": Key(number(0, 1_000_000), "How many leases the agent may hold at once."),
    "renew": Key(DURATION, "How often a running agent attests again."),
    "lifetime": Key(DURATION, "How long a lease lasts with no renewal."),
}


class _GrantTable(Table):
    """The keys that every grant has, with those of the TEE that it names."""

    def read(self, value: object, place: Place) -> dict[str, Any]:
        named = value.get("tee", DEFAULT_TEE) if isinstance(value, dict) else DEFAULT_TEE
        tee = choice(*TEES).read(named, place / "tee") if isinstance(named, str) else None
        return Table(self._keys_of(tee) if tee else self.keys).read(value, place) | {"tee": tee}

    def _keys_of(self, tee: str) -> dict[str, Key]:
        verifier = TEES[tee].verifier
        ppids = self.keys["ppids"]._replace(shape=Several(verifier.platform_shape))
        keys = {**verifier.policy_keys, **self.keys, "ppids": ppids}
        if not verifier.rates_tcb:  # they would seem to demand something, and have no effect
            del keys["tcb"], keys["advisories"]
        return keys


GRANT = _GrantTable(_COMMON_KEYS)

POLICY = Table(
    {
        "format": Key(number(FORMAT, FORMAT), "The version of this file's format."),
        "grant": Key(ListOf(GRANT, MAX_GRANTS), "What is allowed.", default=[]),
    }
)
