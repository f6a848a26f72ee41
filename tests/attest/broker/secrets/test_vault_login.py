"""The broker logs in to a real Vault, by AppRole and through a real Kubernetes API server."""

import asyncio
import json
import re

import pytest

from attest.broker.vault import AppRole, Kubernetes, VaultSource, sessions
from attest.errors import BadInput
from tests.attest.broker.harness import AGENT
from tests.attest.broker.secrets.test_vault import POLICY, SECRET, outage
from tests.enclave.export.apiserver import running_api_server
from tests.support import REPOSITORY, enclave
from tests.tools import running_vault

pytestmark = pytest.mark.slow

GUIDE = (REPOSITORY / "docs/how-to/use-vault.md").read_text()


def documented(path):
    """The settings that the guide writes to a path."""
    [words] = re.findall(rf"vault write {path} (.*)", GUIDE.replace("\\\n", ""))
    return dict(word.split("=") for word in words.split())


@pytest.fixture
def vault(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "LOGIN_PAUSE", 0)
    with running_vault(tmp_path) as vault:
        vault.post("sys/policies/acl/broker", policy=POLICY)
        vault.post(SECRET, data={"value": "first"})
        for method in ("approle", "kubernetes"):
            vault.post(f"sys/auth/{method}", type=method)
        yield vault


def approle(vault, name="broker", **settings):
    role = f"auth/approle/role/{name}"
    vault.post(role, **documented("auth/approle/role/broker") | settings)
    role_id = vault.ask("GET", f"{role}/role-id")[1]["data"]["role_id"]
    secret_id = vault.post(f"{role}/secret-id", metadata="{}")["data"]["secret_id"]
    return AppRole(role_id=role_id, secret_id=secret_id)


def revoke_sessions(vault, method):
    vault.post(f"sys/leases/revoke-prefix/auth/{method}/login", sync=True)


def count_sessions(vault):
    return len(vault.ask("LIST", "sys/leases/lookup/auth/approle/login")[1]["data"]["keys"])


async def use(site, vault, login):
    await site.broker.set_secret_source(VaultSource(url=vault.url, login=login))


async def test_the_command_takes_a_secret_id_and_keeps_it_sealed(site, vault):
    login = approle(vault)

    def source(*words, stdin=login.secret_id + "\r\n"):
        command = ["broker", "secret", "source", vault.url, "--dir", site.folder]
        return asyncio.to_thread(enclave, *command, "--approle", login.role_id, *words, stdin=stdin)

    for wrong in (await source(stdin="a-wrong-id"), await source("--auth-mount", "absent")):
        assert (wrong.returncode, "Vault refused the login" in wrong.stderr) == (2, True)
        assert "a-wrong-id" not in wrong.stderr
    assert (await source("--auth-mount", "auth/approle/")).returncode == 0
    assert await (await site.running()).secret() == b"first"
    assert not any(login.secret_id.encode() in path.read_bytes() for path in site.folder.iterdir())
    assert login.secret_id not in json.dumps(await site.records()) + repr(login)


@pytest.mark.parametrize("kind", ["service", "batch"])
async def test_it_logs_in_again_when_its_token_has_expired(site, vault, kind):
    await use(site, vault, approle(vault, token_ttl="2s", token_type=kind))
    guest = await site.running()
    assert await guest.secret() == b"first"
    await asyncio.sleep(3)
    assert await guest.secret() == b"first"


async def test_many_reads_share_one_login_after_a_revocation(site, vault):
    await use(site, vault, approle(vault))
    await site.running()
    revoke_sessions(vault, "approle")
    reads = [site.broker.secret_source.read(AGENT, "key", None) for _ in range(20)]
    assert {each.value for each in await asyncio.gather(*reads)} == {b"first"}
    assert count_sessions(vault) == 1


async def test_a_forbidden_path_causes_no_flood_of_logins(site, vault, monkeypatch):
    await use(site, vault, approle(vault))
    guest = await site.running()
    monkeypatch.setattr(sessions, "LOGIN_PAUSE", 100)
    vault.ask("DELETE", "sys/policies/acl/broker")
    before = count_sessions(vault)
    for _ in range(3):
        await outage(guest.secret(), "status 403")
    assert count_sessions(vault) == before


async def test_a_refused_login_is_an_outage_that_ends(site, vault):
    login = approle(vault)
    await use(site, vault, login)
    guest = await site.running()
    vault.post("auth/approle/role/broker/secret-id/destroy", secret_id=login.secret_id)
    revoke_sessions(vault, "approle")
    await outage(guest.secret(), "Vault refused the broker's login")
    vault.post("auth/approle/role/broker/custom-secret-id", secret_id=login.secret_id)
    assert await guest.secret() == b"first"


async def test_a_role_that_would_fail_later_is_refused_now(site, vault):
    for setting, words in [
        ({"secret_id_num_uses": 1}, "refused a second login"),
        ({"token_num_uses": 50}, "limited number of uses"),
        ({"token_policies": "default"}, "no engine at secret that the token may use"),
    ]:
        with pytest.raises(BadInput, match=words):
            await use(site, vault, approle(vault, next(iter(setting)), **setting))


async def test_kubernetes_login_follows_the_projected_token(site, vault, tmp_path, monkeypatch):
    login, file = Kubernetes(role="broker"), tmp_path / "jwt"
    with pytest.raises(BadInput, match="cannot read its service account's token"):
        await use(site, vault, login)
    monkeypatch.setenv("ENCLAVE_VAULT_JWT_FILE", str(file))
    (tmp_path / "cluster").mkdir()
    with running_api_server(tmp_path / "cluster") as cluster:

        def project(namespace="enclave-broker", audience="vault"):
            words = ["create", "token", "default", "-n", namespace, f"--audience={audience}"]
            file.write_text(cluster.kubectl(*words).stdout)

        vault.post(
            "auth/kubernetes/config",
            kubernetes_host=cluster.url,
            kubernetes_ca_cert=(tmp_path / "cluster/apiserver.crt").read_text(),
            token_reviewer_jwt=cluster.token,
        )
        vault.post("auth/kubernetes/role/broker", **documented("auth/kubernetes/role/broker"))
        for other in ({"namespace": "enclave-agents"}, {"audience": "other"}):
            project(**other)
            with pytest.raises(BadInput, match="Vault refused the login"):
                await use(site, vault, login)
        project()
        await use(site, vault, login)
        guest = await site.running()
        assert await guest.secret() == b"first"

        for verb in ("delete", "create"):  # which voids the account's tokens
            assert not cluster.kubectl(verb, "sa", "default", "-n", "enclave-broker").returncode
        revoke_sessions(vault, "kubernetes")
        file.unlink()
        await outage(guest.secret(), "cannot read its service account's token")
        project()
        assert await guest.secret() == b"first"
