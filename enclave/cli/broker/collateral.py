"""collateral source, fetch, import, export and list."""

import re
import typing
from pathlib import Path

from attest.base.files import read_limited, write_whole
from attest.broker.admin import Admin
from attest.collateral import INTEL_PCS, MAX_ARCHIVE_BYTES, Held, Track
from attest.collateral.cache import Source
from attest.errors import BadInput
from attest.sgx import Family
from enclave.cli.broker.common import (
    Arguments,
    Commands,
    read_ca,
    read_credential,
    report,
    when,
)
from enclave.cli.broker.warnings import report_with_warnings
from enclave.cli.options import add_proxy_options
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    collateral = commands.group("collateral", "manage Intel's revocation lists and TCB info")
    collateral.add("list", "show what is held, and when it expires", _list)
    parser = collateral.add("source", "choose where it is fetched from", _source)
    parser.add_argument("url", metavar="intel|URL|none", help="Intel's PCS, a PCCS, or no network")
    parser.add_argument("--api-key", action="store_true", help="read an API key from stdin")
    parser.add_argument("--ca", type=Path, metavar="FILE", help="the PCCS's own CA")
    parser.add_argument(
        "--track",
        choices=typing.get_args(Track),
        default="early",
        help="standard calls a platform up to date for a year after a fix (default: %(default)s)",
    )
    parser = collateral.add("fetch", "ask the source now", _fetch)
    parser.add_argument("fmspcs", nargs="*", metavar="FMSPC", help="default: all that are held")
    parser.add_argument(
        "--pck-ca",
        choices=["platform", "processor"],
        default="platform",
        help="the issuer of their PCK certificates (default: %(default)s)",
    )
    add_proxy_options(parser)
    parser = collateral.add("import", "take an export, or a collateral.json", _import)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser = collateral.add("export", "write all that is current, for another broker", _export)
    parser.add_argument("file", type=Path, metavar="FILE")


async def _source(arguments: Arguments, admin: Admin) -> None:
    url = {"intel": INTEL_PCS, "none": None}.get(arguments.url.lower(), arguments.url)
    api_key = read_credential("API key") if arguments.api_key else None
    ca = read_ca(arguments.ca)
    await admin.set_collateral_source(Source(url, api_key, ca, arguments.track))
    origin = f"{url}, on Intel's {arguments.track} track" if url else "imports alone"
    report(arguments, f"Collateral now comes from {origin}.", url=url, track=arguments.track)


async def _fetch(arguments: Arguments, admin: Admin) -> None:
    if not all(re.fullmatch("[0-9a-fA-F]{12}", fmspc) for fmspc in arguments.fmspcs):
        raise BadInput(
            "An FMSPC is 12 hex digits.", "The broker names it when it lacks collateral."
        )
    families = [Family("sgx", fmspc.lower(), arguments.pck_ca) for fmspc in arguments.fmspcs]
    if arguments.proxy and arguments.admin:
        raise BadInput("With --admin, it is the broker that fetches.", "Give `serve` the --proxy.")
    await _report(arguments, admin, await admin.fetch_collateral(families))


async def _import(arguments: Arguments, admin: Admin) -> None:
    archive = read_limited(arguments.file, MAX_ARCHIVE_BYTES, "the collateral")
    await _report(arguments, admin, await admin.import_collateral(archive))


async def _export(arguments: Arguments, admin: Admin) -> None:
    write_whole(arguments.file, await admin.export_collateral())
    report(arguments, f"Wrote {arguments.file}.", file=str(arguments.file))


async def _list(arguments: Arguments, admin: Admin) -> None:
    await _report(arguments, admin, await admin.collateral())


async def _report(arguments: Arguments, admin: Admin, held: list[Held]) -> None:
    heads = ["tee", "fmspc", "ca", "evaluation", "expires"]
    rows = [(*each.family, each.evaluation, when(each.expires.timestamp())) for each in held]
    entries = [dict(zip(heads, row, strict=True)) for row in rows]
    text = table(heads, rows, "No collateral.")
    await report_with_warnings(arguments, admin, text, collateral=entries)
