"""`enclave verify snp` and `azure`: judge a confidential VM's evidence offline."""

import argparse
from datetime import datetime
from functools import partial

from attest.azure import UnverifiedHclReport, VerifiedVm, parse_hcl_report, verify_vm
from attest.azure.hcl import read_claims
from attest.azure.verifier import Hardware
from attest.errors import BadInput, Problem
from attest.sgx import ANY_TCB, INTEL_ROOT, TcbRefused, VerifiedQuote, verify_quote
from attest.snp import AMD_ROOT, VerifiedReport, parse_report, verify_report
from attest.snp.chains import AMD_ARKS, key_digest, read_vek
from attest.snp.report import Report
from attest.tdx.tee import parse_td_quote
from attest.tpm.certificate import Certificate
from attest.tpm.quote import framed_signature
from enclave.cli.subcommands import command, file_option, option, repeated
from enclave.cli.verify.common import (
    MAX_ROOT_BYTES,
    accepted_tcb,
    at_option,
    parse_time,
    read_amd_collateral,
    read_binary,
    read_intel_collateral,
    read_root,
    root_option,
    unreadable_is_bad_input,
)
from enclave.cli.verify.quote import MAX_FILE_BYTES
from enclave.cli.verify.tpm import read_nonce, read_tpm_quote
from enclave.cli.verify.verdict import Verdict

_OPTIONS = {"snp": ("--vek", "--chain", "--crl"), "tdx": ("--td-quote", "--collateral")}
_required = partial(file_option, required=True)
_vek_option = file_option("--vek", "the certificate of the chip's VCEK, or the cloud's VLEK")
_chain_option = file_option("--chain", "the ASK or ASVK, and the ARK: AMD's cert_chain")
_crl_option = file_option("--crl", "AMD's revocation list for the product")


@command("snp", "an AMD SEV-SNP report, against AMD's certificates")
@file_option("report", "raw, hex or base64")
@_vek_option
@_chain_option
@_crl_option
@at_option
@root_option
def _snp(arguments: argparse.Namespace) -> int:
    """Print the verdict, with the report's fields even if it is refused."""
    at, root = parse_time(arguments.at), _root(arguments, AMD_ROOT)
    raw = read_binary(arguments.report, "the report", MAX_FILE_BYTES)
    with unreadable_is_bad_input():
        product = read_vek(_read_vek(arguments)).product if arguments.vek else None
        claimed = parse_report(raw, product)
    verdict = partial(Verdict, "report", "AMD", root != AMD_ROOT, at)
    try:
        with unreadable_is_bad_input():
            _require_options(arguments, "snp")
            verified = _verify_snp(arguments, raw, at, root)
    except Problem as problem:
        return verdict(_report_fields(claimed)).refuse(arguments, problem)
    remark = "Compare its measurement, report_data and TCB with what you expect."
    return verdict(_report_fields(verified)).accept(arguments, remark)


@command("azure", "a vTPM's quote from an Azure confidential VM, against the processor's report")
@file_option("hcl_report", "the vTPM's NV index 0x01400001: raw, hex or base64")
@_required("--quote", "the vTPM's TPMS_ATTEST: raw, hex or base64")
@_required("--signature", "TPMT_SIGNATURE, or a plain signature: raw, hex or base64")
@option("--nonce", "HEX|FILE", "your challenge; '' for none", required=True)
@_required("--pcrs", "{bank: {index: hex}} as JSON, or as tpm2_quote or tpm2_pcrread gives them")
@_vek_option
@_chain_option
@_crl_option
@file_option("--td-quote", "on TDX, the quote for the HCL report's TDREPORT")
@file_option("--collateral", "on TDX, a collateral.json, or a broker's export")
@repeated("--accept-tcb", "STATUS,...", "on TDX, accept only these (default: all but Revoked)")
@at_option
@root_option
def _azure(arguments: argparse.Namespace) -> int:
    """Print the verdict and, if it is yes, what the paravisor vouches for."""
    at, nonce = parse_time(arguments.at), read_nonce(arguments.nonce)
    accepted = accepted_tcb(arguments) if arguments.accept_tcb else ANY_TCB
    message, signature, pcrs = read_tpm_quote(arguments)
    with unreadable_is_bad_input():
        hcl = parse_hcl_report(read_binary(arguments.hcl_report, "the HCL report", MAX_FILE_BYTES))
    _require_options(arguments, hcl.processor)
    vendor, vendor_root = ("AMD", AMD_ROOT) if hcl.processor == "snp" else ("Intel", INTEL_ROOT)
    root = _root(arguments, vendor_root)
    verdict = partial(Verdict, "evidence", vendor, root != vendor_root, at)
    try:
        with unreadable_is_bad_input():
            hardware = _verify_hardware(arguments, hcl, at, root)
            # The key only tells which padding a plain signature has. `verify_vm` decides on trust.
            signature = framed_signature(signature, message, read_claims(hcl.claims).ak)
            vm = verify_vm(hcl, hardware, message, signature, nonce=nonce, pcrs=pcrs)
    except Problem as problem:
        return verdict({"tee": hcl.processor}).refuse(arguments, problem)
    remarks = ["Its PCRs are the paravisor's word: compare `paravisor` with one that you trust."]
    if isinstance(hardware, VerifiedQuote):
        if hardware.tcb_status not in accepted:
            refusal = TcbRefused(hardware.tcb_status, hardware.advisory_ids)
            return verdict(_vm_fields(vm)).refuse(arguments, refusal, accepted)
        remarks.append(f"Intel rates the platform {hardware.tcb_status}.")
    if not nonce:
        remarks.append("With no nonce, the quote may be of any age.")
    return verdict(_vm_fields(vm)).accept(arguments, " ".join(remarks))


