"""Paths, patterns, and `relay` as it is typed in a manifest and in a policy."""

import contextlib
import posixpath
import random
import re
import unicodedata
from urllib.parse import unquote

import pytest

from attest.base.net.calls import matches, normal_path, read_pattern
from attest.errors import BadInput, Refused
from attest.policy import parse_policy
from attest.policy.edit import EMPTY_POLICY, grant_text
from attest.relay.credentials import find_credential
from attest.relay.ledger import Call
from attest.relay.screening import Head, screen
from enclave.config import NetworkRule
from enclave.manifest import load_manifest
from tests.agents import write_agent
from tests.attest.relay.support import HOST, UPSTREAM_CA, relaying, rule

PIECES = [*"//./a;\\%?# ", "..", "%2e", "%2F", "%5c", "%25", "%41", "%3a", "%00", "%c0%af", "\xe9"]
PIECES += ["%ef%bc%8f", "%e2%80%a5", "%c3%a9", "%20"]  # a wide solidus, a two-dot leader
PIECES += ["%3F", "%23", "%3B", "%252F", "%252e", "b"]
PIECES += ["%253F", "%253B", "%CC%87"]  # the last is a dot above, which joins an F or a B


def as_servers_read(path):
    """As two servers in turn may read it, each taking any of the liberties that some take."""
    found = [path]
    for _ in range(2):
        found += map(unquote, {*found})
        found += [unicodedata.normalize("NFKC", each) for each in {*found}]
        for liberty, left in ((r"\\", "/"), ("[?#].*", ""), (";[^/]*", "")):
            found += [re.sub(liberty, left, each) for each in {*found}]
    return {*found}


def test_what_a_pattern_allows_stays_within_it_however_a_server_reads_the_path():
    chance, allowed = random.Random(6), 0
    patterns = {"/a/*": "/a/[^/]+", "/a/*/z": "/a/[^/]+/z", "/a/**": "/a/.+"}
    for _ in range(4000):
        middle = "".join(chance.choices(PIECES, k=chance.randrange(5)))
        try:
            path = normal_path(f"/a/{middle}{chance.choice(['', '/z'])}")
        except ValueError:
            continue
        assert normal_path(path) == path
        for pattern, meant in patterns.items():
            if matches(f"GET {pattern}", "GET", path):
                allowed += 1
                for read in as_servers_read(path):
                    assert re.fullmatch(meant, posixpath.normpath(read)), (pattern, path, read)
    assert allowed > 500


@pytest.mark.parametrize(
    "below",
    [
        "..%253B%CC%87/admin",  # decoded twice, `..;` and an accent
        "..%252F%CC%87",
        "x%253F/%252e%252e%3Fy",  # ended at `?` by a proxy, and decoded again by its server
        "%252F%3Bx%252Fy",
        "%25u002e%25u002e/admin",
    ],
)
def test_no_escape_leads_out_of_a_final_wildcard(below):
    def is_allowed():
        with contextlib.suppress(ValueError):
            return matches("GET /a/**", "GET", normal_path(f"/a/{below}"))

    assert not is_allowed()


def test_any_head_is_screened_or_refused():
    chance = random.Random(6)
    names = ["Host", "Authorization", "Content-Length", "Transfer-Encoding", "Connection", "X"]
    token = "enclave-lease-" + "a" * 64
    values = [*PIECES, HOST, token, "Bearer ", "chunked", "7", ":", ",", "\udcff"]
    for _ in range(3000):
        headers = [(chance.choice(names), "".join(chance.choices(values, k=2))) for _ in range(2)]
        headers[chance.randrange(3) :] = [("Host", HOST), ("X-Api-Key", token)]
        head = Head(HOST, "POST", "/" + "".join(chance.choices(values, k=2)), (1, 1), headers)
        with contextlib.suppress(Refused):
            assert token not in str(screen(find_credential(head).remove_token(head)))


def call_with(header):
    headers = [("Host", HOST), (header, "enclave-lease-" + "a" * 64)]
    credential = find_credential(head := Head(HOST, "POST", "/v1/chat", (1, 1), headers))
    return Call("", HOST, credential, screen(credential.remove_token(head)))


def test_an_open_call_is_judged_again_only_when_its_rules_change():
    call, first = call_with("Authorization"), rule()
    assert call.choose_rule([first]) is first
    assert call.choose_rule([rule()]) is first
    for _ in range(2):
        with pytest.raises(Refused, match="No rule allows POST /v1/chat"):
            call.choose_rule([rule(allow=("GET /v1/models",))])


