"""Signing again for AWS. tests/providers has the same with boto3."""

import hashlib
import json
import logging
import sys
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from aiohttp import web

from attest.errors import Refused
from attest.relay import body
from attest.relay.choosing import is_for_bedrock
from attest.relay.credentials import aws_sigv4
from attest.relay.screening import Screened
from attest.relay.scrubbing import Scrubber
from tests.attest.broker.harness import AGENT, refused
from tests.attest.relay.checks import AWS_KEYS, canonical_request, check_aws, sigv4
from tests.attest.relay.credentials.support import hold
from tests.attest.relay.support import KEY, rule

ARN = quote("arn:aws:bedrock:eu-central-1:123456789012:inference-profile/eu.small-v1:0", safe="")
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def aws(service, **changes):
    usual = {"kind": "aws-sigv4", "region": "eu-central-1", "allow": ("* /**",)}
    return rule(**usual | changes, service=service)


async def signing(stage, service, keys=AWS_KEYS, **changes):
    """A function that calls as an SDK would, but for a region and a service of its own choice."""

    async def check(request):
        check_aws(request, await request.read(), "eu-central-1", service, keys)
        return web.Response(text="fine")

    [token] = await hold(stage, key=(json.dumps(keys), aws(service, **changes)))
    scope = "20200101/us-east-1/iam/aws4_request, SignedHeaders=host, Signature=00"
    signed = {"Authorization": f"AWS4-HMAC-SHA256 Credential={token}/{scope}"}
    stage.upstream.reply = check

    def call(*words, headers=None, **options):
        more = {"X-Amz-Date": "20200101T000000Z", **(headers or {})}
        return stage.outcome(*words, headers=signed | more, **options)

    return call


def test_the_stand_in_and_the_relay_both_give_the_signature_that_aws_publishes(monkeypatch):
    """AWS's example key, and its answer for a bare GET."""
    host, secret = "example.amazonaws.com", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"
    signature = "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"
    date, payload = "20150830T123600Z", hashlib.sha256().hexdigest()
    signed = {"host": host, "x-amz-date": date}
    canonical = canonical_request("GET", "/", signed, payload, is_s3=False)
    assert sigv4(canonical, date, "20150830/us-east-1/service/aws4_request", secret) == signature

    moment = datetime(2015, 8, 30, 12, 36, tzinfo=UTC)
    monkeypatch.setattr(aws_sigv4._botocore().auth, "get_current_datetime", lambda: moment)
    request, keys = (
        Screened(host, 443, "GET", "/", "", [], 0),
        aws_sigv4._Keys("AKID", secret, None),
    )
    where = aws("service", host=host, region="us-east-1")
    assert aws_sigv4._sign(request, where, keys, payload)[1] == signature


def test_a_bucket_named_after_bedrock_has_no_exception_for_arns():
    assert is_for_bedrock(rule(host="bedrock-runtime.us-gov-west-1.amazonaws.com"))
    for host in ("bedrock-logs.s3.amazonaws.com", "bedrock.s3-us-west-2.amazonaws.com"):
        assert not is_for_bedrock(rule(host=host))


async def test_a_call_is_signed_for_the_rules_region_and_service(stage, caplog):
    async def chunks():
        yield b"a" * 70_000
        yield b"b"

    caplog.set_level(logging.DEBUG)
    call = await signing(stage, "bedrock", allow=("POST /model/*/converse",))
    theirs = {"X-Amz-Security-Token": "theirs", "X-Amz-Content-Sha256": "UNSIGNED-PAYLOAD"}
    assert await call("POST", f"/model/{ARN}/converse?b=/:=&a=+", headers=theirs, data=b"{}") == 200
    assert await call("POST", "/model/small/converse", data=chunks()) == 200
    for model in ("small%2Finvoke", f"{ARN}%3F", f"{ARN}%252F"):
        assert await call("POST", f"/model/{model}/converse") == "call-not-allowed"
    assert AWS_KEYS["SessionToken"] not in caplog.text

    lasting = {name: AWS_KEYS[name] for name in ("AccessKeyId", "SecretAccessKey")}
    call = await signing(stage, "execute-api", lasting, allow=("GET /model/*",))
    assert await call("GET", "/model/small") == 200
    assert await call("GET", f"/model/{ARN}") == "call-not-allowed"  # only Bedrock's is one segment


async def test_a_signature_covers_a_second_secret(stage):
    call = await signing(stage, "execute-api")
    secrets = {"key": (json.dumps(AWS_KEYS), aws("execute-api")), "plan": (KEY, rule(query="key"))}
    token, plan = await hold(stage, **secrets)
    signed = {"Authorization": f"AWS4-HMAC-SHA256 Credential={token}/"}
    assert await call("POST", f"/v1/chat?key={plan}", headers=signed) == 200
    assert stage.upstream.seen[0].query["key"] == KEY


async def test_an_error_that_quotes_the_signed_request_gives_nothing_away(stage):
    call = await signing(stage, "s3")
    assert await call("PUT", "/a", headers={"X-Amz-Content-Sha256": "0" * 64}, data=b"a") == 403
    signature = stage.upstream.seen[0].headers["Authorization"][-64:]
    assert stage.last.startswith("SignatureDoesNotMatch")
    for value in (AWS_KEYS["AccessKeyId"], AWS_KEYS["SessionToken"], signature):
        assert value[-20:] not in stage.last
        assert value[-20:].encode().hex(" ") not in stage.last


