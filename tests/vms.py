"""Simulated confidential VMs of every kind, which boot honestly unless they are told not to."""

import functools
import hashlib
import json
import struct

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from msgspec.structs import replace

from attest.evidence import vm
from attest.evidence.messages import TpmQuote
from attest.evidence.runner import BUNDLE_PCR, RunnerClaims, bundle_event
from attest.snp import launch
from attest.tdx.launch import rtmr1, rtmr2
from attest.tpm.structures import sized
from sim.azure.paravisor import snp_hcl_report, tdx_hcl_report
from sim.snp.vendor import AmdVendor
from sim.tdx.domain import TrustDomain

BUNDLE = bytes.fromhex("a1" * 32)
PARTS = {
    "firmware": b"OVMF",
    "drivers": b"none",
    "kernel": b"Linux",
    "initrd": b"initrd",
    "command_line": b"roothash=1234",
}
ID_KEY = b"\x1d" * 48
MIN_TCB = {"bootloader": 10, "tee": 2, "snp": 23, "microcode": 200}
AMD_TERMS = {"products": ["Genoa"], "min_tcb": MIN_TCB}
TCB_WORDS = ",".join(f"{part}={version}" for part, version in MIN_TCB.items())

amd = functools.cache(AmdVendor.create)  # by product; RSA keys are slow to make


def sha256(data):
    return hashlib.sha256(data).digest()


def sha384(data):
    return hashlib.sha384(data).digest()


def exported(folder, expected):
    """The description that `enclave export vm` would leave in a folder."""
    folder.mkdir(exist_ok=True)
    description = {"format": 1, "root_hash": "00" * 32, "files": {}, "expected": expected}
    (folder / "image.json").write_text(json.dumps(description))
    return folder


@functools.cache
def _ak(name):
    return rsa.generate_private_key(65537, 2048)


class Vtpm:
    """Quotes as a TPM does, and lets a test set any PCR."""

    def __init__(self, name="first"):
        self.key, self.pcrs = _ak(name), [bytes(32)] * 24
        self.ak = self.key.public_key()

    def extend(self, index, digest):
        self.pcrs[index] = sha256(self.pcrs[index] + digest)

    def quote(self, nonce, leaving_out=()):
        chosen = [index for index in range(24) if index not in leaving_out]
        bitmap = sum(1 << index for index in chosen).to_bytes(3, "little")
        selection = struct.pack(">IHB", 1, 0x0B, 3) + bitmap
        digest = sha256(b"".join(self.pcrs[index] for index in chosen))
        message = b"\xffTCG\x80\x18" + sized(b"") + sized(nonce) + bytes(25) + selection
        message += sized(digest)
        signature = self.key.sign(message, padding.PKCS1v15(), hashes.SHA256())
        framed = b"\x00\x14\x00\x0b" + sized(signature)
        return TpmQuote(framed, message, [value.hex() for value in self.pcrs])


class _Vm:
    runner = RunnerClaims()

    def evidence(self, report_data):
        return replace(self._evidence(self.runner.bind(report_data)), runner=self.runner).to_bytes()


class SnpVm(_Vm):
    tee = "snp"

    def __init__(self, chip, bundle=BUNDLE, report=None, **parts):
        parts = PARTS | parts
        page = launch.Section(0x810000, launch.PAGE, launch.SectionType.KERNEL_HASHES)
        firmware = launch.Firmware(sha384(parts["firmware"]), [page], 0x810C00, 0x80B004)
        hashed = sha256(parts["kernel"]), sha256(parts["initrd"])
        boot = launch.DirectBoot(*hashed, parts["command_line"].decode())
        digest = launch.launch_digest(firmware, boot, vcpus=1, vcpu_signature=0xA10F10)
        self.chip, self.ppid = chip, chip.chip_id.hex()
        self.fields = {"measurement": digest, "host_data": bundle, **(report or {})}
        self.boot = {"launch_digest": digest.hex()}
        self.terms = self.boot | AMD_TERMS

    def _evidence(self, report_data):
        report = self.chip.report(report_data=report_data, **self.fields)
        return vm.SnpEvidence(report=report, vek=self.chip.vek)


