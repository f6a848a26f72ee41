"""Whether a key can stay at the relay, and with which rule."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from attest.base.net.calls import VERBS, matches, normal_path
from attest.base.net.hosts import as_address
from attest.base.net.relay_keys import MAX_PATTERNS
from enclave.learn.observations import Observations, Request
from enclave.learn.providers import PROVIDERS, Provider
from enclave.learn.redaction import Redactor, json_members

_WORD = re.compile(r"[a-z_-]{0,24}|v[0-9]{1,2}([a-z]{1,5}[0-9]?)?")
_VERB = re.compile(r".+(:[A-Za-z]{1,32})")  # as in Google's models/NAME:generateContent
_BEFORE_A_NAME = ("model", "models", "deployments", "projects", "locations", "publishers")
_PLACE = re.compile(r"\??[A-Za-z0-9_-]{1,64}")
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"


class Relay(NamedTuple):
    """A manifest's `relay` table, and the variables and hosts that it makes needless."""

    table: dict[str, object]
    why: str
    variables: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()


def relay_for(
    variable: str,
    file: bytes | None,
    seen: Observations,
    settings: Mapping[str, str],
    redactor: Redactor,
) -> Relay | str:
    """The rule for a provider's key, or else why it has none. Other secrets get no reason.

    `file` is the contents of the file that the variable names, if it names one.
    """
    carrying = [each for each in seen.requests if variable in dict(each.carried)]
    hosts = {each.host for each in carrying}
    provider = next((each for each in PROVIDERS if variable in each.keys), None)
    if provider is None:  # the project may have its own name for a provider's key
        plain = (each for each in PROVIDERS if not each.kind)
        if not (provider := next((p for p in plain if any(map(p.serves, hosts))), None)):
            return ""
    is_account = json_members(file or b"").get("type") == "service_account"
    if (file or provider.kind == "google") and not (is_account and provider.kind == "google"):
        return "of all files, a relay takes only a Google service account's"
    if provider.kind:  # these keys are exchanged or sign, so a request need not hold them
        hosts = {host for host, _ in seen.reached if _is_of_the_same_cloud(host, provider)}
        if not all(map(provider.serves, hosts)):
            return f"the run also used other services than {provider.name}"
    hosts = hosts or {host for host, _ in seen.reached if provider.serves(host)}
    peers = [peer for peer in seen.reached if peer[0] in hosts]
    if len(peers) != 1:
        return "it was sent to several hosts" if peers else f"the run did not reach {provider.name}"
    [(host, port)] = peers
    requests = [each for each in seen.requests if each.host == host]
    if as_address(host) or redactor.find(host):
        return "a relay cannot name its host"
    if not provider.kind and len(carrying) < len(requests):
        return f"some requests to {host} did not carry it"
    calls = patterns_of(requests, redactor)
    table = {"host": host, **({} if port == 443 else {"port": port})}
    table |= {"allow": calls or list(provider.calls), **_kind(provider, settings)}
    places = {dict(each.carried)[variable] for each in carrying}
    if not provider.kind and places:
        place = places.pop()
        if places or not _PLACE.fullmatch(place) or redactor.find(place):
            return "it was sent in several ways"
        table["query" if place[0] == "?" else "header"] = place.lstrip("?")
    if None in table.values():
        return "AZURE_TENANT_ID or AZURE_CLIENT_ID is not set"
    which = "the calls that the run made" if calls else "the usual calls, as none could be seen"
    why = f"the agent gets only a token, which the relay spends at {host} on {which}"
    return Relay(table, why, provider.companions, provider.token_hosts)


def patterns_of(requests: Collection[Request], redactor: Redactor) -> list[str]:
    """Each call, with a star for any segment that is no plain word. No query is ever seen."""
    patterns = set()
    for request in requests:
        if path := _normal(request):
            segments = path.split("/")
            for at, segment in enumerate(segments):
                is_named = at and path.split("/")[at - 1] in _BEFORE_A_NAME
                if is_named or not _WORD.fullmatch(segment):
                    verb = _VERB.fullmatch(segment)
                    segments[at] = f"*{verb[1]}" if verb else "*"
            if redactor.find("/".join(segments)):  # it may span segments
                segments = [s if re.fullmatch(r"(v[0-9])?", s) else "*" for s in segments]
            patterns.add(f"{request.method} {'/'.join(segments)}")
    return sorted(patterns)[:MAX_PATTERNS]


def not_allowed(requests: Collection[Request], host: str, allow: Collection[str]) -> list[Request]:
    """The requests to `host` that none of these patterns allows."""
    return [
        each
        for each in requests
        if each.host == host
        and not any(matches(pattern, each.method, _normal(each)) for pattern in allow)
    ]


def _normal(request: Request) -> str:
    """Nothing for a request that the relay would refuse under any rule."""
    try:
        return normal_path(request.path) if request.method in VERBS else ""
    except ValueError:
        return ""


def _is_of_the_same_cloud(host: str, provider: Provider) -> bool:
    domains = {
        "aws-sigv4": (".amazonaws.com", ".api.aws"),
        "oauth2": (".azure.com", ".azure.net", ".windows.net", ".microsoft.com"),
        "google": (".googleapis.com",),
    }
    return host.endswith(domains[provider.kind or ""]) and host not in provider.token_hosts


def _kind(provider: Provider, settings: Mapping[str, str]) -> dict[str, object]:
    if provider.kind != "oauth2":
        return {"kind": provider.kind} if provider.kind else {}
    tenant = settings.get("AZURE_TENANT_ID", "")
    url = f"https://{provider.token_hosts[0]}/{tenant}/oauth2/v2.0/token"
    return {
        "kind": "oauth2",
        "token_url": url if re.fullmatch(r"[\w.-]+", tenant) else None,
        "client_id": settings.get("AZURE_CLIENT_ID"),
        "scope": _AZURE_SCOPE,
    }
