"""The part of `allow` that is about confidential VMs: which TEE, and that TEE's own keys."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from attest.azure.tee import DRIVERS_KEY, STORED_KEY
from attest.errors import BadInput, Refused
from attest.evidence.verifier import DEFAULT_TEE, platform_name
from attest.policy import Facts, Grant
from attest.policy.carry import carry_terms
from attest.tees import TEES
from enclave.cli.broker.common import Arguments
from enclave.cli.images import SIMULATED_TEE, boot_option, named_boot, vm_option
from enclave.cli.subcommands import Options, option, repeated
from enclave.config import BundleConfig

STORED_VTPM = "stored-vtpm"

_OPTIONS = (
    option("--tee", "NAME", f"one of {', '.join(TEES)}", type=str.lower, choices=TEES),
    vm_option,
    boot_option,
    repeated("--product", "NAME", "only on this AMD processor, such as Genoa"),
    repeated("--min-tcb", "PART=N,...", "AMD's oldest firmware: bootloader, tee, snp, microcode"),
    repeated("--vm-setting", "KEY=BOOL", "on Azure, such as vm_console=false"),
)
_HOW_TO_GIVE = {
    "products": "--product NAME",
    "min_tcb": "--min-tcb bootloader=N,tee=N,snp=N,microcode=N",
    **{key: f"--boot {key}=HEX" for key in ("paravisor", "paravisor_id_key", "mrtd", "rtmr0")},
}
_BOOLEANS = {"true": True, "false": False}
_BY_DEFAULT = (
    "The simulated chip and paravisor were filled in. A hardware broker needs --tee, --product, "
    "--min-tcb and --boot paravisor=HEX."
)


def _add_options(parser: Any) -> None:
    group = parser.add_argument_group("confidential VMs")
    for each in _OPTIONS:
        each.add_to(group)


vm_options = Options(_add_options)


class VmTerms(NamedTuple):
    """What the options and the agent's earlier grants come to."""

    table: dict[str, Any]  # keys of the grant
    typed: list[str] = []  # noqa: RUF012 (those that replace an earlier grant's)
    carried: list[str] = []  # noqa: RUF012
    note: str = ""


def vm_terms(
    arguments: Arguments, config: BundleConfig, earlier: Sequence[Grant], dropped: Collection[str]
) -> VmTerms:
    """Raise BadInput unless the result pins all that its TEE requires."""
    simulated = config.broker.simulated
    if (tee := _chosen_tee(arguments, config, earlier)) == DEFAULT_TEE:
        return VmTerms({})
    # PCR 2 goes with the paravisor, so a new image does not undo the value that the owner gave.
    is_kept = {DRIVERS_KEY, "terms"}.isdisjoint(dropped) and any(old.tee == tee for old in earlier)
    kept = [DRIVERS_KEY] if is_kept else []
    boot = named_boot(arguments, tee, simulated=simulated, kept=kept)
    typed = {**boot, **_platform_terms(arguments)}
    verifier = TEES[tee].verifier
    if unknown := [key for key in typed if key not in verifier.policy_keys]:
        keys = ", ".join(verifier.policy_keys)
        raise BadInput(f"A grant for {tee} has no key {unknown[0]}.", f"Its own keys are: {keys}.")
    terms = carry_terms(tee, typed, earlier, {*typed, *dropped})
    carried, note = [key for key in terms if key not in typed], ""
    if simulated and tee == SIMULATED_TEE and verifier.lacking(terms):
        from enclave.host.simulation import SIMULATED_CHIP_TERMS

        terms, note = SIMULATED_CHIP_TERMS | terms, _BY_DEFAULT
    if lacking := verifier.lacking(terms):
        options = (" or ".join(_HOW_TO_GIVE.get(k, "--vm DIR") for k in keys) for keys in lacking)
        raise BadInput(
            f"A grant for {tee} must also pin: {', '.join(keys[0] for keys in lacking)}.",
            f"Add {'; '.join(dict.fromkeys(options))}. docs/how-to/vm/ says where each comes from.",
        )
    as_typed = json.loads(json.dumps(terms))  # an earlier grant's lists are tuples
    return VmTerms({"tee": tee, **as_typed}, [*typed], carried, note)


