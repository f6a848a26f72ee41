"""Confidential VMs at a real broker: what earns a secret, and why each lie earns none."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from unittest.mock import patch

import msgspec
import pytest
from msgspec.structs import replace

from attest.broker import init_broker, open_broker, serve
from attest.collateral.archive import write_archive
from attest.errors import BadInput
from attest.evidence.runner import RunnerClaims
from attest.receipts import Expected, verify_receipt
from attest.snp.tee import AmdVerifier
from attest.tokens import TokenVerifier
from attest.wire import kbs
from enclave.cli.main import main
from enclave.host.simulation import AMD_FILE, simulated_amd
from enclave.owner.submitted import Submitted
from sim.snp.chip import DEBUG, MIGRATE_MA, USUAL_POLICY
from sim.snp.vendor import TCB
from tests.attest.broker.attestation.cloud import (
    AMD,
    AZURE,
    INTEL,
    OTHER_BUNDLE,
    ROOM,
    Cloud,
    VmGuest,
    on,
)
from tests.attest.broker.hardware import LOOPBACK, Commands, hardware_site
from tests.attest.broker.harness import (
    AGENT,
    MEASUREMENT,
    VALUE,
    Clock,
    Site,
    grant,
    refused,
)
from tests.attest.broker.runs.support import last_word
from tests.attest.snp.support import Case, Kds, chain_pem
from tests.postgres import on_chosen_store
from tests.vms import BUNDLE, ID_KEY, KINDS, Vtpm, amd, exported

pytestmark = pytest.mark.slow


@on(KINDS)
async def test_a_vms_whole_run_from_lease_to_offline_receipt(cloud, tee, tmp_path, capsys):
    vm, broker = cloud.boot(tee), cloud.broker
    await cloud.allow(vm, audiences="billing")
    guest = await cloud.releases_to(vm)
    await guest.attest()
    assert await guest.secret(headers={"Authorization": f"Bearer {guest.token}"}) == VALUE
    service = {"issuer": cloud.site.server.issuer, "audience": "billing", "simulated": True}
    tokens = TokenVerifier(await broker.token_keys(), **service, tees=[tee])
    agent = tokens.verify(await guest.token_for("billing"))
    assert (agent.measurement, agent.claims.items() >= vm.boot.items()) == (MEASUREMENT, True)
    assert agent.tcb_status == ("NotRated" if tee in AMD else "UpToDate")

    await guest.ask(kbs.CLOSE_PATH, last_word(guest))
    (tmp_path / "receipt").write_bytes(await broker.receipt(guest.lease["id"]))
    (tmp_path / "root").write_bytes(amd().root if tee in AMD else cloud.intel.root)
    (tmp_path / "identity").write_bytes(broker.identity.to_json())

    def audit(*words):
        files = [tmp_path / "receipt", "--broker", tmp_path / "identity"]
        code = main(["verify", "receipt", *map(str, [*files, *words]), "--json"])
        shown = json.loads(capsys.readouterr().out)
        return code, shown.get("code") or {c["subject"]: c["passed"] for c in shown["checks"]}

    assert audit() == (1, "simulated-evidence")
    known = ["--root", tmp_path / "root", "--measurement", MEASUREMENT]
    boot = [f"--boot={name}={value}" for name, value in vm.boot.items()]
    for given, passed in [([*known, *boot], True), (known[:2], False)]:
        code, checks = audit(*given, "--html", tmp_path / "page.html")
        assert (code, checks["Image"], checks["Code"]) == (0, passed, passed)
    # An auditor who expects SGX gives no image, and a home-made one can name any code.
    assert audit(*known) == audit(*known, *boot[1:]) == (1, "image-not-named")
    image = {key: value for key, value in vm.boot.items() if key not in ("paravisor", "mrtd")}
    rest = [word for word in boot if "paravisor" in word or "mrtd" in word]
    assert audit(*known, "--vm", exported(tmp_path, {tee: image}), *rest)[1]["Image"]
    other = exported(tmp_path, {tee: dict.fromkeys(image, "0" * 64)})
    assert audit(*known, "--vm", other, *rest) == (1, "image-mismatch")
    assert audit(*known, boot[0].rpartition("=")[0] + "=" + "0" * 96) == (1, "image-mismatch")


@on(KINDS)
async def test_no_secret_for_a_changed_firmware_kernel_command_line_or_bundle(cloud, tee):
    await cloud.allow(cloud.boot(tee))
    first, kernel, initrd, command_line = {
        "snp": ["launch_digest"] * 4,
        "tdx": ["mrtd", "rtmr1", "rtmr2", "rtmr2"],
    }.get(tee, ["paravisor", "vtpm_pcr4", "vtpm_pcr9", "vtpm_pcr9"])
    code = {"snp": "image-mismatch", "tdx": "firmware-mismatch"}.get(tee, "paravisor-mismatch")
    await cloud.refuses(cloud.boot(tee, firmware=b"home-made"), code, first)
    await cloud.refuses(cloud.boot(tee, kernel=b"other"), "image-mismatch", kernel)
    await cloud.refuses(cloud.boot(tee, initrd=b"other"), "image-mismatch", initrd)
    other_root = cloud.boot(tee, command_line=b"roothash=5678")
    await cloud.refuses(other_root, "image-mismatch", command_line)
    other_bundle = cloud.boot(tee, bundle=OTHER_BUNDLE)
    await cloud.refuses(other_bundle, "measurement-mismatch", OTHER_BUNDLE.hex())
    await cloud.releases_to(cloud.boot(tee))


@on(["tdx", *AZURE])
async def test_root_in_the_vm_cannot_name_another_bundle(cloud, tee):
    await cloud.allow(cloud.boot(tee))
    vm = cloud.boot(tee, bundle=OTHER_BUNDLE)
    vm.named = BUNDLE
    await cloud.refuses(vm, "bundle-not-measured")
    vm.measure(BUNDLE)
    await cloud.refuses(vm, "bundle-not-measured")


async def test_a_ccel_neither_excuses_a_bundle_nor_misreports_the_boot(cloud):
    await cloud.allow(cloud.boot("tdx"))
    vm, logged = cloud.boot("tdx", bundle=OTHER_BUNDLE), cloud.boot("tdx")
    logged.measure(OTHER_BUNDLE, logged=True)
    vm.measure(BUNDLE)
    vm.named, vm.domain.ccel = BUNDLE, logged.domain.ccel
    await cloud.refuses(vm, "bundle-not-measured", "RTMR3")
    vm = cloud.boot("tdx")
    vm.domain.ccel = cloud.boot("tdx", kernel=b"other").domain.ccel
    await cloud.refuses(vm, "event-log-mismatch", "RTMR1")
    await cloud.refuses(cloud.boot("tdx", acpi=b"the host's AML"), "firmware-mismatch", "rtmr0")


async def test_a_job_whose_grant_names_the_paravisor_by_its_id_key_can_be_collected(cloud):
    await cloud.allow(vm := cloud.boot("azure-snp"), paravisor=None, paravisor_id_key=ID_KEY.hex())
    guest = await cloud.releases_to(vm)
    await guest.ask(kbs.CLOSE_PATH, last_word(guest))
    receipt = await cloud.broker.receipt(guest.lease["id"])
    image = {key: [value] for key, value in vm.boot.items() if key != "paravisor"}

    def collect(**paravisor):
        unused = dict.fromkeys(("job", "manifest_sha256", "outputs", "tee", "tcb", "options"))
        trust = {"broker": cloud.broker.identity, "simulated_root": amd().root, "inputs": {}}
        record = Submitted(measurement=MEASUREMENT, boot=image | paravisor, **trust, **unused)
        return record.verify(receipt, [], (), {})

    ours, other = ID_KEY.hex(), "1" * 96
    assert collect(paravisor_id_key=[other, ours]).unnamed == []
    with refused("image-mismatch", "paravisor_id_key is"):
        collect(paravisor_id_key=[other])
    with refused("image-mismatch", "paravisor is"):  # a grant that names both demands both
        collect(paravisor_id_key=[ours], paravisor=[other])
    with refused("image-not-named"):
        collect()


async def test_a_home_made_paravisor_lacks_the_id_key(cloud):
    await cloud.allow(cloud.boot("azure-snp"), paravisor=None, paravisor_id_key=ID_KEY.hex())
    await cloud.releases_to(cloud.boot("azure-snp", firmware=b"the next release"))
    own_key = cloud.boot("azure-snp", report={"id_key_digest": b"\1" * 48})
    await cloud.refuses(own_key, "paravisor-mismatch", "paravisor_id_key")
    await cloud.allow(cloud.boot("azure-snp"), paravisor=None, paravisor_id_key="00" * 48)
    no_key = cloud.boot("azure-snp", report={"id_key_digest": bytes(48)})
    await cloud.refuses(no_key, "paravisor-mismatch", "not shown")


@on(AZURE)
async def test_no_secret_for_another_vms_vtpm_or_a_pcr_that_was_not_quoted(cloud, tee):
    await cloud.allow(cloud.boot(tee))
    vm, other = cloud.boot(tee, kernel=b"the host's"), cloud.boot(tee, vtpm=Vtpm("second"))
    vm.vtpm = other.vtpm
    await cloud.refuses(vm, "tpm-signature")
    vm.hcl_report = vm.hcl_report[:1216] + other.hcl_report[1216:]
    await cloud.refuses(vm, "vtpm-not-bound")
    other.unquoted = [2]
    await cloud.refuses(other, "firmware-mismatch", "vtpm_pcr2 is not shown")
    other.unquoted = [15]
    await cloud.refuses(other, "bundle-not-measured")


@on(AMD)
async def test_no_secret_for_a_debug_guest_an_old_tcb_or_a_lower_privilege(cloud, tee):
    await cloud.allow(cloud.boot(tee))
    for report, code in [
        ({"policy": USUAL_POLICY | DEBUG}, "debug-enclave"),
        ({"policy": USUAL_POLICY | MIGRATE_MA}, "migration-agent"),
        ({"vmpl": 2}, "wrong-vmpl"),
        ({"launch_tcb": TCB | {"snp": 22}}, "tcb-too-old"),
    ]:
        await cloud.refuses(cloud.boot(tee, report=report), code)
    # As one integer it would be newer, since the microcode is the most significant byte.
    old = amd().make_chip(tcb=TCB | {"bootloader": 9, "microcode": 255})
    launched_new = {"launch_tcb": TCB}
    await cloud.refuses(cloud.boot(tee, old, report=launched_new), "tcb-too-old", "bootloader 9")
    await cloud.refuses(cloud.boot(tee, replace(old, tcb=TCB)), "certificate-mismatch")
    await cloud.allow(cloud.boot(tee), products=["Milan", "Turin"])
    await cloud.refuses(cloud.boot(tee), "product-not-allowed", "Genoa")


@on(INTEL)
async def test_no_secret_for_a_debug_trust_domain_or_an_old_or_revoked_platform(cloud, tee):
    await cloud.allow(cloud.boot(tee))
    await cloud.refuses(cloud.boot(tee, debug=True), "debug-enclave")
    old = cloud.intel.make_platform(cpu_svn=bytes([4] * 16))
    await cloud.refuses(cloud.boot(tee, old), "tcb-status", "OutOfDate")
    revoking = cloud.intel.collateral(tdx=True, evaluation=2, revoked=[cloud.platform])
    await cloud.broker.import_collateral(revoking.to_json())
    await cloud.refuses(cloud.boot(tee), "revoked-platform")


@on(AMD)
async def test_a_revoked_ask_ends_leases_and_earns_no_secret(cloud, tee):
    await cloud.allow(vm := cloud.boot(tee))
    guest = await cloud.releases_to(vm)
    revoking = amd().collateral(number=2, revoked=[amd().issuer])
    await cloud.broker.import_collateral(write_archive([revoking]))
    with refused("revoked-platform"):
        await guest.secret()
    await cloud.refuses(vm, "revoked-platform", "revoked the ASK")


async def test_after_amd_replaces_its_ask_only_new_certificates_pass(cloud):
    await cloud.allow(vm := cloud.boot("snp"))
    renewed = amd().with_new_issuer()
    collateral = renewed.collateral(number=2, revoked=[amd().issuer])
    await cloud.broker.import_collateral(write_archive([collateral]))
    await cloud.refuses(vm, "bad-signature", "former ASK")
    await cloud.releases_to(cloud.boot("snp", renewed.make_chip()))


@on(KINDS)
async def test_no_secret_for_a_replayed_report(cloud, tee):
    await cloud.allow(vm := cloud.boot(tee))
    guest = VmGuest(cloud.site, vm)
    await guest.challenge()
    await guest.submit(old := guest.evidence())
    with refused("nonce-reused"):
        await guest.submit(old)
    await guest.challenge()
    old["runtime-data"]["nonce"] = guest.nonce
    with refused("binding-mismatch"):
        await guest.submit(old)
    with refused("not-attested"):
        await guest.secret()


@asynccontextmanager
async def real_roots(folder, machine, at):
    init_broker(on_chosen_store(folder), simulation=None)
    clock = Clock()
    clock.ahead = (at - datetime.now(UTC)).total_seconds()
    async with open_broker(folder, clock=clock) as broker, serve(broker, LOOPBACK) as server:
        await broker.set_secret(AGENT, "key", VALUE)
        yield Cloud(Site(folder, broker, server, clock, machine), None)


async def test_a_hardware_broker_refuses_simulated_vms(vectors, tmp_path, machine):
    case = Case(vectors / "snp" / "genoa-v3-vcek-trustee")
    async with real_roots(tmp_path / "real", machine, case.at) as cloud:
        with refused("untrusted-root"):
            await cloud.broker.import_collateral(write_archive([amd().collateral(at=case.at)]))
        with pytest.raises(BadInput, match="only the vendors' own roots"):
            await cloud.broker.trust_simulated_root("snp", amd().root)
        await cloud.broker.import_collateral(write_archive([case.amd]))
        await cloud.allow(*(vms := [cloud.boot(tee) for tee in KINDS]), waive="platforms")
        for vm in vms:
            await cloud.refuses(vm, "untrusted-root", "SIMULATED")


@on(KINDS)
async def test_only_the_runner_can_name_a_service_key(cloud, tee):
    await cloud.allow(vm := cloud.boot(tee))
    assert await cloud.service_key_of(await cloud.releases_to(vm)) is None
    vm.runner = RunnerClaims(service_key="5e" * 32)
    assert await cloud.service_key_of(await cloud.releases_to(vm)) == "5e" * 32

    # The jail chooses the report data and carries the message, but the runner hashes that again.
    own_key, honest = RunnerClaims(service_key="66" * 32), vm.evidence

    def relabelled(report_data):
        message = json.loads(honest(own_key.bind(report_data)))
        return msgspec.json.encode(message | {"runner": own_key})

    vm.evidence = relabelled
    for held in ("5e" * 32, ""):
        vm.runner = RunnerClaims(service_key=held)
        await cloud.refuses(vm, "binding-mismatch")


@on(KINDS)
async def test_a_clean_room_must_be_in_a_vm_like_its_callers(cloud, tee):
    await cloud.allow(vm := cloud.boot(tee), rooms=ROOM)
    guest = await cloud.releases_to(vm)

    async def vouch(vm, room=ROOM):
        vm.runner = RunnerClaims(room=room)
        return await guest.voucher(vm)

    assert (await vouch(vm))["measurement"] == ROOM
    await cloud.refuses(vm, "binding-mismatch", "clean room")
    with refused("room-not-granted"):
        await vouch(vm, "c4" * 32)
    with refused("room-elsewhere"):  # the agent itself asked
        await vouch(vm, "")
    with refused("room-elsewhere"):  # root in another bundle's VM
        await vouch(cloud.boot(tee, bundle=OTHER_BUNDLE))
    with refused("image-mismatch"):
        await vouch(cloud.boot(tee, kernel=b"the host's"))


@on(["snp"])
async def test_a_broker_cannot_pass_off_a_clean_room_as_the_bundle_in_a_receipt(cloud, tee):
    await cloud.allow(vm := cloud.boot(tee))
    vm.runner = RunnerClaims(room=ROOM)
    with patch("attest.evidence.verifier.Claims.require_guest"):  # a dishonest broker
        guest = await cloud.releases_to(vm)
        await guest.ask(kbs.CLOSE_PATH, last_word(guest))
        receipt = await cloud.broker.receipt(guest.lease["id"])
    expected = Expected(measurement=MEASUREMENT, boot=vm.boot)
    with refused("binding-mismatch", "clean room"):
        verify_receipt(receipt, cloud.broker.identity, root=amd().root, expected=expected)


@on(AZURE)
async def test_a_grant_can_judge_the_paravisors_settings(cloud, tee):
    await cloud.allow(cloud.boot(tee), vm_console=False)
    await cloud.releases_to(cloud.boot(tee))
    for settings, words in [({"console-enabled": True}, "is true"), ({}, "is not shown")]:
        with patch("sim.azure.paravisor.SETTINGS", settings):
            await cloud.refuses(cloud.boot(tee), "vm-configuration", f"vm_console {words}")


async def test_an_enrolled_hosts_tpm_counts_beside_a_vms_evidence(cloud, machine):
    token = await cloud.broker.join_token()
    await cloud.broker.remove_host("node-1")
    await machine.enrol(cloud.site.server.url, token, name="carrier", ppid=machine.platform.ppid)
    await cloud.allow(vm := cloud.boot("azure-snp"), tpm=True, hosts="carrier")
    await cloud.refuses(vm, "missing-tpm")
    await VmGuest(cloud.site, vm, quoter=machine.quoter).attest()
    await cloud.allow(vm, tpm=True, paired=True)
    with refused("unpaired-platform"):
        await VmGuest(cloud.site, vm, quoter=machine.quoter).attest()


async def test_a_serving_broker_learns_of_a_simulated_amd(sqlite_folder, machine):
    async with open_broker(sqlite_folder) as broker, serve(broker, LOOPBACK) as server:
        cloud = Cloud(Site(sqlite_folder, broker, server, Clock(), machine), None)
        await cloud.allow(vm := cloud.boot("snp"))
        (sqlite_folder / AMD_FILE).write_bytes(amd().to_json())
        await simulated_amd(sqlite_folder)
        await cloud.releases_to(vm)


async def test_a_simulated_broker_has_no_amd_root_until_it_is_given_one_for_good(site):
    with refused("unsupported-tee"):
        await VmGuest(site, KINDS["snp"](amd().make_chip())).attest()
    with pytest.raises(BadInput, match="no stand-in for AMD"):
        await site.broker.import_collateral(write_archive([amd().collateral()]))
    await site.broker.trust_simulated_root("snp", amd().root)
    with pytest.raises(BadInput, match="cannot change"):
        await site.broker.trust_simulated_root("snp", b"another")


async def test_chips_are_confirmed_for_one_tee_and_revoked_for_all(hardware, capsys):
    cloud, command = hardware, Commands(hardware.site, capsys)
    await cloud.allow(*(vms := [cloud.boot(tee) for tee in KINDS]))
    await command("platforms", "confirm", cloud.platform.ppid)  # for SGX
    for vm in vms:
        name = f"{vm.ppid}@{vm.tee}"
        await cloud.refuses(vm, "unconfirmed-platform", vm.ppid)
        assert {each.ppid: each.state for each in await cloud.broker.platforms()}[name] == "waiting"
        await cloud.broker.confirm_platforms([name.upper()])
        await cloud.releases_to(vm)
    assert "ID@snp" in await command("platforms", "confirm", vms[0].ppid, code=2)
    await command("revoke", "--platform", vms[0].ppid)
    await cloud.refuses(cloud.boot("azure-snp"), "platform-revoked")
    states = {each.ppid: each.state for each in await cloud.broker.platforms()}
    assert [states[f"{vm.ppid}@{vm.tee}"] for vm in vms] == ["revoked", "confirmed"] * 2


async def test_a_grant_can_name_its_chips(hardware):
    await hardware.allow(vm := hardware.boot("snp"), ppids=vm.ppid)
    await hardware.releases_to(vm)
    await hardware.refuses(hardware.boot("snp", amd().make_chip()), "platform-not-allowed")


async def test_allow_writes_a_vms_grant_and_carries_no_other_tees_chips(cloud):
    vm = cloud.boot("snp")
    await cloud.broker.allow(grant(tpm=False, ppids=(cloud.platform.ppid,)), override=["all"])
    allowed = await cloud.broker.allow(
        grant(tee="snp", tpm=False, terms=vm.terms), override=["tpm"]
    )
    assert (allowed.grant.ppids, allowed.replaced) == (None, [])
    await cloud.releases_to(vm)


@pytest.mark.parametrize("kind", ["vcek", "vlek"])
async def test_vms_that_share_only_a_providers_key_cannot_end_each_others_runs(cloud, kind):
    async def start(*replaces):
        guest = VmGuest(cloud.site, cloud.boot("snp", chip))
        guest.claims |= {"job": order.id, "replaces": replaces}
        await guest.attest()
        return guest.lease

    vendor = amd() if kind == "vcek" else amd().with_new_issuer(kind)
    await cloud.broker.import_collateral(write_archive([vendor.collateral()]))
    await cloud.allow(cloud.boot("snp", chip := vendor.make_chip()))
    order = await cloud.broker.create_order(AGENT)
    lease = await start()
    if kind == "vlek":
        with refused("order-full"):
            await start(lease["id"], kbs.ANY_LEASE)
        cloud.site.clock.ahead += lease["renew"] + 1
    assert (await start(lease["id"]))["id"] != lease["id"]


async def test_amds_collateral_goes_through_the_same_commands(hardware, tmp_path, capsys):
    command, later = Commands(hardware.site, capsys), amd().collateral(number=2)
    async with Kds() as kds:
        kds.serve(later, amd().root)
        assert "source amd" in await command("collateral", "fetch", "genoa", code=2)
        await command("collateral", "source", kds.url, "--vendor", "amd")
        [held] = (await command("collateral", "fetch", "--json"))["collateral"]
        assert held.items() >= {"tee": "snp", "product": "Genoa", "crl_number": 2}.items()
        assert "vlek/v1/Milan" in await command("collateral", "fetch", "Milan", "--vlek", code=2)
        assert "Intel's and AMD's" in await command("collateral", "source", "none")
        assert "No collateral service" in await command("collateral", "fetch", "Genoa", code=2)

    await command("collateral", "export", tmp_path / "export")
    imported = await command("collateral", "import", tmp_path / "export", "--json")
    assert sorted(each["tee"] for each in imported["collateral"]) == ["sgx", "snp", "tdx"]
    (tmp_path / "chain").write_bytes(chain_pem(later))
    (tmp_path / "crl").write_bytes(amd().collateral(number=3).crl)
    assert "--crl" in await command("collateral", "import", tmp_path / "chain", code=2)
    await command("collateral", "import", tmp_path / "chain", "--crl", tmp_path / "crl")
    assert "later CRL" in await command("collateral", "import", tmp_path / "export", code=1)
    assert ["snp", "Genoa", "vcek", "3"] in [
        line.split()[:4] for line in (await command("collateral", "list")).splitlines()
    ]


async def test_a_serving_broker_hears_of_amds_revocation_by_itself(sqlite_folder, machine, capsys):
    with (
        patch("attest.broker.http.server._REFRESH_EVERY", 0.01),
        patch.object(AmdVerifier, "vendor_root", amd().root),
    ):
        async with Kds() as kds, hardware_site(sqlite_folder, machine) as site:
            cloud = Cloud(site, None)
            await cloud.allow(vm := cloud.boot("snp"), waive="platforms")
            await cloud.refuses(vm, "no-collateral", "Genoa")
            kds.serve(amd().collateral(), amd().root)
            await Commands(site, capsys)("collateral", "source", kds.url, "--vendor", "amd")
            await cloud.releases_to(vm)
            kds.serve(amd().collateral(number=2, revoked=[amd().issuer]), amd().root)
            site.clock.ahead = 7 * 3600
            with refused("revoked-platform"):
                async with asyncio.timeout(60):
                    while True:
                        await cloud.releases_to(vm)
