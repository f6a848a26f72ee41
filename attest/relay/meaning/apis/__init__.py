"""The model APIs that the relay can meter. Each file has one provider's table of endpoints."""

import re
from urllib.parse import unquote

from attest.base.documents import shown
from attest.relay.meaning.apis import anthropic, bedrock, gemini, openai
from attest.relay.meaning.apis.endpoint import Endpoint, ModelCall
from attest.relay.meaning.bodies import name, read_object, with_keys, words
from attest.relay.screening import Screened, ambiguous

ENDPOINTS = (*openai.ENDPOINTS, *anthropic.ENDPOINTS, *gemini.ENDPOINTS, *bedrock.ENDPOINTS)

# These use no tokens: listing models, keeping files, and reading or deleting a stored response.
_FREE = re.compile(
    r"(GET|HEAD|DELETE) (/[\w.-]+)*?/(models|files|responses)(/[\w.:-]+){0,2}"
    r"|POST (/openai|/upload)?/v1\w*/files|POST /openai/files"
)
_PARAMETERS = words("api-version alt $alt beta prettyPrint")
# Gateways choose a model by such headers, and Google's field mask can cut a report short.
_STEERING = re.compile("model|deployment|field.?mask|portkey.config", re.IGNORECASE)


def is_free(request: Screened) -> bool:
    """Whether the call is known to use no tokens."""
    return bool(_FREE.fullmatch(f"{request.method} {request.path}"))


def find_endpoint(request: Screened) -> tuple[Endpoint, re.Match[str]] | None:
    """The endpoint that a call is for, and what its path says."""
    if request.method == "POST":
        for endpoint in ENDPOINTS:
            if found := endpoint.path.search(request.path):
                return endpoint, found
    return None


def read_call(
    endpoint: Endpoint, path: re.Match[str], request: Screened, body: bytes
) -> tuple[tuple[str, ...], ModelCall]:
    """Every model that the upstream might take the call to name, and what it may cost."""
    if "%" in request.path.replace(path.groupdict().get("model") or "", "", 1):
        raise ambiguous("its path has an escape, behind which a server may find another model")
    for parameter in filter(None, re.split("[&;]", request.query[1:])):
        if (key := unquote(parameter.partition("=")[0])) not in _PARAMETERS:
            raise ambiguous(f"its query has {shown(key)}, which may override its body")
    for header, _ in request.headers:
        if _STEERING.search(header):
            raise ambiguous(f"its header {header:.64} may override its body")
    document = with_keys(read_object(request, body), endpoint.keys, "its body")
    in_path = path.groupdict().get("model")
    call = endpoint.read(document, len(body), unquote(in_path or ""))
    named = [*([unquote(in_path)] if in_path else []), *call.models]
    models = tuple(dict.fromkeys(name(each, "model") for each in named or [None]))
    return models, openai.for_server(call, request.host, models[0])
