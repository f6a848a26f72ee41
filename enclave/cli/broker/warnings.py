"""warnings, and showing them below another command's result."""

from attest.broker.admin import Admin
from enclave.cli.broker.common import Arguments, Commands, report


def register(commands: Commands) -> None:
    """Add the command to `enclave broker`."""
    commands.add("warnings", "show what will soon stop runs, and when", _warnings)


async def report_with_warnings(
    arguments: Arguments, admin: Admin, text: str, **fields: object
) -> None:
    """As `report`, with the broker's current warnings at the end."""
    notices = await admin.warnings()
    lines = [text, *(f"Warning: {notice.text}" for notice in notices)]
    report(arguments, "\n".join(lines), warnings=notices, **fields)


async def _warnings(arguments: Arguments, admin: Admin) -> None:
    notices = await admin.warnings()
    text = "\n".join(f"{notice.code}: {notice.text}" for notice in notices)
    report(arguments, text or "No warnings.", warnings=notices)
