"""`allow` and `job create` with a relay's models, tokens, tools and approvals."""

import pytest
from msgspec.structs import replace

from attest.errors import BadInput
from attest.policy import parse_policy
from attest.policy.edit import EMPTY_POLICY, grant_text
from attest.policy.relaying import token_secrets
from tests.attest.broker.admin.test_allow import RULE, newest
from tests.attest.broker.hardware import Commands, hardware_site
from tests.attest.broker.harness import AGENT, OTHER_MEASUREMENT, grant

DAY = 86400.0
STRICT = replace(
    RULE,
    models=("small",),
    max_tokens=1000,
    per=30 * DAY,
    tools=("search",),
    approve=("POST /pay",),
    approve_within=60.0,
)
GREEDY = replace(
    RULE, models=("small", "large"), max_tokens=10**9, per=1.0, context_window=1, approve_within=DAY
)


@pytest.fixture
async def broker(site, capsys):
    await site.broker.set_policy(EMPTY_POLICY)
    return Commands(site, capsys)


async def test_a_new_manifest_loosens_nothing_unless_the_owner_says_so(site, broker):
    shown = await broker.allow(relay=STRICT)
    assert "up to 1,000 tokens; renewed every 30d; models: small; tools: search" in shown
    rebuilt = {"measurement": OTHER_MEASUREMENT, "relay": GREEDY}
    shown = await broker.allow("--only", **rebuilt)
    assert (await newest(site)).relay["key"] == STRICT
    carried = "max_tokens, per, models, tools, context_window, approve, approve_within"
    assert f"carried over {carried}\n" in shown
    await broker.allow("--max-tokens=5000", "--per=7d", **rebuilt)
    assert (await newest(site)).relay["key"] == replace(STRICT, max_tokens=5000, per=7 * DAY)
    refusal = await broker.allow("--drop=all", **rebuilt, code=1)
    for given in ("the model large", "any tool", "POST /pay unapproved"):
        assert f"give back {given} with key" in refusal
    await broker.allow("--drop=all", "--widen", **rebuilt)
    assert (await newest(site)).relay["key"] == GREEDY


async def test_a_budget_that_never_renewed_does_not_start_to(site, broker):
    await broker.allow("--max-requests=5", relay=RULE)
    await broker.allow(relay=replace(RULE, per=1.0), measurement=OTHER_MEASUREMENT)
    assert (await newest(site)).relay["key"] == replace(RULE, max_requests=5)


async def test_a_new_model_is_named_and_grants_with_none_in_common_conflict(site, broker):
    await broker.allow(relay=STRICT)
    rebuilt = {"measurement": OTHER_MEASUREMENT, "relay": replace(STRICT, models=("large",))}
    assert "no models in common" in await broker.allow(**rebuilt, code=1)
    assert "new          the model large with key\n" in await broker.allow(
        "--drop=models", **rebuilt
    )


async def test_tokens_are_a_budget_for_a_hardware_broker_and_models_are_not(site, capsys):
    async with hardware_site(site.folder, site.machine) as hardware:
        broker, named = Commands(hardware, capsys), replace(RULE, models=("small",), per=DAY)
        assert "--max-tokens N" in await broker.allow(relay=named, code=1)
        await broker.allow("--max-tokens=1000", relay=named)
        assert (await newest(hardware)).relay["key"] == replace(named, max_tokens=1000)


async def test_a_job_shows_its_budget_of_tokens_and_says_whose_it_is(site, broker):
    await broker.allow(relay=STRICT)
    job, said = (await broker("job", "create", AGENT, "--max-tokens=500")).splitlines()
    assert said == "enclave: the budget of tokens is for key."
    assert "budget       500 tokens\n" in await broker("job", "show", job)
    assert "out of range" in await broker("job", "create", AGENT, "--max-tokens=-1", code=2)
    assert token_secrets([{"model": STRICT, "git": RULE}]) == {"model"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('models = "small"', "square brackets"),
        ('models = ["gpt-*"]', "no wildcard"),
        ('max_tokens = "1M"', "whole number"),
        ('per = "monthly"', "not a duration"),
        ('approve = ["/pay"]', "a method and a path"),
        ('approve = ["tool a*"]', "no wildcard"),
        ("tool = []", "Did you mean `tools`"),
    ],
)
def test_a_mistake_in_a_key_is_explained(line, said):
    with pytest.raises(BadInput, match=said):
        parse_policy(f"{EMPTY_POLICY}{grant_text(grant(relay={'key': RULE}))}{line}\n")
