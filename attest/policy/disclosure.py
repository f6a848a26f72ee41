"""What a refused caller may be told: what it presented itself, and nothing of the policy.

Anyone with a TEE can make a genuine quote. The measurements, platforms, hosts and PCR
values that a policy allows would tell the holder of a stolen attestation key what to forge.
"""

from attest.errors import Refused, Withheld
from attest.policy.model import Facts
from attest.tees import tee_named

_ALLOW = "If this is the bundle that you built, run `enclave broker allow BUNDLE`."
# By code, for the owner. A caller hears one only if `_HARMLESS` or `_wording` says so.
REMEDIES = {
    **dict.fromkeys(["no-grant", "secret-not-granted", "measurement-mismatch"], _ALLOW),
    "grant-expired": "Allow the bundle again, with a later expiry.",
    "job-required": "The owner makes one with `enclave broker job create`; give its id to --job.",
    "too-many-leases": "Wait for one to end, revoke one, or raise max_leases.",
    "platform-not-allowed": "Run on a listed platform, or add this one to the grant's ppids.",
    "host-not-allowed": "Run on a listed host, or add this one to the grant's hosts.",
    "unpaired-platform": "Run the enclave on the TPM's own machine, or enrol that machine again.",
    "pcr-mismatch": (
        "Find out what changed on the host. If it was meant, add the value to the grant."
    ),
    "pcr-changed": (
        "Find out what changed on the host. Leave a PCR out of steady_pcrs if it may change."
    ),
    "secure-boot": "Turn Secure Boot on, and let the runner read the host's event log.",
}
_ASK_THE_OWNER = "The owner finds the whole reason with `enclave broker audit`."
_PARTS_OF_A_VM = {
    "image-mismatch": "image",
    "firmware-mismatch": "firmware",
    "paravisor-mismatch": "paravisor",
    "vm-configuration": "settings",
    "product-not-allowed": "processor",
    "tcb-too-old": "processor firmware, which is too old",
}

# Refusals whose own words hold nothing that the caller did not present.
_HARMLESS = frozenset(
    {
        *("no-grant", "secret-not-granted", "missing-tpm", "unenrolled-tpm", "unapproved-host"),
        *("pcr-changed", "secure-boot", "unconfirmed-platform"),
        *("unknown-job", "job-used", "job-cancelled", "job-expired"),
        *("order-expired", "order-suspended", "order-mismatch"),
    }
)


def remedy_for(code: str, facts: Facts) -> str:
    """As in `REMEDIES`, but a VM's grant needs more than the bundle."""
    if REMEDIES[code] == _ALLOW and tee_named(facts.tee).verifier.boot_keys:
        return _ALLOW.replace("BUNDLE", f"BUNDLE --tee {facts.tee} --vm DIR")
    return REMEDIES[code]


def withhold(refusal: Refused, facts: Facts) -> Refused:
    """The refusal of these facts, as their presenter may hear it. Unknown codes get no detail."""
    if refusal.code in _HARMLESS or isinstance(refusal, Withheld):
        return refusal
    cause, remedy = _wording(facts).get(refusal.code, ("The policy refuses this run.", ""))
    return Withheld(refusal, cause, f"{remedy} {_ASK_THE_OWNER}".lstrip())


def _wording(facts: Facts) -> dict[str, tuple[str, str]]:
    advisories = ", ".join(facts.advisories or ()) or "none"
    rating = (
        f"The platform's TCB status is {facts.tcb_status} (advisories: {advisories}), "
        "which the policy does not accept.",
        "Update the platform, or the owner accepts the risk with `allow --tcb` and `--advisory`.",
    )
    code, platform = f"The enclave's measurement is {facts.measurement}", f"platform {facts.ppid}"
    allow = remedy_for("measurement-mismatch", facts)
    return {
        "measurement-mismatch": (f"{code}, which the policy does not allow.", allow),
        "tcb-status": rating,
        "tcb-advisory": rating,
        **{
            code: (f"The policy does not allow this VM's {what}.", "")
            for code, what in _PARTS_OF_A_VM.items()
        },
        "grant-expired": ("The grant has expired.", ""),
        "platform-not-allowed": (f"The policy does not allow the {platform}.", ""),
        "host-not-allowed": ("The policy does not allow this host.", ""),
        "unpaired-platform": (f"This TPM was not enrolled with the {platform}.", ""),
        "pcr-mismatch": ("The policy does not allow this host's PCR values.", ""),
        "too-many-leases": ("The agent has as many leases as it may.", "Wait for one to end."),
        "job-required": ("This run needs a job, and names none.", REMEDIES["job-required"]),
        "job-mismatch": (
            f"The job is not for {facts.agent} with measurement {facts.measurement}.",
            "Run the bundle that the job was made for.",
        ),
        "measurement-revoked": (f"{code}, which the owner has revoked.", ""),
        "platform-revoked": (f"The owner has revoked the {platform}.", ""),
        "host-revoked": (f"The owner has revoked a host of the {platform}.", ""),
        "job-revoked": (f"The owner has revoked the job {facts.job}.", ""),
        "order-revoked": (f"The owner has revoked the order {facts.job}.", ""),
    }
