"""Where a development run's secrets come from: a file, or the caller's own variables."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from attest.base.files import read_limited
from attest.base.net.relayed import RelayRule
from attest.base.secret_text import MAX_SAVED_BYTES, secret_from_saved
from attest.errors import BadInput
from enclave.config import Secret

_GOOGLE_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
AWS_VARIABLES = {  # by their keys in the JSON of an aws-sigv4 secret
    "AccessKeyId": "AWS_ACCESS_KEY_ID",
    "SecretAccessKey": "AWS_SECRET_ACCESS_KEY",
    "SessionToken": "AWS_SESSION_TOKEN",
}


def secret_values(declared: Sequence[Secret], given: Mapping[str, bytes | str]) -> dict[str, bytes]:
    """The value of each declared secret, by its name."""
    names = [secret.name for secret in declared]
    if unknown := sorted(given.keys() - names):
        raise BadInput(
            f"The manifest declares no secret named {', '.join(unknown)}.",
            f"It declares: {', '.join(names) or 'none'}.",
        )
    return {secret.name: secret_value(secret, given.get(secret.name)) for secret in declared}


def secret_value(secret: Secret, given: bytes | str | None) -> bytes:
    """What was given or, failing that, the caller's own variable."""
    value = secret_from_saved(as_saved(secret, given), f"The secret {secret.name!r}")
    if secret.env and b"\0" in value:
        raise BadInput(
            f"The secret {secret.name!r} holds a NUL byte, which no variable can.",
            "Check the file. Deliver a binary secret with `file` in place of `env`.",
        )
    return value


def as_saved(secret: Secret, given: bytes | str | None) -> bytes:
    """What `secret_value` reads its value from. It is never empty."""
    source = secret.env
    match secret.relay and secret.relay.kind:
        case "aws-sigv4" if secret.env == "AWS_ACCESS_KEY_ID":
            source, given = f"{source} and AWS_SECRET_ACCESS_KEY", given or _own_aws_keys()
        case "google" if secret.file:
            source, given = _GOOGLE_FILE, given or _own_google_key()
        case _ if given is None and secret.env:
            given = os.environ.get(secret.env)
    if not given:
        variable = f", or set {source}" if source else ""
        raise BadInput(
            f"The secret {secret.name!r} has no value.",
            f"Give it with --secret {secret.name}=FILE{variable}.",
        )
    return os.fsencode(given)


def without_relay(secrets: Mapping[Secret, bytes]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The variables and the files with which an agent spends these secrets by itself."""
    env: dict[str, bytes] = {}
    files: dict[str, bytes] = {}
    for secret, value in secrets.items():
        delivered = value
        if secret.relay and secret.relay.kind == "aws-sigv4":
            # The placeholder stands for the key's id, which an SDK sends in a header.
            env |= (keys := _aws_variables(secret, value))
            delivered = keys["AWS_ACCESS_KEY_ID"]
        if secret.env:
            env[secret.env] = delivered
        if secret.file:
            files[secret.file] = delivered
    return env, files


def oauth_clients(secrets: Iterable[Secret]) -> list[RelayRule]:
    """The rules of those that are OAuth clients' secrets, and that their API's host never gets."""
    rules = (each.relay for each in secrets if each.relay and each.relay.kind == "oauth2")
    return [rule for rule in rules if len(rule.hosts) > 1]


def bearer_risk(clients: Iterable[RelayRule], reached: Collection[str]) -> str | None:
    """Why an agent that has reached only these hosts must not call the clients' APIs by itself.

    The relay takes a client's placeholder as an access token too. An agent that counts on that
    never calls the token endpoint, and with no relay it would send the real secret to the API.
    """
    for rule in clients:
        if (login := urlsplit(rule.token_url or "").hostname) not in reached:
            return (
                f"the agent has not asked {login} for an access token, so with no relay it could "
                f"send its client secret to {rule.host}. Have it ask first"
            )
    return None


def _aws_variables(secret: Secret, value: bytes) -> dict[str, bytes]:
    keys = {}
    with suppress(msgspec.MsgspecError, UnicodeError):
        keys = msgspec.json.decode(value, type=dict[str, str | int | None])
    if not (keys.get("AccessKeyId") and keys.get("SecretAccessKey")):
        raise BadInput(
            f"The secret {secret.name!r} holds no AWS keys.",
            "Give the JSON that `aws configure export-credentials` prints.",
        )
    return {name: str(keys[key]).encode() for key, name in AWS_VARIABLES.items() if keys.get(key)}


def _own_aws_keys() -> bytes | None:
    """The caller's variables, in the form that `aws configure export-credentials` prints."""
    keys = {field: os.environ.get(name) or None for field, name in AWS_VARIABLES.items()}
    return msgspec.json.encode(keys) if keys["AccessKeyId"] and keys["SecretAccessKey"] else None


def _own_google_key() -> bytes | None:
    if not (path := os.environ.get(_GOOGLE_FILE)):
        return None
    return read_limited(Path(path), MAX_SAVED_BYTES, f"the file that {_GOOGLE_FILE} names")
