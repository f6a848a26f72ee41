"""A real Vault as the broker's source of secrets."""

import asyncio
import os
import re
import signal

import pytest

from attest.broker import vault as client
from attest.broker.vault import Vault, VaultSource
from attest.errors import BadInput, Unavailable
from tests.broker.harness import AGENT, VALUE, HttpError, refused
from tests.support import REPOSITORY, enclave
from tests.tools import running_vault

SECRET = f"secret/data/enclave/{AGENT}/key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    [policy] = re.findall(
        r"```hcl\n(.*?)```", (REPOSITORY / "docs/vault.md").read_text(), re.DOTALL
    )
    with running_vault(tmp_path_factory.mktemp("vault")) as server:
        server.post("sys/policies/acl/broker", policy=policy)
        yield server


@pytest.fixture
async def vault(server, site):
    server.ask("DELETE", SECRET.replace("data", "metadata"))
    server.post(SECRET, data={"value": "first"})
    made = server.post("auth/token/create", policies=["broker"], period="1h")
    server.token = made["auth"]["client_token"]
    await site.broker.set_secret_source(VaultSource(url=server.url, token=server.token))
    return server


async def outage(attempt, words):
    with pytest.raises(HttpError) as failure:
        await attempt
    assert (failure.value.status, failure.value.reply["code"]) == (503, "unavailable")
    assert words in failure.value.reply["detail"]


async def test_versions_follow_vault(site, vault):
    guest = await site.running()
    assert await guest.secret() == b"first"
    vault.post(SECRET, data={"value": "sécond"})
    assert await guest.attest() == {"key": 2}
    assert [lease.outdated for lease in await site.broker.leases()] == [["key"]]
    assert await guest.secret() == "sécond".encode()
    assert [(each.name, each.version) for each in await site.broker.secrets()] == [("key", 2)]
    with pytest.raises(BadInput, match=f"vault kv put secret/enclave/{AGENT}/key"):
        await site.broker.set_secret(AGENT, "key", b"would be ignored")

    vault.post(SECRET, data={"password": "in the wrong field"})
    with refused("unusable-secret", "no field value"):
        await guest.secret()
    for path in (SECRET, SECRET.replace("data", "metadata")):  # one version, and then all
        vault.ask("DELETE", path)
        with refused("secret-not-set"):
            await site.running()


async def test_the_same_version_from_another_source_is_another_release(site, vault):
    guest, source = await site.running(), VaultSource(url=vault.url, token=vault.token)
    for chosen, value, releases in [
        (source, b"first", 1),
        (source, b"first", 1),  # as when only its token changes
        (None, VALUE, 2),
        (source, b"first", 3),
    ]:
        await site.broker.set_secret_source(chosen)
        assert await guest.secret() == value
        noted = [each["details"] for each in await site.records() if each["action"] == "release"]
        assert [each["secrets"] for each in noted] == [{"key": 1}] * releases


async def test_a_broker_that_has_yet_to_hear_of_vault_releases_no_stored_value(
    site, vault, monkeypatch
):
    guest = await site.running()
    monkeypatch.setattr(type(site.broker.core), "has_vault", False)
    await outage(guest.secret(), "source of secrets has just changed")
    await outage(guest.attest(), "source of secrets has just changed")


async def test_an_outage_is_no_refusal(site, vault, monkeypatch):
    guest = await site.running()
    await guest.secret()
    with monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT", 0.1)
        vault.process.send_signal(signal.SIGSTOP)
        try:
            await outage(guest.secret(), "cannot be reached")
            await outage(guest.attest(), "cannot be reached")
            assert [lease.state for lease in await site.broker.leases()] == ["live"]
        finally:
            vault.process.send_signal(signal.SIGCONT)
    assert await guest.attest() == {"key": 1}

    vault.post("auth/token/revoke", token=vault.token)
    await outage(guest.attest(), "status 403")
    assert (await guest.standing())["live"] is True


async def test_a_missing_engine_is_not_a_missing_secret(vault):
    elsewhere = Vault(VaultSource(url=vault.url, token=vault.root, mount="absent"))
    with pytest.raises(Unavailable, match="status 404"):
        await elsewhere.version(AGENT, "key")


async def test_the_broker_renews_its_token(vault):
    await Vault(VaultSource(url=vault.url, token=vault.token)).renew_token()
    assert vault.post("auth/token/lookup", token=vault.token)["data"]["last_renewal"]
    await Vault(VaultSource(url=vault.url, token=vault.root)).renew_token()  # it has no expiry


async def test_the_command_checks_a_source_and_keeps_its_token_sealed(site, vault):
    def source(url, token=""):
        words = ["broker", "secret", "source", url, "--dir", site.folder]
        return asyncio.to_thread(enclave, *words, stdin=token)

    assert (await source("store")).returncode == 0
    wrong = await source(vault.url, os.urandom(8).hex())
    assert "status 403" in wrong.stderr
    assert await (await site.running()).secret() == VALUE
    assert (await source(vault.url, vault.token + "\n")).returncode == 0
    assert await (await site.running()).secret() == b"first"
    assert not any(vault.token.encode() in path.read_bytes() for path in site.folder.iterdir())


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ({"url": "http://vault.test:8200"}, "not a safe address"),
        ({"url": "https://user:word@vault.test"}, "not a safe address"),
        ({"prefix": "a/../sys"}, "not a path"),
        ({"token": "a\r\nX: y"}, "not a Vault token"),
        ({"ca": "junk"}, "not a PEM"),
    ],
)
def test_an_unusable_source(slip, words):
    with pytest.raises(BadInput, match=words):
        Vault(VaultSource(**{"url": "https://vault.test", "token": "t"} | slip))