def stored_vtpm_refusal(grant: Grant, waived: Collection[str]) -> Refused | None:
    """The host keeps a stored vTPM's state, and whoever reads its key can quote any PCRs."""
    can_be_stored = STORED_KEY in TEES[grant.tee].verifier.policy_keys
    if not can_be_stored or grant.terms.get(STORED_KEY) is False or STORED_VTPM in waived:
        return None
    return Refused(
        "waiver-needed",
        "The grant admits a vTPM whose key the host stores. Whoever reads that key can pose as "
        "any image and bundle.",
        f"To trust Azure with that key, add --waive {STORED_VTPM}. On TDX you can instead create "
        f"the VM with NonPersistedTPM, and add --vm-setting {STORED_KEY}=false.",
    )


def describe_terms(grant: Grant) -> list[tuple[str, str]]:
    """Rows for the summary of a grant."""
    if grant.tee == DEFAULT_TEE:
        return []
    return [("TEE", grant.tee), *((key, _shown(value)) for key, value in grant.terms.items())]


def describe_claims(facts: Facts) -> list[str]:
    """What a VM showed, from which its owner learns the values that no image decides."""
    if facts.tee == DEFAULT_TEE:
        return []
    claims = {"platform": platform_name(facts.ppid, facts.tee), **facts.own_claims}
    lines = [f"  {key:<17} {_shown(value)}" for key, value in claims.items() if value is not None]
    return [f"Its {facts.tee} evidence shows:", *lines]


def _chosen_tee(arguments: Arguments, config: BundleConfig, earlier: Sequence[Grant]) -> str:
    """The one that was typed, or else the one that the agent's earlier grants leave possible."""
    names_vm = any((arguments.vm, arguments.boot, _platform_terms(arguments)))
    tees = {old.tee for old in earlier} - ({DEFAULT_TEE} if names_vm else set())
    if arguments.tee:
        tee: str = arguments.tee
    elif not names_vm and (config.gramine or not tees or DEFAULT_TEE in tees):
        tee = DEFAULT_TEE
    elif len(tees) == 1:
        [tee] = tees
    elif config.broker.simulated and not tees:
        tee = SIMULATED_TEE
    else:
        choices = ", ".join(name for name in TEES if name != DEFAULT_TEE)
        raise BadInput(
            "A VM's grant is for one kind of TEE.", f"Add --tee, with one of: {choices}."
        )
    if tee == DEFAULT_TEE and names_vm:
        raise BadInput(
            "An SGX enclave boots no image.", "Leave out --tee sgx, or the VM's options."
        )
    if tee != DEFAULT_TEE and config.gramine:
        cause = "This bundle is packaged for Gramine, so no VM runs it."
        raise BadInput(cause, "Build it with `--backend vm`.")
    return tee


def _platform_terms(arguments: Arguments) -> dict[str, Any]:
    terms: dict[str, Any] = {}
    if arguments.product:
        terms["products"] = [name.capitalize() for name in _words(arguments.product)]
    if arguments.min_tcb:
        pairs = _pairs("--min-tcb", arguments.min_tcb, r"[0-9]{1,3}", "snp=24")
        terms["min_tcb"] = {part: int(version) for part, version in pairs}
    settings = _pairs("--vm-setting", arguments.vm_setting or (), "true|false", "vm_console=false")
    return terms | {key: _BOOLEANS[value] for key, value in settings}


def _words(typed: Sequence[str]) -> list[str]:
    return [word.strip().lower() for words in typed for word in words.split(",") if word.strip()]


def _pairs(name: str, typed: Sequence[str], value: str, example: str) -> list[tuple[str, str]]:
    """A space does for the equals sign, so that a refusal's own words can be pasted."""
    pairs = []
    for word in _words(typed):
        if not (match := re.fullmatch(rf"([\w-]+) *[= ] *({value})", word)):
            raise BadInput(f"{name} cannot read {word[:120]!r}.", f"Write it like {example}.")
        pairs.append((match[1].replace("-", "_"), match[2]))
    return pairs


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{part} {version}" for part, version in value.items())
    return " or ".join(value) if isinstance(value, list | tuple) else str(value).lower()
