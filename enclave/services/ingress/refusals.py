"""Words for the guest's notices. The agent can forge one, so only a name in it is shown."""

import re

from enclave.config import BundleConfig
from enclave.contract import service
from enclave.events.report import Event, Observer

_OF_CALLERS: dict[str, str] = {
    "no-certificate": "it showed no certificate",
    "bad-certificate": "its certificate has expired, or is not from this broker",
    "not-allowed": "`allow` does not name it, or policy grants no public port",
    "revoked": "it is revoked, or policy no longer names it",
    "not-tls": "it did not speak TLS 1.3",
    "slow": f"its handshake took longer than {service.HANDSHAKE_SECONDS} s",
    "crowded": "too many handshakes were under way, and it was the oldest",
    "surplus": "as many callers are connected as `connections` under [limits] allows",
    "no-server": f"the agent did not listen on 127.0.0.1 within {service.SERVER_WAIT_SECONDS} s",
    "idle": f"nothing passed for {service.IDLE_SECONDS // 60} minutes",
    "uncertified": "the agent's certificate ran out before the broker renewed it",
}
_OF_AGENTS: dict[str, str] = {
    "wrong-agent": "the server there did not prove to be the agent that the rule names",
    "revoked-agent": "that agent's run is revoked, or policy does not let this one call it",
    "bypassed": "the agent dialled another address on that agent's port, or on 80 for its 443",
    "idle": _OF_CALLERS["idle"],
    "uncertified": _OF_CALLERS["uncertified"],
}
MAX_NOTICE_BYTES = 512
_NOTICE = re.compile(rb"([a-z-]+) (\d{1,5}) ([A-Za-z0-9:._-]*)")


def refusal(
    config: BundleConfig, reason: str, port: int, name: str, observer: Observer = "guest"
) -> Event | None:
    """None unless it fits the manifest. `name` is a rule's host, a caller, or empty."""
    if any(rule.agent and (rule.host, rule.port) == (name, port) for rule in config.network):
        words = _OF_AGENTS.get(reason)
        return Event("tls", observer, words, name, port, name=reason) if words else None
    words = _OF_CALLERS.get(reason)
    if not words or port not in (each.port for each in config.listen):
        return None
    return Event("caller", observer, words, name, port, name=reason)


def read_notice(config: BundleConfig, notice: bytes) -> Event | None:
    """The event that a datagram tells of, if it is well formed."""
    found = _NOTICE.fullmatch(notice)
    return refusal(config, found[1].decode(), int(found[2]), found[3].decode()) if found else None
