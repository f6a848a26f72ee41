"""A serving broker, and confidential VMs under the roots that it trusts."""

import json
from types import SimpleNamespace

import pytest
import tomli_w

from attest.broker.store.leases import lease_by_id
from attest.wire import kbs, rooms, statements
from attest.wire.encoding import b64
from attest.wire.keys import from_jwk
from tests.attest.broker.harness import (
    AGENT,
    HELLO,
    MEASUREMENT,
    VALUE,
    Guest,
    Machine,
    refused,
)
from tests.vms import KINDS, amd

OTHER_BUNDLE = b"\xb2" * 32
ROOM = "c3" * 32
AMD, INTEL, AZURE = ["snp", "azure-snp"], ["tdx", "azure-tdx"], ["azure-snp", "azure-tdx"]


def on(tees):
    return pytest.mark.parametrize("tee", tees)


class VmGuest(Guest):
    def __init__(self, site, vm, quoter=None):
        source = SimpleNamespace(quote=lambda mrenclave, report_data: vm.evidence(report_data))
        super().__init__(site.server.address, site.broker.identity, Machine("", 0, quoter, source))
        self.tee = vm.tee

    async def challenge(self):
        self.nonce = (await self.ask(kbs.AUTH_PATH, HELLO | {"tee": self.tee}))["nonce"]

    def evidence(self):
        return super().evidence(tpm=bool(self.machine.quoter))

    async def voucher(self, vm):
        """What the broker says of a clean room whose evidence comes from `vm`."""
        keys = {"lease": self.lease["id"], "caller": {"x": "a"}, "room": {"x": "b"}}
        evidence = keys | {"quote": b64(vm.evidence(rooms.report_data(**keys)))}
        reply = await self.ask(kbs.ROOM_PATH, {"caller": keys["caller"], "evidence": evidence})
        key = from_jwk(self.identity.statement_key)
        return statements.verify(rooms.VOUCHER, reply["voucher"], key)


class Cloud:
    """A broker, and machines under the roots that it trusts."""

    def __init__(self, site, intel):
        self.site, self.broker, self.intel = site, site.broker, intel
        self.chip, self.platform = amd().make_chip(), site.machine.platform

    def boot(self, tee, on=None, **changes):
        return KINDS[tee](on or (self.chip if tee in AMD else self.platform), **changes)

    async def allow(self, *vms, **terms):
        common = {"agent": AGENT, "measurements": MEASUREMENT, "secrets": "key", "tpm": False}
        tables = [{"tee": vm.tee, **common, **vm.terms, **terms} for vm in vms]
        grants = [{key: table[key] for key in table if table[key] is not None} for table in tables]
        await self.broker.set_policy(tomli_w.dumps({"format": 1, "grant": grants}))

    async def releases_to(self, vm):
        guest = VmGuest(self.site, vm)
        await guest.attest()
        assert await guest.secret() == VALUE
        return guest

    async def service_key_of(self, guest):
        lease = await self.broker.core.store.read(lambda db: lease_by_id(db, guest.lease["id"]))
        return lease.facts.own_claims.get("service_key")

    async def refuses(self, vm, code, *words):
        """The VM hears the code, the owner's log has the words, and no secret is to be had."""
        guest = VmGuest(self.site, vm)
        with refused(code):
            await guest.attest()
        record = (await self.site.records())[-1]["refusal"]
        assert record["code"] == code
        assert all(word in json.dumps(record) for word in words), record
        with refused("not-attested"):
            await guest.secret()
