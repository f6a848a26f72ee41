"""Calls that would hand the agent a credential, which no wildcard allows.

The relay cannot scrub a credential that it has never seen. These lists know the common providers,
and no more.
"""

import re
from urllib.parse import parse_qsl

from attest.base.net.calls import readings
from attest.base.net.relayed import RelayRule
from attest.relay.body import Body
from attest.relay.refusals import Unlisted
from attest.relay.screening import Screened

_MINTING_PATH = re.compile(
    "(?:"
    # OpenAI, Azure OpenAI and Gemini: short-lived keys for browsers
    "/realtime(?:api)?/(?:[^/]+/)?(?:client_secrets|(?:transcription_)?sessions)"
    "|/chatkit/sessions|/auth_?tokens"
    # lasting keys, at many providers
    "|/(?:admin_)?api[_-]?keys|/service_accounts|/serviceaccounts/[^/]+/keys|/key/(?:re)?generate"
    "|/(?:personal_)?access_tokens|/(?:deploy|impersonation)_tokens|/registration-token"
    # Google's and Azure's identity services
    "|:(?:generateaccesstoken|generateidtoken|signjwt|signblob)"
    "|/(?:issuetoken|listkeys|listsecrets|listcredentials|regeneratekeys?|addpassword)"
    # AWS's services that name an action in the path
    "|/(?:authorization-token|assume-role-for-pod-identity|getworkloadaccesstoken[a-z]*)"
    "|/identities/api-key"
    r")(?:\.json)?/?\Z"
)
# OAuth servers, and registries of container images, which trade a password for a token at a GET.
_TOKEN_PATH = re.compile(r"(?:/oauth2?/(?:[^/]+/)?token|\A/(?:v2/)?token|\A/(?:v2|jwt)/auth)/?\Z")
_MINTING_ACTION = re.compile(
    "(?!list|describe|delete|count)"
    ".*(assume|credential|token|accesskey|apikey|password|loginprofile|keypair|presigned).*"
)
# Of these, every action counts as minting but those that only read.
_IDENTITY_SERVICES = {"sts": "getcalleridentity", "iam": "(get|list).*"}
_COPY_SOURCE = "x-amz-copy-source"
_SOURCES = frozenset([_COPY_SOURCE, "x-amz-rename-source"])


def mints(method: str, path: str) -> bool:
    """Whether any server could read this as a call that mints. `path` may be a pattern's."""
    spellings = {re.sub("/+", "/", x) for x in set(readings(path))} if "%" in path else [path]
    endings = (_TOKEN_PATH, _MINTING_PATH) if method in ("POST", "PUT", "PATCH") else (_TOKEN_PATH,)
    return any(ending.search(each.lower()) for each in spellings for ending in endings)


async def require_aws_call_named(request: Screened, rule: RelayRule, body: Body) -> None:
    """AWS names most actions in a header, the query or a form, which `allow` does not see."""
    query = [(name.lower(), value) for name, value in parse_qsl(request.query[1:], True)]
    names = [re.sub("[^a-z]", "-", name.lower()) for name, _ in (*request.headers, *query)]
    if not _SOURCES.isdisjoint(names) and _COPY_SOURCE not in rule.permit:
        cause = "A copy or a rename reads an object that `allow` does not see."
        raise Unlisted("call-not-allowed", cause, "permit", _COPY_SOURCE)
    for action in await _aws_actions(request, rule, query, body):
        harmless = _IDENTITY_SERVICES.get(rule.service or "")
        if harmless:
            is_minting = not re.fullmatch(harmless, action.lower())
        else:
            is_minting = action == "CreateSession" or bool(_MINTING_ACTION.match(action.lower()))
        if is_minting and action not in rule.permit:
            shown = action if re.fullmatch("[A-Z][A-Za-z0-9]{1,127}", action) else ""
            cause = f"{shown or 'This call'} could give the agent a credential."
            raise Unlisted("mints-credential", cause, "permit", shown)


async def _aws_actions(
    request: Screened, rule: RelayRule, query: list[tuple[str, str]], body: Body
) -> list[str]:
    """Every action that the request names, wherever it does."""
    if (rule.service or "").startswith("s3"):
        return ["CreateSession" for name, _ in query if name == "session"]
    headers = [(name.lower(), value) for name, value in request.headers]
    found = [value.rpartition(".")[2] for name, value in headers if name == "x-amz-target"]
    found += re.findall("/operation/([^/]+)", request.path)
    is_identity = rule.service in _IDENTITY_SERVICES
    if is_identity or any(
        name == "content-type" and "urlencoded" in v.lower() for name, v in headers
    ):
        form = parse_qsl((await body.whole()).decode("latin-1").replace(";", "&"))
        query = [*query, *((name.lower(), value) for name, value in form)]
    found += [value for name, value in query if name in ("action", "operation")]
    is_unreadable = not found or any(name == "content-encoding" for name, _ in headers)
    return [*found, ""] if is_identity and is_unreadable else found
