"""Static secrets: in two headers, in the query, as a password, several at once, and uploads."""

from urllib.parse import urlsplit

from aiohttp import web

from tests.attest.relay.credentials.support import basic, hold
from tests.attest.relay.support import HOST, KEY, rule

SECOND = "second-key-0123456789"


async def echo(request):
    return web.Response(text=f"{request.raw_path} {[*request.headers.values()]}")


async def test_one_key_fills_both_headers_that_hold_its_token(stage):
    assert await stage.outcome(headers={"X-Api-Key": stage.token, "Api-Key": stage.token}) == 200
    [seen] = stage.upstream.seen
    assert (seen.headers["X-Api-Key"], seen.headers["Api-Key"]) == (KEY, KEY)
    assert (await stage.spent())[0] == 1


async def test_a_key_goes_only_in_the_parameter_that_the_rule_names(stage):
    stage.upstream.reply = echo
    await stage.allow(query="appid")

    async def outcome(query):
        return await stage.outcome(path=f"/v1/chat?{query}".replace("T", stage.token), headers={})

    assert await outcome("a=1&appid=T&b=%2F") == 200
    [seen] = stage.upstream.seen
    assert [*seen.query.items()] == [("a", "1"), ("b", "/"), ("appid", KEY)]
    assert stage.last.startswith("/v1/chat?a=1&b=%2F&appid=****")
    assert await outcome("q=T") == await stage.outcome() == "token-misplaced"
    for query in ("appid=T&appid=theirs", "appid=T&a=1;APP%49D=theirs", "appid=T&appid=T"):
        assert await outcome(query) == "other-credential"
    await stage.allow(query="appid", header="authorization")
    assert await outcome("appid=T") == await stage.outcome() == 200
    assert "sk-real" not in str(await stage.records("relay"))


async def test_a_password_goes_with_the_agents_user_name_unless_the_rule_has_one(stage):
    stage.upstream.reply, password = echo, "correct horse battery"
    [token] = await hold(stage, key=(password, rule(kind="basic")))
    async with stage.request(headers={}) as challenge:
        assert challenge.headers["WWW-Authenticate"].startswith("Basic ")
    assert await stage.outcome(headers=basic("ann", token)) == 200
    sent = basic("ann", password)["Authorization"]
    assert f"'Basic {'*' * (len(sent) - 6)}'" in stage.last
    for headers in (basic(token, ""), basic(token, token), {"Authorization": f"Bearer {token}"}):
        assert await stage.outcome(headers=headers) == "token-misplaced"
    await stage.allow(kind="basic", user="deploy")
    assert await stage.outcome(headers=basic("root", token)) == 200
    seen = [request.headers["Authorization"] for request in stage.upstream.seen]
    assert seen == [sent, basic("deploy", password)["Authorization"]]
    await stage.allow()
    assert await stage.outcome(headers=basic("ann", token)) == "token-misplaced"


async def test_each_of_two_secrets_has_its_own_rule_budget_and_record(stage):
    stage.upstream.reply = echo
    narrow = rule(allow=("POST /v1/chat",), max_requests=1)
    first, second = await hold(stage, key=(KEY, rule()), other=(SECOND, narrow))
    both = {"Authorization": f"Bearer {first}", "X-Api-Key": second}
    assert await stage.outcome(path="/v1/files/a", headers=both) == "call-not-allowed"
    assert await stage.outcome(headers=both) == 200
    assert (KEY in stage.last, SECOND in stage.last) == (False, False)
    assert await stage.outcome(headers=both) == "budget-spent"
    [seen] = stage.upstream.seen
    assert (seen.headers["Authorization"], seen.headers["X-Api-Key"]) == (f"Bearer {KEY}", SECOND)
    ended = await stage.ended(4)
    assert sorted(r["details"]["secret"] for r in ended if "refusal" not in r) == ["key", "other"]
    assert [budget.requests for budget in await stage.broker.budgets()] == [1, 1]
    assert await stage.outcome(headers={"X-Api-Key": first}) == 200  # one host, one at a time


async def test_two_secrets_go_together_only_from_one_lease_to_one_server(stage):
    elsewhere = stage.token
    first, second = await hold(stage, key=(KEY, rule()), other=(SECOND, rule(private=True)))
    for key, code in ((elsewhere, "other-credential"), (first, "rules-differ")):
        assert await stage.outcome(headers={"Api-Key": key, "X-Api-Key": second}) == code
    assert stage.upstream.seen == []


async def test_an_upload_goes_on_only_at_the_url_that_the_relay_gave_out(stage):
    query = "upload_id=an-id-that-is-a-credential&upload_protocol=resumable"

    async def begin(request):
        headers = {"X-Goog-Upload-URL": f"https://{HOST}/v1/files/up?{query}"}
        headers["Location"] = f"https://other.test/up?{query}"
        headers["X-GUploader-UploadID"] = "an-id-that-is-a-credential"
        return web.Response(headers=headers)

    stage.upstream.reply = begin
    async with stage.request() as reply:
        assert "an-id" not in str(reply.headers)
        url = urlsplit(reply.headers["X-Goog-Upload-URL"])
    stage.upstream.reply, given = echo, f"{url.path}?{url.query}"
    assert await stage.outcome(path=given, headers={}, data=b"part") == 200
    assert "an-id" not in stage.last
    assert await stage.outcome(path=given) == 200  # with the key's header too
    assert {seen.raw_path for seen in stage.upstream.seen[1:]} == {f"/v1/files/up?{query}"}
    earlier = stage.token
    await stage.lease()
    for altered in (
        given.replace("/up?", "/down?"),
        given[:-2],
        given.replace(earlier, stage.token),
        f"{url.path}?enclave-upload={earlier}.00",
    ):
        assert await stage.outcome(path=altered, headers={}) == "unknown-upload"
    await stage.allow(allow=("POST /v1/chat",))
    assert await stage.outcome(path=given, headers={}) == "call-not-allowed"
    assert len(stage.upstream.seen) == 3
