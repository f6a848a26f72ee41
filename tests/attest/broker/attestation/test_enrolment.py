import asyncio
import json

import pytest

from attest.client.joining import JoinToken
from attest.errors import BadInput
from tests.attest.broker.harness import VALUE, refused


async def test_a_token_and_a_trusted_ek_admit_one_host(site, unenrolled):
    token = await site.broker.join_token()
    enrolled = await unenrolled.enrol(site.server.url, token)
    assert (enrolled.host, enrolled.pending) == ("node-2", False)
    guest = site.guest(unenrolled)
    await guest.attest()
    assert await guest.secret() == VALUE
    with refused("bad-join-token", "used up"):
        await unenrolled.enrol(site.server.url, token)


async def test_a_genuine_tpm_alone_admits_nobody(site, unenrolled):
    made_up = JoinToken(identity=site.broker.identity, token="0" * 64)
    expired, cancelled = await site.broker.join_token(lifetime=5), await site.broker.join_token()
    site.clock.ahead = 6
    for token in (made_up, expired):
        with refused("bad-join-token"):
            await unenrolled.enrol(site.server.url, token)
    await site.broker.cancel_join_tokens()
    with refused("bad-join-token"):
        await unenrolled.enrol(site.server.url, cancelled)
    assert (await site.records())[-1]["refusal"]["code"] == "bad-join-token"


async def test_a_race_spends_a_token_no_more_than_its_uses(site, machine, unenrolled):
    await site.broker.remove_host("node-1")
    token, url = await site.broker.join_token(), site.server.url
    both = machine.enrol(url, token, name="a"), unenrolled.enrol(url, token, name="b")
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert sorted(getattr(each, "code", "") for each in outcomes) == ["", "bad-join-token"]


async def test_a_token_can_fix_the_name(site, unenrolled):
    token = await site.broker.join_token(host="gpu-7")
    with refused("bad-join-token", "gpu-7"):
        await unenrolled.enrol(
            site.server.url, JoinToken(identity=token.identity, token=token.token)
        )
    assert (await unenrolled.enrol(site.server.url, token)).host == "gpu-7"


async def test_a_tpm_with_no_certificate_waits_for_the_owner(site, unenrolled):
    token = await site.broker.join_token()
    assert (await unenrolled.enrol(site.server.url, token, ek_certificate=None)).pending
    with refused("unapproved-host"):
        await site.guest(unenrolled).attest()
    with refused("ek-mismatch"):
        await site.broker.approve_host("node-2", "0" * 64)
    _, pending = await site.broker.hosts()
    await site.broker.approve_host("node-2", pending.ek)
    assert await site.guest(unenrolled).attest() == {"key": 1}


async def test_one_tpm_has_one_name(site, machine, unenrolled):
    token, url = await site.broker.join_token(uses=9), site.server.url
    with refused("host-name-taken", "Another TPM"):
        await unenrolled.enrol(url, token, name="node-1")
    with refused("host-name-taken", "This TPM"):
        await machine.enrol(url, token, name="alias")
    await machine.enrol(url, token, name="node-1")
    await site.broker.revoke("host", "node-1")
    for name in ("node-1", "alias"):
        with refused("host-revoked"):
            await machine.enrol(url, token, name=name)


async def test_keys_of_the_wrong_kind(site, unenrolled):
    token, keys = await site.broker.join_token(), unenrolled.keys
    with refused("not-attestation-key"):
        await unenrolled.enrol(site.server.url, token, ak_public=keys.ek_public)
    with refused("not-endorsement-key"):
        await unenrolled.enrol(
            site.server.url, token, ek_public=keys.ak_public, ek_certificate=None
        )


async def test_a_token_file_is_read_as_saved_and_never_quoted(site, tmp_path):
    token, path = await site.broker.join_token(), tmp_path / "token.json"
    text = token.to_json().decode()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert JoinToken.load(path) == token
    for content, words in [
        (text[:-20], "not a whole join token"),
        (text.replace("MII", "X"), "not a whole join token"),
        ("[]", "not a whole join token"),
        (json.dumps(json.loads(text) | {"format": 2}), "format 2"),
    ]:
        path.write_text(content)
        with pytest.raises(BadInput, match=words) as failure:
            JoinToken.load(path)
        assert token.token not in str(failure.value) + repr(token)
