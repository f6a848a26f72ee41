"""A container's seccomp profile: the calls of the jail, and those that it takes to build one."""

import errno

import msgspec

from enclave.jail.syscalls import rules

# The jail's own filter lies within this one, and keeps every one of these from the agent.
BEYOND_THE_JAIL = {
    "bubblewrap builds the jail": "unshare mount umount2 pivot_root sethostname capset",
    "bubblewrap opens paths without following links out of the jail": "openat2",
    "bubblewrap enters a second user namespace, to forbid any more": "setns",
    "the gateway moves bytes between sockets": "splice",
    "the runner pins the jail to its CPUs": "sched_setaffinity",
}


def seccomp_profile() -> bytes:
    """In the format of Docker, podman and the kubelet's `Localhost` profiles."""
    jail = sorted({rule.name for rule in rules(pinned=True) if not rule.error})
    groups = {"the jail allows these, some of them only with certain arguments": jail}
    groups |= {why: names.split() for why, names in BEYOND_THE_JAIL.items()}
    profile = {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": errno.ENOSYS,  # so that libraries take their fall-backs
        "architectures": ["SCMP_ARCH_X86_64"],
        "syscalls": [
            {"comment": why, "action": "SCMP_ACT_ALLOW", "names": names}
            for why, names in groups.items()
        ],
    }
    return msgspec.json.format(msgspec.json.encode(profile)) + b"\n"
