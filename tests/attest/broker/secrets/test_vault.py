"""A real Vault as the broker's source of secrets."""

import asyncio
import os
import re
import signal
import subprocess

import pytest

from attest.broker.secrets import ConfiguredSecrets
from attest.broker.vault import Vault, VaultSource, api
from attest.errors import BadInput, Unavailable
from tests.attest.broker.harness import AGENT, VALUE, HttpError, refused
from tests.support import REPOSITORY, enclave
from tests.tools import running_vault, tool

SECRET = f"secret/data/enclave/{AGENT}/key"
[POLICY] = re.findall(
    r"```hcl\n(.*?)```", (REPOSITORY / "docs/how-to/use-vault.md").read_text(), re.DOTALL
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_vault(tmp_path_factory.mktemp("vault")) as server:
        server.post("sys/policies/acl/broker", policy=POLICY)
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
    assert await guest.attest() == {"key": 3}  # the store's value was 1
    assert [lease.outdated for lease in await site.broker.leases()] == [["key"]]
    assert await guest.secret() == "sécond".encode()
    assert [lease.outdated for lease in await site.broker.leases()] == [[]]
    [listed] = await site.broker.secrets()
    assert (listed.name, listed.version, listed.vault_version) == ("key", 3, 2)
    with pytest.raises(BadInput, match=f"vault kv put secret/enclave/{AGENT}/key"):
        await site.broker.set_secret(AGENT, "key", b"would be ignored")

    vault.post(SECRET, data={"password": "in the wrong field"})
    with refused("unusable-secret", "no field value"):
        await guest.secret()
    for path in (SECRET, SECRET.replace("data", "metadata")):  # one version, and then all
        vault.ask("DELETE", path)
        with refused("secret-not-set"):
            await site.running()


async def test_a_secret_that_only_vault_has_held_has_vaults_numbers(site, vault):
    for value in "abc":
        vault.post(f"secret/data/enclave/{AGENT}/own", data={"value": value})
    try:
        assert await site.broker.secret_source.read(AGENT, "own", None) == (3, b"c")
    finally:
        vault.ask("DELETE", f"secret/metadata/enclave/{AGENT}/own")


async def test_numbers_that_start_again_in_vault_hide_no_rotation(site, vault):
    guest = await site.running()
    assert (await guest.attest(), await guest.secret()) == ({"key": 2}, b"first")
    vault.ask("DELETE", SECRET.replace("data", "metadata"))
    assert vault.post(SECRET, data={"value": "rotated"})["data"]["version"] == 1
    assert [lease.outdated for lease in await site.broker.leases()] == [["key"]]
    assert (await guest.attest(), await guest.secret()) == ({"key": 3}, b"rotated")
    noted = [each["details"] for each in await site.records() if each["action"] == "vault-secret"]
    assert [(each["version"], each["vault_version"]) for each in noted] == [(2, 1), (3, 1)]


async def test_no_number_stands_for_two_values_across_sources(site, vault):
    guest, source = await site.running(), VaultSource(url=vault.url, token=vault.token)
    for chosen, value, number in [
        (source, b"first", 2),
        (source, b"first", 2),  # as when only its token changes
        (None, VALUE, 1),
        (source, b"first", 2),
    ]:
        await site.broker.set_secret_source(chosen)
        assert (await guest.attest(), await guest.secret()) == ({"key": number}, value)
    noted = [each["details"] for each in await site.records() if each["action"] == "release"]
    assert [each["secrets"]["key"] for each in noted] == [2, 1, 2]
    await site.broker.set_secret_source(None)
    assert await site.broker.set_secret(AGENT, "key", b"new") == 3


@pytest.mark.parametrize(
    "slow", [(Vault, "read"), (ConfiguredSecrets, "read")], ids=["in Vault", "after it"]
)
async def test_a_read_in_flight_does_not_outlast_its_source(site, vault, monkeypatch, slow):
    guest, honest = await site.running(), getattr(*slow)

    async def overtaken(*asked):
        answer = await honest(*asked)
        await site.broker.set_secret_source(None)
        return answer

    monkeypatch.setattr(*slow, overtaken)
    await outage(guest.secret(), "source of secrets has just changed")
    assert "release" not in [each["action"] for each in await site.records()]
    assert await guest.secret() == VALUE


async def test_a_former_source_cannot_end_a_lease(site, vault, monkeypatch):
    guest, honest = await site.running(), Vault.version
    vault.ask("DELETE", SECRET)

    async def overtaken(*asked):
        answer = await honest(*asked)
        await site.broker.set_secret_source(None)
        return answer

    monkeypatch.setattr(Vault, "version", overtaken)
    await outage(guest.attest(), "source of secrets has just changed")
    assert await guest.attest() == {"key": 1}


async def test_a_value_follows_the_rule_for_line_ends(site, vault):
    guest = await site.running()
    for data, value in [
        ({"value": "\ufeffsk-1\r\n"}, b"sk-1"),
        ({"value": "two\nlines\n"}, b"two\nlines\n"),
        ({"value": "sk-1\n", "raw": "true"}, b"sk-1\n"),
    ]:
        vault.post(SECRET, data=data)
        assert await guest.secret() == value
    put = [tool("vault"), "kv", "put", f"secret/enclave/{AGENT}/key", "value=-"]
    env = {"VAULT_ADDR": vault.url, "VAULT_TOKEN": vault.root, "HOME": site.folder}
    await asyncio.to_thread(subprocess.run, put, input="sk-1".encode("utf-16"), env=env, check=True)
    with refused("unusable-secret", "UTF-16"):
        await guest.secret()


async def refuses_source(site, vault, words, **source):
    with pytest.raises(BadInput, match=words):
        await site.broker.set_secret_source(VaultSource(**{"url": vault.url} | source))
    assert await (await site.running()).secret() == b"first"


def token_of(vault, role="", **terms):
    made = vault.post(f"auth/token/create/{role}".rstrip("/"), **{"policies": ["broker"]} | terms)
    return made["auth"]["client_token"]


@pytest.mark.slow
async def test_a_token_that_would_fail_later_is_refused_now(site, vault):
    vault.post("auth/token/roles/finite", orphan=True)
    for terms, words in [
        ({"ttl": "1h", "renewable": False}, "cannot be renewed"),
        ({"ttl": "1h", "type": "batch"}, "cannot be renewed"),
        ({"ttl": "1h"}, "maximum TTL"),
        ({"ttl": "1h", "role": "finite"}, "maximum TTL"),
        ({"period": "1h", "explicit_max_ttl": "9h"}, "maximum TTL"),
        ({"period": "1h", "num_uses": 99}, "number of uses"),
        ({"period": "1m"}, "period under 180 s"),
        ({"period": "1h", "no_default_policy": True}, "lack `default`"),
    ]:
        await refuses_source(site, vault, words, token=token_of(vault, **terms))
    vault.post("auth/token/roles/periodic", token_period="1h")
    for lasting in (token_of(vault, "periodic"), vault.root):
        await site.broker.set_secret_source(VaultSource(url=vault.url, token=lasting))


@pytest.mark.parametrize("kind", ["data", "subkeys", "metadata"])
async def test_a_policy_that_lacks_a_line_is_refused_with_that_line(site, vault, kind):
    [missing] = [line for line in POLICY.splitlines() if f"/{kind}/" in line]
    vault.post("sys/policies/acl/partial", policy=POLICY.replace(missing, ""))
    token = token_of(vault, policies=["partial"], period="1h")
    await refuses_source(site, vault, re.escape(missing), token=token)


async def test_only_a_kv_version_2_engine_will_do(site, vault):
    vault.post("sys/mounts/old", type="kv")
    for mount, words in [
        ("old", "vault kv enable-versioning old"),
        ("cubbyhole", "not KV version 2"),
        ("absent", "no engine at absent"),
        ("secret/enclave", "inside the engine"),
    ]:
        await refuses_source(site, vault, words, token=vault.root, mount=mount)


async def test_a_slip_in_the_prefix_ends_no_running_agent(site, vault):
    await site.running()
    await refuses_source(site, vault, f"needs {AGENT}/key", token=vault.root, prefix="enclaves")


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
        patch.setattr(api, "TIMEOUT", 0.1)
        vault.process.send_signal(signal.SIGSTOP)
        try:
            await outage(guest.secret(), "cannot be reached")
            await outage(guest.attest(), "cannot be reached")
            assert [lease.state for lease in await site.broker.leases()] == ["live"]
        finally:
            vault.process.send_signal(signal.SIGCONT)
    assert await guest.attest() == {"key": 2}

    vault.post("auth/token/revoke", token=vault.token)
    await outage(guest.attest(), "status 403")
    assert (await guest.standing())["live"] is True


async def test_a_missing_engine_is_not_a_missing_secret(vault):
    elsewhere = Vault(VaultSource(url=vault.url, token=vault.root, mount="absent"))
    with pytest.raises(Unavailable, match="status 404"):
        await elsewhere.version(AGENT, "key")


async def test_the_broker_renews_its_token(vault):
    await Vault(VaultSource(url=vault.url, token=vault.token)).keep_alive()
    assert vault.post("auth/token/lookup", token=vault.token)["data"]["last_renewal"]
    await Vault(VaultSource(url=vault.url, token=vault.root)).keep_alive()  # it has no expiry


@pytest.mark.slow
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
        ({"url": "https://user:word@vault.test"}, "more than a host and a port"),
        ({"prefix": "a/../sys"}, "not a path"),
        ({"token": "a\r\nX: y"}, "not a Vault token"),
        ({"ca": "junk"}, "not a PEM"),
    ],
)
def test_an_unusable_source(slip, words):
    with pytest.raises(BadInput, match=words):
        Vault(VaultSource(**{"url": "https://vault.test", "token": "t"} | slip))