class TdxVm(_Vm):
    tee = "tdx"

    def __init__(self, platform, bundle=BUNDLE, debug=False, acpi=b"tables", **parts):
        digests = {name: sha384(part) for name, part in (PARTS | parts).items()}
        self.domain = domain = TrustDomain(platform, digests["firmware"], debug=debug)
        self.named, self.ppid = bundle, platform.ppid
        domain.extend(0, sha384(acpi))
        domain.extend(1, digests["kernel"])
        for text in (
            b"Calling EFI Application from Boot Option",
            bytes(4),
            b"Exit Boot Services Invocation",
            b"Exit Boot Services Returned with Success",
        ):
            domain.extend(1, sha384(text))
        domain.extend(2, digests["command_line"])
        domain.extend(2, digests["initrd"])
        if bundle:
            self.measure(bundle)
        self.terms = self.boot = {
            "mrtd": domain.mrtd.hex(),
            "rtmr0": domain.rtmrs[0].hex(),
            "rtmr1": rtmr1(digests["kernel"]).hex(),
            "rtmr2": rtmr2(digests["command_line"], digests["initrd"]).hex(),
        }

    def measure(self, bundle, logged=False):
        self.domain.extend(3, bundle_event(bundle, "sha384"), logged=logged)

    def _evidence(self, report_data):
        quote = self.domain.quote(report_data)
        return vm.TdxEvidence(quote=quote, ccel=self.domain.ccel, bundle=self.named)


class _AzureVm(_Vm):
    def __init__(self, bundle, vtpm, parts):
        parts = PARTS | parts
        self.vtpm, self.named, self.unquoted = vtpm or Vtpm(), bundle, ()
        self.paravisor = sha384(parts["firmware"])
        for index, name in [(2, "drivers"), (4, "kernel"), (9, "command_line"), (9, "initrd")]:
            self.vtpm.extend(index, sha256(parts[name]))
        self.measure(bundle)
        pcrs = self.vtpm.quote(b"").pcrs
        self.boot = {"paravisor": self.paravisor.hex()}
        self.boot |= {f"vtpm_pcr{index}": pcrs[index] for index in (2, 4, 9)}

    def measure(self, bundle):
        self.vtpm.extend(BUNDLE_PCR, bundle_event(bundle, "sha256"))

    def _common(self, report_data):
        quote = self.vtpm.quote(report_data[:48], self.unquoted)
        return {"hcl_report": self.hcl_report, "tpm_quote": quote, "bundle": self.named}


class AzureSnpVm(_AzureVm):
    tee = "azure-snp"

    def __init__(self, chip, bundle=BUNDLE, vtpm=None, report=None, **parts):
        super().__init__(bundle, vtpm, parts)
        self.chip, self.ppid, self.terms = chip, chip.chip_id.hex(), self.boot | AMD_TERMS
        fields = {"measurement": self.paravisor, "id_key_digest": ID_KEY, **(report or {})}
        self.hcl_report = snp_hcl_report(
            self.vtpm.ak, lambda data: chip.report(report_data=data, **fields)
        )

    def _evidence(self, report_data):
        return vm.AzureSnpEvidence(**self._common(report_data), vek=self.chip.vek)


class AzureTdxVm(_AzureVm):
    tee = "azure-tdx"

    def __init__(self, platform, bundle=BUNDLE, vtpm=None, debug=False, **parts):
        super().__init__(bundle, vtpm, parts)
        self.ppid, self.terms = platform.ppid, self.boot
        domain = TrustDomain(platform, self.paravisor, debug=debug)
        self.hcl_report, self.td_quote = tdx_hcl_report(self.vtpm.ak, domain.quote)

    def _evidence(self, report_data):
        return vm.AzureTdxEvidence(**self._common(report_data), td_quote=self.td_quote)


KINDS = {kind.tee: kind for kind in (SnpVm, TdxVm, AzureSnpVm, AzureTdxVm)}