async def test_only_s3_takes_a_body_of_any_size_and_gives_a_range(stage, monkeypatch):
    monkeypatch.setattr(body.Body.whole, "__defaults__", (100_000,))
    large = {"data": bytes(200_000), "headers": {"X-Amz-Content-Sha256": "UNSIGNED-PAYLOAD"}}
    for service, outcome, passed in (("bedrock", "body-too-large", None), ("s3", 200, "bytes=0-1")):
        call = await signing(stage, service)
        assert await call("PUT", "/a", **large) == outcome
        assert await call("GET", "/a", headers={"Range": "bytes=0-1"}) == 200
        assert stage.upstream.seen[-1].headers.get("Range") == passed
    chunked = {"X-Amz-Content-Sha256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}
    assert await call("PUT", "/a", headers=chunked) == "signed-chunks"
    assert await call("PUT", "/a/../b") == "ambiguous-request"
    assert await call("GET", "/a?X-Amz-Credential=theirs") == "other-credential"


@pytest.mark.parametrize(
    ("service", "name", "calls"),
    [
        (
            "sts",
            "AssumeRole",
            [
                {"headers": FORM, "data": b"Action=AssumeRole"},
                {"headers": FORM, "data": b"Action=GetCallerIdentity&a=;Action=AssumeRole"},
                {"path": "/?%41ction=AssumeRole", "data": b"Action=GetCallerIdentity"},
            ],
        ),
        ("iam", "CreateAccessKey", [{"data": b"Action=ListUsers&Action=CreateAccessKey"}]),
        (
            "ecr",
            "GetAuthorizationToken",
            [{"headers": {"X-Amz-Target": "E.GetAuthorizationToken"}}],
        ),
        ("s3express", "x-amz-copy-source", [{"headers": {"X-Amz-Rename-Source": "k"}}]),
        ("s3express", "CreateSession", [{"method": "GET", "path": "/?session"}]),
        (
            "s3",
            "x-amz-copy-source",
            [{"headers": {"X-Amz-Copy-Source": "b/k"}}, {"path": "/a?x-amz-copy-source=b%2Fk"}],
        ),
    ],
)
async def test_an_action_that_mints_or_copies_needs_its_name_in_the_rule(
    stage, service, name, calls
):
    call = await signing(stage, service)
    for options in calls:
        assert await call(**options) in ("mints-credential", "call-not-allowed")
        assert f'add \\"{name}\\" to the relay\'s `permit`' in stage.last
    assert stage.upstream.seen == []
    call = await signing(stage, service, permit=(name,))
    assert [await call(**options) for options in calls] == [200] * len(calls)


async def test_sts_says_who_we_are_but_does_nothing_that_the_relay_cannot_read(stage):
    call = await signing(stage, "sts")
    harmless = {"headers": FORM, "data": b"Action=GetCallerIdentity&Version=2011-06-15"}
    assert await call(**harmless) == 200
    assert await call(data=b"\x1f\x8b") == "mints-credential"
    assert await call(**harmless | {"headers": {"Content-Encoding": "gzip"}}) == "mints-credential"


async def test_unusable_keys_are_refused_at_the_start_and_never_quoted(stage, monkeypatch):
    call = await signing(stage, "bedrock")
    expired = json.dumps(AWS_KEYS | {"Expiration": "2020-01-01T00:00:00+00:00"})
    await stage.broker.set_secret(AGENT, "key", expired.encode())
    assert await call() == "secret-expired"
    for value in ("AKIAHUNTER2", '{"AccessKeyId": "hunter2 "}', "[" * 5000):
        with pytest.raises(Refused, match="export-credentials") as caught:
            await hold(stage, key=(value, aws("bedrock")))
        assert "hunter2" not in str(caught.value).lower()
    await hold(
        stage, key=("\ufeff" + json.dumps(AWS_KEYS, indent=1).replace("\n", "\r\n"), aws("s3"))
    )

    aws_sigv4._botocore.cache_clear()
    monkeypatch.setitem(sys.modules, "botocore.auth", None)
    with refused("signer-missing", "'.[aws]'"):
        await hold(stage, key=(json.dumps(AWS_KEYS), aws("bedrock")))


@pytest.mark.parametrize("size", [1, 3, 7, 50])
def test_a_binary_event_is_not_held_back_for_its_checksum(size):
    event = (len(KEY) + 16).to_bytes(4) + bytes(8) + KEY.encode() + b"abcd"
    scrubber = Scrubber({KEY: ""}, from_aws=True)
    scrubber.headers(200, [("Content-Type", "application/vnd.amazon.eventstream")])
    for _ in range(2):
        pieces = [scrubber.feed(event[at : at + size]) for at in range(0, len(event), size)]
        assert b"".join(pieces) == event.replace(KEY.encode(), b"*" * len(KEY))


async def test_only_aws_can_end_an_event_and_so_start_the_masking_afresh(stage):
    async def echo(request):
        response = web.StreamResponse(headers={"Content-Type": request.query["type"]})
        await response.prepare(request)
        await response.write((24).to_bytes(4) + KEY[:20].encode())
        await response.write(await stage.upstream.chunks.get())
        return response

    stage.upstream.reply = echo
    async with stage.request(path="/v1/chat?type=application/vnd.amazon.eventstream") as reply:
        first = await reply.content.readany()
        stage.upstream.chunks.put_nowait(KEY[20:].encode())
        assert (first + await reply.content.read())[4:] == b"*" * len(KEY)
