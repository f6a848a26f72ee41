"""Which of a secret's rules allows a call. No I/O."""

from collections.abc import Sequence

from attest.base.net.calls import METHODS, matches
from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.relay.credentials import kind_for
from attest.relay.credentials.kind import CredentialKind
from attest.relay.screening import Screened


def choose_rule(
    request: Screened, credential: CredentialKind, rules: Sequence[RelayRule]
) -> RelayRule:
    """The first rule that allows this call, or else a refusal."""
    host, port, method, path, *_ = request
    here = [rule for rule in rules if (rule.host, rule.port) == (host, port)]
    if not here:
        raise Refused(
            "host-not-allowed", f"This token is for {rules[0].authority}, not {host}:{port}."
        )
    call = f"{method} {path}"
    remedy = f'The owner can add "{call}" to the relay\'s `allow`.' if method in METHODS else ""
    refusal = Refused("call-not-allowed", f"No rule allows {call:.200}.", remedy)
    for rule in here:
        if any(matches(pattern, method, path) for pattern in rule.allow):
            try:
                _check_credential(credential, rule)
            except Refused as misplaced:
                refusal = misplaced
            else:
                return rule
    raise refusal


def _check_credential(credential: CredentialKind, rule: RelayRule) -> None:
    if (kind := kind_for(rule)) is not type(credential):
        raise Refused("token-misplaced", f"This lease token belongs {kind.place}.")
    credential.check(rule)
