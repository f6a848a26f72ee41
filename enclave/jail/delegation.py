"""Whether systemd has left a control group to the runner.

Being able to write to one shows nothing: root can write to any, and a user to all that their own
manager makes. systemd resets an undelegated group when it reloads, and every limit below it goes.
"""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

_BOOTED = "/run/systemd/system"  # what sd_booted looks for
_UNIT = re.compile(r"_?(.+\.(?:service|scope|slice|socket|mount|swap))")
_USER_MANAGER = re.compile(r"user@\d+\.service")
_TIMEOUT_SECONDS = 5


def is_ours(group: Path | None) -> bool:
    """Whether the runner may manage `group`, its folder in the hierarchy of systemd's units."""
    for folder in (group, *group.parents) if group else ():
        if unit := _UNIT.fullmatch(folder.name):  # the innermost decides
            return _is_marked(folder) or _systemctl_says_delegated(unit[1], folder)
    return not os.path.isdir(_BOOTED)


def _is_marked(folder: Path) -> bool:
    """The system's manager marks a delegated group, from systemd 251 on. A user's does not."""
    with suppress(OSError):
        return os.getxattr(folder, "user.delegate") == b"1"
    return False


def _systemctl_says_delegated(unit: str, folder: Path) -> bool:
    of_a_user = any(_USER_MANAGER.fullmatch(each.name) for each in folder.parents)
    command = ["systemctl", "--user" if of_a_user else "--system", "show", "--property=Delegate"]
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(
            [*command, "--", unit],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
        return answer.stdout.split() == [b"Delegate=yes"]
    return False
