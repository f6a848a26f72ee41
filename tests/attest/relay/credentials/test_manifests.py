"""The kinds' keys, as they are typed in a manifest and reviewed in a policy."""

import pytest
from msgspec.structs import replace

from attest.errors import BadInput
from attest.policy import parse_policy
from attest.policy.edit import EMPTY_POLICY, grant_text
from attest.policy.widening import additions, widening_refusal
from enclave.manifest import load_manifest
from tests.agents import write_agent
from tests.attest.relay.support import HOST, UPSTREAM_CA, relaying

CA = UPSTREAM_CA.certificate_pem
OAUTH = {"kind": "oauth2", "token_url": "https://login.test/t/oauth2/v2.0/token", "client_id": "c"}
AWS = {"kind": "aws-sigv4", "region": "eu-west-1", "service": "s3"}


def manifest(folder, env="KEY", network=(), variables=None, **relay):
    secret = {"name": "key", "env": env, "relay": {"host": HOST, "allow": []} | relay}
    options = {"agent": {"env": variables or {}}, "files_in_folder": {"ca.pem": CA}}
    return load_manifest(write_agent(folder, secrets=[secret], network=list(network), **options))


@pytest.mark.parametrize(
    ("host", "service", "region"),
    [
        ("bedrock-runtime.eu-central-1.amazonaws.com", "bedrock", "eu-central-1"),
        ("bedrock-runtime-fips.us-gov-west-1.amazonaws.com", "bedrock", "us-gov-west-1"),
        ("vpce-1-a.bedrock-runtime.us-east-1.vpce.amazonaws.com", "bedrock", "us-east-1"),
        ("my.bucket.s3.dualstack.ap-southeast-2.amazonaws.com", "s3", "ap-southeast-2"),
        ("bucket.s3.amazonaws.com", "s3", "us-east-1"),
        ("a1.execute-api.cn-north-1.amazonaws.com.cn", "execute-api", "cn-north-1"),
    ],
)
def test_awss_host_gives_the_service_and_the_region(tmp_path, host, service, region):
    read = manifest(tmp_path, "AWS_ACCESS_KEY_ID", kind="aws-sigv4", host=host)
    assert f"signed for {service} in {region}" in read.secrets[0].relay.summary
    assert read.agent.env["AWS_DEFAULT_REGION"] == region


def test_the_token_host_is_relayed_too_and_the_owners_variables_stay(tmp_path):
    login = {"host": "login.test", "ca": "ca.pem", "private": True}
    read = manifest(tmp_path, "AZURE_CLIENT_SECRET", [login], {"AZURE_TENANT_ID": "x"}, **OAUTH)
    relay = read.secrets[0].relay
    assert (relay.token_ca, relay.token_private, relay.ca, relay.private) == (CA, True, None, False)
    assert (relay.hosts, read.ca_files) == ({HOST, "login.test"}, ())
    assert (read.agent.env["AZURE_TENANT_ID"], read.agent.env["AZURE_CLIENT_ID"]) == ("x", "c")
    assert manifest(tmp_path, **OAUTH).agent.env == {}


@pytest.mark.parametrize(
    ("relay", "words"),
    [
        ({"kind": "sigv4"}, "Did you mean `aws-sigv4`"),
        ({"kind": "aws-sigv4", "region": "auto"}, "relay.service: The kind 'aws-sigv4' needs this"),
        ({"user": "ann"}, 'add kind = "basic"'),
        ({"kind": "basic", "user": "ann:hunter2"}, "relay.user: This cannot be used"),
        ({"kind": "google", "header": "x-key"}, "relay.header: This has no effect"),
        ({"kind": "oauth2", "client_id": "c"}, "relay.token_url: The kind 'oauth2' needs this"),
        (OAUTH | {"token_url": "http://login.test/token"}, "must begin with https://"),
        (OAUTH | {"token_url": "https://c:hunter2@login.test/token"}, "more than a host"),
        (OAUTH | {"token_url": "https://192.0.2.7/token"}, "goes by server name"),
        (OAUTH | {"network": [{"host": "login.test", "port": 80}]}, "another port"),
        (AWS | {"permit": ["sts:*"]}, 'like "AssumeRole"'),
    ],
)
def test_a_mistake_is_explained(tmp_path, relay, words):
    with pytest.raises(BadInput, match=words) as caught:
        manifest(tmp_path, **relay)
    assert "hunter2" not in str(caught.value)
    assert len(caught.value.cause.splitlines()) == 1


def test_a_policy_reads_back_each_kind_and_refuses_half_of_one():
    oauth = OAUTH | {"token_ca": CA, "token_private": True, "client_auth": "basic", "scope": "a b"}
    for keys in (oauth, AWS | {"permit": ("AssumeRole",)}, {"kind": "basic", "user": ""}):
        written = relaying(**keys)
        assert parse_policy(EMPTY_POLICY + grant_text(written)).grants == (written,)
    with pytest.raises(BadInput, match=r"relay\.key\.token_url: The kind"):
        parse_policy(EMPTY_POLICY + grant_text(relaying(kind="oauth2", client_id="c")))


@pytest.mark.parametrize(
    ("before", "change", "words"),
    [
        (OAUTH, {"token_url": "https://login.test/other"}, "get tokens for key from"),
        (OAUTH, {"token_ca": CA}, "at login.test under the CA"),
        (OAUTH, {"token_private": True}, "at any address"),
        (OAUTH, {"scope": "admin"}, "with the scope 'admin'"),
        (OAUTH, {"client_id": "d"}, "as the client 'd'"),
        (OAUTH, {"kind": "key", "token_url": None, "client_id": None}, "as a static key"),
        (OAUTH | {"kind": "google", "client_id": None}, {"subject": "ceo"}, "acting as ceo"),
        ({}, {"query": "text"}, "in the query parameter text"),
        (AWS, {"service": "sts"}, "signed for sts"),
        (AWS, {"region": "us-east-1"}, "in us-east-1"),
        ({"kind": "basic", "user": "ann"}, {"user": None}, "not as basic as the user 'ann'"),
    ],
)
def test_a_new_build_cannot_quietly_spend_a_secret_as_something_else(before, change, words):
    old, new = relaying(**before), replace(relaying(**before | change), measurements=("b" * 64,))
    assert words in widening_refusal(new, [old]).cause
    assert widening_refusal(replace(old, measurements=new.measurements), [old]) is None


def test_what_the_owner_took_out_of_a_rule_does_not_come_back():
    permitted = relaying(**AWS, permit=("AssumeRole",))
    assert additions(permitted, [relaying(**AWS)]) == [f"AssumeRole at {HOST} with key"]
    assert "give back AssumeRole" in widening_refusal(permitted, [relaying(**AWS)]).cause
    assert "the query parameter" in widening_refusal(relaying(query="k"), [relaying()]).cause
    assert "any usual header" in widening_refusal(relaying(), [relaying(query="k")]).cause
    assert widening_refusal(relaying(kind="basic", user="ann"), [relaying(kind="basic")]) is None
