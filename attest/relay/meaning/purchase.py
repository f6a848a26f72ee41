"""One call, read under the terms: its model, its reserve, its tool, and whether it must wait."""

from dataclasses import dataclass

from attest.base.net.meaning_keys import MAX_TOKENS
from attest.errors import Refused
from attest.relay.meaning import apis, approving, mcp
from attest.relay.meaning.apis.endpoint import ModelCall
from attest.relay.meaning.bodies import Edits, unmetered
from attest.relay.meaning.replies import CapWatch, Meter, Tokens
from attest.relay.meaning.terms import NO_TERMS, Terms
from attest.relay.refusals import Unlisted
from attest.relay.screening import Screened

MAX_OUTPUT = 131_072  # tokens in one reply, for a call that sets no cap
MIN_CAP = 16  # the lowest that OpenAI accepts


@dataclass
class Purchase:
    """What a call buys. The relay fills it in, and the ledger charges and records it."""

    terms: Terms = NO_TERMS  # under which it was read
    models: tuple[str, ...] = ()  # the first is the one that is charged
    asked: ModelCall | None = None
    meter: Meter | None = None
    cap_watch: CapWatch | None = None  # if the relay set its cap
    mcp_method: str | None = None  # unless it is harmless
    tool: str | None = None
    needs_approval: bool = False
    answered: bool = False  # whether the agent got a whole reply, of a kind that no SDK retries

    @property
    def model(self) -> str | None:
        """The model under which its tokens are recorded."""
        return self.models[0] if self.models else None

    @property
    def reserve(self) -> int:
        """An upper bound on its tokens."""
        if (asked := self.asked) is None:
            return 0
        cap = min(MAX_OUTPUT, self.terms.context_window) if asked.cap is None else asked.cap
        return min(MAX_TOKENS, self._prompt(asked) + asked.choices * cap)

    @property
    def reserve_advice(self) -> str:
        """What would make its reserve smaller."""
        if self.asked and self.asked.prompt is None:
            return (
                "It has input that the relay cannot size, such as a URL, a file or "
                "`previous_response_id`, so it reserves a context window of "
                f"{self.terms.context_window:,} tokens. "
                "The owner can give the model's own as the relay's `context_window`."
            )
        return "A shorter prompt, or a lower cap on its output, reserves less."

    def fit_within(self, left: int) -> Edits:
        """Give a call that sets no cap one that the budget can pay for, if it needs that."""
        asked = self.asked
        if not (asked and asked.cap is None and asked.cap_key and self.reserve > left):
            return {}
        affordable = (left - self._prompt(asked)) // asked.choices
        cap = max(MIN_CAP, min(asked.usual_cap, affordable))
        self.asked, self.cap_watch = asked._replace(cap=cap), CapWatch(cap)
        return {asked.cap_key: cap}

    def tokens(self) -> Tokens:
        """What it is charged, if it was sent."""
        return self.meter.charge(self.reserve) if self.meter else Tokens()

    def require_allowed(self, terms: Terms, *, admitted: bool = False) -> None:
        """Judge it by `terms`, which may be newer than those under which it was read."""
        old = self.terms
        unread = (terms.metered and not old.metered) or (terms.is_mcp and not old.is_mcp)
        if unread or not (admitted or self.needs_approval or terms.approve <= old.approve):
            raise Refused("rules-changed", "The relay's rules changed during the call.")
        for model in self.models:
            if terms.models is not None and model not in terms.models:
                raise _not_listed("model", model)
        method = self.mcp_method
        if terms.tools is not None and method is not None and self.tool not in terms.tools:
            raise _not_listed("tool", self.tool) if self.tool else mcp.not_a_tool(method)

    def _prompt(self, asked: ModelCall) -> int:
        most = asked.prompts * self.terms.context_window
        return most if asked.prompt is None else min(asked.prompt, most)


def needs_body(terms: Terms, request: Screened) -> bool:
    """Whether `read_purchase` needs the body. Refuses what no body could make acceptable."""
    if request.websocket and (terms.metered or terms.is_mcp):
        raise unmetered("a WebSocket", "Use the provider's HTTP API.")
    if terms.metered and not (terms.is_mcp or apis.find_endpoint(request) or apis.is_free(request)):
        raise _unknown_call(request)
    held = approving.methods_held(terms.approve, request.path)
    if terms.is_mcp or (held and request.method == "POST"):
        return True
    if approving.holds_method(held, request.method):
        return True
    return terms.metered and not apis.is_free(request)


def read_purchase(terms: Terms, request: Screened, body: bytes) -> Purchase:
    """Read a call. `require_allowed` then judges it."""
    purchase = Purchase(terms)
    if terms.metered and (found := apis.find_endpoint(request)):
        purchase.models, asked = apis.read_call(*found, request, body)
        purchase.asked = asked._replace(models=())
        purchase.meter = Meter(found[0].read_usage, hides_usage=bool(asked.edits))
    elif terms.is_mcp and (body or request.method not in ("GET", "HEAD", "DELETE")):
        purchase.mcp_method, purchase.tool = mcp.read_message(request, body)
    held = approving.methods_held(terms.approve, request.path)
    purchase.needs_approval = (
        approving.holds_method(held, request.method)
        or bool(held and request.method == "POST" and approving.names_a_method(request, body))
        or bool(purchase.tool and approving.holds_tool(terms.approve, purchase.tool))
    )
    return purchase


def _not_listed(kind: str, name: str) -> Refused:
    return Unlisted(f"{kind}-not-allowed", f"No rule allows the {kind} {name}.", f"{kind}s", name)


def _unknown_call(request: Screened) -> Refused:
    return unmetered(
        f"{request.method} {request.path:.200}",
        "Under `models` or `max_tokens`, make only calls that report their tokens as they end. "
        "The owner can relay other calls with a second secret.",
    )