def test_the_key_goes_in_no_header_that_a_server_keeps_or_quotes():
    usual = "Authorization X-Api-Key api-key apikey X-Goog-Api-Key xi-api-key X-Auth-Token"
    for header in f"{usual} Private-Token X-Subscription-Token Ocp-Apim-Subscription-Key".split():
        assert call_with(header).choose_rule([rule()]) == rule()
    kept = "X-Amz-Meta-Key X-Goog-Meta-Api-Key X-Author X-Keywords X-Cache-Key X-Csrf-Token"
    for header in f"{kept} X-Idempotency-Key Helicone-Property-Key X_Api_Key".split():
        with pytest.raises(Refused, match="may not go in the header"):
            call_with(header).choose_rule([rule()])


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("post  /v1/%63hat", ["POST /v1/chat"], ["GET /v1/chat", "POST /v1/chats", "POST /v1"]),
        ("GET /a/*", ["GET /a/b"], ["GET /a", "GET /a/", "GET /a/b/c"]),
        ("GET /a/**", ["GET /a/b", "GET /a/b/c/"], ["GET /a", "GET /a/", "GET /ab/c"]),
        ("POST /m/*:generate", ["POST /m/x:generate"], ["POST /m/:generate", "POST /m/x:tune"]),
        ("* /**", ["DELETE /", "GET /a/b"], ["TRACE /", "CONNECT /", "WEBSOCKET /"]),
        ("WebSocket /a", ["WEBSOCKET /a"], ["GET /a"]),
        (
            "GET /a/**",
            ["GET /a/b%2Fc", "GET /a/b%23c/d"],
            ["GET /a%2Fb", "GET /a/%2F", "GET /a/%3F"],
        ),
        ("GET /a/*", ["GET /a/why%3F", "GET /a/9%25"], ["GET /a/b%2Fc", "GET /a/b%252Fc"]),
        ("GET /a/*/z", ["GET /a/b%20c/z"], ["GET /a/b%3F/z", "GET /a/b%5Cc/z"]),
        ("GET /a/*%2f*/z", ["GET /a/b%2Fc/z"], ["GET /a/b/c/z", "GET /a/b%2Fc%2Fd/z"]),
        ("GET /a/*%23*/z", ["GET /a/b%23c/z"], ["GET /a/b%2Fc%23d/z", "GET /a/%23c/z"]),
    ],
)
def test_patterns(pattern, allowed, refused):
    calls = [*allowed, *refused]
    assert [call for call in calls if matches(read_pattern(pattern), *call.split())] == allowed


def manifest(folder, network=(), **relay):
    relay = {"host": HOST, "allow": ["POST /v1/chat"]} | relay
    secret = {"name": "key", "env": "KEY", "relay": {k: v for k, v in relay.items() if v}}
    files = {"ca.pem": UPSTREAM_CA.to_pem()}
    return load_manifest(
        write_agent(folder, secrets=[secret], network=list(network), files_in_folder=files)
    )


def test_a_relay_brings_its_own_network_rule(tmp_path):
    read = manifest(tmp_path, host="API.Model.test.", port=8443, max_bytes="1KiB")
    assert read.network == (NetworkRule(HOST, 8443, why="to spend key"),)
    assert read.secrets[0].relay == rule(
        allow=("POST /v1/chat",), port=8443, max_bytes=1024, ca=None
    )


def test_a_websocket_that_needs_approval_is_held_at_its_opening(tmp_path):
    assert manifest(tmp_path, approve=["websocket /a"]).secrets[0].relay.approve == ("GET /a",)


def test_the_hosts_rule_gives_port_and_trust_to_the_relay_and_not_the_agent(tmp_path):
    read = manifest(tmp_path, [{"host": HOST, "port": 8443, "ca": "ca.pem", "private": True}])
    assert read.secrets[0].relay == rule(allow=("POST /v1/chat",), port=8443, private=True)
    assert (read.ca_files, len(read.network)) == ((), 1)


@pytest.mark.parametrize(
    ("relay", "words"),
    [
        ({"host": "*.model.test"}, "relay.host: This is a wildcard"),
        ({"host": "https://me:hunter2@a.test"}, "Write one name"),
        ({"host": "192.0.2.7"}, "goes by server name"),
        ({"host": None}, "relay.host: This is missing"),
        ({"allow": None}, "relay.allow: This is missing"),
        ({"allow": "POST /v1"}, "square brackets"),
        ({"allow": ["/v1/chat"]}, "not a method and a path"),
        ({"allow": ["TRACE /"]}, "not a method and a path"),
        ({"allow": ["GET /a?b=1"]}, "no host and no query"),
        ({"allow": ["GET /**/a"]}, "too many stars"),
        ({"port": 70000}, "out of range"),
        ({"max_request": 5}, "Did you mean `max_requests`"),
        ({"network": [{"host": HOST}, {"host": HOST, "port": 80}]}, "another port"),
        ({"network": [{"host": HOST}], "port": 8443}, "another port"),
        ({"network": [{"host": HOST, "ca": "agent.py"}]}, "network#1.ca: This holds no cert"),
        ({"network": [{"host": HOST, "ca": "none.pem"}]}, "There is no file"),
    ],
)
def test_a_mistake_in_a_manifest_is_explained(tmp_path, relay, words):
    with pytest.raises(BadInput, match=words) as caught:
        manifest(tmp_path, **relay)
    assert "hunter2" not in str(caught.value)
    assert len(caught.value.cause.splitlines()) == 1


def test_a_policy_reads_back_what_allow_wrote():
    written = relaying(port=8443, header="x-key", max_requests=0, max_bytes=5, private=True)
    assert parse_policy(EMPTY_POLICY + grant_text(written)).grants == (written,)


def test_a_misspelt_name_does_not_leave_the_secret_released():
    text = EMPTY_POLICY + grant_text(relaying()).replace("relay.key", "relay.kye")
    with pytest.raises(BadInput, match=r"relay\.kye: The grant gives no such secret"):
        parse_policy(text)
