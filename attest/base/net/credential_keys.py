"""The keys of a `relay` table that say what kind of credential the secret is."""

import re
from typing import Any

from attest.base.documents import Key, ListOf, Place, choice, shown, text
from attest.base.net.calls import normal_path
from attest.base.net.hosts import as_address
from attest.base.net.urls import parse_url
from attest.errors import BadInput
from attest.wire.kbs import BROKER_NAME

GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"  # noqa: S105 (no secret)
GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_TOKEN_HOST_KEYS = ("token_url", "token_ca", "token_private")
_KEYS_OF_KIND = {
    "key": ("header", "query"),
    "basic": ("user",),
    "aws-sigv4": ("region", "service", "permit"),
    "oauth2": (*_TOKEN_HOST_KEYS, "client_id", "client_auth", "scope"),
    "google": (*_TOKEN_HOST_KEYS, "scope", "subject"),
}
_REGION = "[a-z]{2,4}(?:-[a-z]+)+-[0-9]{1,2}"
_AWS_HOST = re.compile(
    rf"(?:.+\.)?(?!dualstack)(?P<service>[a-z0-9-]+?)(?:-fips)?(?:\.dualstack)?"
    rf"\.(?P<region>{_REGION})\.(?:(?:vpce\.)?amazonaws\.com(?:\.cn)?|api\.aws)"
)
_GLOBAL_AWS_HOST = re.compile(r"(?:.+\.)?(?P<service>s3|sts|iam)\.amazonaws\.com")
# Where a service signs under another name than its host's.
_SIGNING_NAMES = {
    **dict.fromkeys(["bedrock-runtime", "bedrock-agent", "bedrock-agent-runtime"], "bedrock"),
    "s3-accesspoint": "s3",
    "lambda-url": "lambda",
    "email": "ses",
}


def _token_url(typed: str) -> str:
    remedy = 'Write it like "https://login.example.com/oauth2/token".'
    url = parse_url(typed, "The token endpoint's URL", remedy, with_path=True)
    if as_address(url.host) or url.host == BROKER_NAME:
        raise BadInput("This host cannot be relayed: the relay goes by server name.", remedy)
    try:
        path = normal_path(url.path or "/")
    except ValueError as error:
        raise BadInput(f"The token endpoint's path is unusable: {error}.", remedy) from None
    return f"https://{url.host}{'' if url.port == 443 else f':{url.port}'}{path}"


def _word(pattern: str, example: str) -> Any:
    return text(pattern=pattern, remedy=f'Write it like "{example}".', private=True)


CREDENTIAL_KEYS = {
    "kind": Key(choice(*_KEYS_OF_KIND), 'What the secret is. The default is a static "key".'),
    "header": Key(
        text(
            str.lower, pattern="[A-Za-z0-9_-]{1,64}", remedy="Give a header's name.", private=True
        ),
        "The only header that may carry the token.",
    ),
    "query": Key(_word("[A-Za-z0-9_.-]{1,64}", "key"), "The query parameter that carries it."),
    "user": Key(_word("[ -9;-~]{0,256}", "deploy"), "For basic: the user name that is sent."),
    "region": Key(_word("[a-z0-9-]{1,64}", "eu-central-1"), "AWS's, if the host does not say."),
    "service": Key(_word("[a-z0-9-]{1,64}", "bedrock"), "AWS's signing name, likewise."),
    "permit": Key(
        ListOf(_word("x-amz-copy-source|[A-Z][A-Za-z0-9]{1,127}", "AssumeRole"), 64),
        "AWS actions that mint credentials, or x-amz-copy-source, if the agent may use them.",
    ),
    "token_url": Key(text(_token_url), "Where the relay gets its access tokens."),
    "client_id": Key(_word("[ -~]{1,256}", "my-client"), "For oauth2: the client's id."),
    "client_auth": Key(choice("post", "basic"), "How the client's secret goes to `token_url`."),
    "scope": Key(_word("[ -~]{1,2048}", "api://orders/.default"), "What the relay asks for."),
    "subject": Key(_word("[!-~]{1,256}", "ops@example.com"), "For google: the user to act as."),
}


def settle_kind(relay: dict[str, Any], place: Place) -> None:
    """Note keys that the kind lacks or has no use for, and fill in those that are implied."""
    if (place / "kind").faulty:
        return
    kind = relay["kind"] or "key"
    for key in relay:
        kinds = [name for name, keys in _KEYS_OF_KIND.items() if key in keys]
        if kinds and kind not in kinds and relay[key] is not None:
            (place / key).fault(
                f"This has no effect with the kind {shown(kind)}.",
                f'Remove it, or add kind = "{kinds[0]}".',
            )
    implied: dict[str, str] = {}
    needed: tuple[str, ...] = ()
    if kind == "aws-sigv4" and relay["host"]:
        implied, needed = _aws_scope(relay["host"]), ("region", "service")
    elif kind == "oauth2":
        needed = ("token_url", "client_id")
    elif kind == "google":
        implied = {"token_url": GOOGLE_TOKEN_URL, "scope": GOOGLE_SCOPE}
    relay |= {key: value for key, value in implied.items() if relay[key] is None}
    for key in needed:
        if relay[key] is None and not (place / key).faulty:
            example = 'Add it, like region = "eu-central-1", service = "bedrock".'
            remedy = example if kind == "aws-sigv4" else CREDENTIAL_KEYS[key].description
            (place / key).fault(f"The kind {shown(kind)} needs this.", remedy)


def _aws_scope(host: str) -> dict[str, str]:
    if found := _AWS_HOST.fullmatch(host) or _GLOBAL_AWS_HOST.fullmatch(host):
        service = _SIGNING_NAMES.get(found["service"], found["service"])
        return {"service": service, "region": found.groupdict().get("region", "us-east-1")}
    return {}
