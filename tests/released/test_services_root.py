"""A broker from before services existed has a root for them, which no later release may change."""

import hashlib

from attest.broker import open_broker
from attest.broker.admin.backup import restore

ROOT_SHA256 = "6c396c93a54ec776e97c2cb5ecdc022cacd136d37c11459735ca453ce5e6c46b"


async def test_the_old_store_and_its_backup_have_one_root_and_the_same_identity(site, monkeypatch):
    identity = (site.broker / "identity.json").read_bytes()
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", str(site.broker / "master.key"))
    await restore(site.folder / "backup.db", site.folder / "restored")
    for folder in (site.broker, site.folder / "restored"):
        async with open_broker(folder) as broker:
            await broker.add_client("ops")
            assert [client.name for client in await broker.clients()] == ["ops"]
            root = await broker.services_root()
            assert broker.identity.to_json() == identity
        assert hashlib.sha256(root.encode()).hexdigest() == ROOT_SHA256