def _root(arguments: argparse.Namespace, vendors: bytes) -> bytes:
    """One of AMD's own ARKs, given as --root, is no simulation."""
    if not arguments.root:
        return vendors
    with unreadable_is_bad_input():
        key = key_digest(Certificate.parse(root := read_root(arguments.root), "the root"))
    return vendors if key in AMD_ARKS.values() else root


def _require_options(arguments: argparse.Namespace, processor: str) -> None:
    needed = _OPTIONS[processor]
    every = [*_OPTIONS["snp"], *_OPTIONS["tdx"], *(["--accept-tcb"] if processor == "snp" else [])]
    given = [name for name in every if getattr(arguments, name[2:].replace("-", "_"), None)]
    if unused := [name for name in given if name not in needed]:
        cause = f"The report is from {processor.upper()}, which has no use for {unused[0]}."
        raise BadInput(cause, f"Give {', '.join(needed)}.")
    if missing := [name for name in needed if name not in given]:
        cause = f"Nothing can be verified without {', '.join(missing)}."
        raise BadInput(cause, "docs/reference/confidential-vms.md says where each comes from.")


def _read_vek(arguments: argparse.Namespace) -> bytes:
    return read_binary(arguments.vek, "the VCEK or VLEK", MAX_ROOT_BYTES)


def _verify_snp(
    arguments: argparse.Namespace, raw: bytes, at: datetime, root: bytes
) -> VerifiedReport:
    collateral = read_amd_collateral(arguments.chain, arguments.crl)
    return verify_report(raw, _read_vek(arguments), collateral, at=at, root=root)


def _verify_hardware(
    arguments: argparse.Namespace, hcl: UnverifiedHclReport, at: datetime, root: bytes
) -> Hardware:
    if hcl.processor == "snp":
        return _verify_snp(arguments, hcl.hardware_report, at, root)
    raw = read_binary(arguments.td_quote, "the TD quote", MAX_FILE_BYTES)
    collateral = read_intel_collateral(arguments.collateral, parse_td_quote(raw), root)
    return verify_quote(raw, collateral, at=at, root=root, accept_tcb=ANY_TCB)


def _report_fields(report: Report) -> dict[str, object]:
    fields = {name: getattr(report, name, None) for name in VerifiedReport.__struct_fields__}
    return fields | {"report_data": report.report_data.hex()}


def _vm_fields(vm: VerifiedVm) -> dict[str, object]:
    if isinstance(hardware := vm.hardware, VerifiedReport):
        platform = _report_fields(hardware)
    else:
        names = ("mrtd", "rtmrs", "debug", "fmspc", "ppid", "tcb_status", "advisory_ids")
        platform = {name: getattr(hardware, name) for name in names}
    return {
        "tee": vm.processor,
        "paravisor": vm.paravisor,
        "paravisor_id_key": vm.paravisor_id_key,
        "nonce": vm.nonce.hex(),
        "pcrs": vm.pcrs,
        "user_data": vm.user_data,
        "vm_configuration": vm.vm_configuration,
        **platform,
        "report_data": hardware.report_data.hex(),
    }
