"""collateral source, fetch, import, export and list; and warnings."""

import re
import typing

from attest.base.files import read_limited, write_whole
from attest.broker.admin import Admin
from attest.collateral import INTEL_PCS, MAX_ARCHIVE_BYTES, Held, Track
from attest.collateral.cache import Source
from attest.errors import BadInput
from attest.sgx import Family
from enclave.cli.broker.common import (
    Arguments,
    read_ca,
    read_credential,
    report,
    report_with_warnings,
    when,
)
from enclave.cli.options import add_proxy_options
from enclave.cli.output import table
from enclave.cli.subcommands import Options, command, file_option, flag, option


@command("collateral list", "show what is held, and when it expires")
async def _list(arguments: Arguments, admin: Admin) -> None:
    await _report(arguments, admin, await admin.collateral())


@command("collateral source", "choose where it is fetched from")
@option("url", "intel|URL|none", "Intel's PCS, a PCCS, or no network")
@flag("--api-key", "read an API key from stdin")
@file_option("--ca", "the PCCS's own CA")
@option(
    "--track",
    None,
    "standard calls a platform up to date for a year after a fix (default: %(default)s)",
    choices=typing.get_args(Track),
    default="early",
)
async def _source(arguments: Arguments, admin: Admin) -> None:
    url = {"intel": INTEL_PCS, "none": None}.get(arguments.url.lower(), arguments.url)
    api_key = read_credential("API key") if arguments.api_key else None
    ca = read_ca(arguments.ca)
    await admin.set_collateral_source(Source(url, api_key, ca, arguments.track))
    origin = f"{url}, on Intel's {arguments.track} track" if url else "imports alone"
    report(arguments, f"Collateral now comes from {origin}.", url=url, track=arguments.track)


@command("collateral fetch", "ask the source now")
@option("fmspcs", "FMSPC", "default: all that are held", nargs="*")
@option(
    "--pck-ca",
    None,
    "the issuer of their PCK certificates (default: %(default)s)",
    choices=["platform", "processor"],
    default="platform",
)
@Options(add_proxy_options)
async def _fetch(arguments: Arguments, admin: Admin) -> None:
    if not all(re.fullmatch("[0-9a-fA-F]{12}", fmspc) for fmspc in arguments.fmspcs):
        raise BadInput(
            "An FMSPC is 12 hex digits.", "The broker names it when it lacks collateral."
        )
    families = [Family("sgx", fmspc.lower(), arguments.pck_ca) for fmspc in arguments.fmspcs]
    if arguments.proxy and arguments.admin:
        raise BadInput("With --admin, it is the broker that fetches.", "Give `serve` the --proxy.")
    await _report(arguments, admin, await admin.fetch_collateral(families))


@command("collateral import", "take an export, or a collateral.json")
@file_option("file")
async def _import(arguments: Arguments, admin: Admin) -> None:
    archive = read_limited(arguments.file, MAX_ARCHIVE_BYTES, "the collateral")
    await _report(arguments, admin, await admin.import_collateral(archive))


@command("collateral export", "write all that is current, for another broker")
@file_option("file")
async def _export(arguments: Arguments, admin: Admin) -> None:
    write_whole(arguments.file, await admin.export_collateral())
    report(arguments, f"Wrote {arguments.file}.", file=str(arguments.file))


async def _report(arguments: Arguments, admin: Admin, held: list[Held]) -> None:
    heads = ["tee", "fmspc", "ca", "evaluation", "expires"]
    rows = [(*each.family, each.evaluation, when(each.expires.timestamp())) for each in held]
    entries = [dict(zip(heads, row, strict=True)) for row in rows]
    text = table(heads, rows, "No collateral.")
    await report_with_warnings(arguments, admin, text, collateral=entries)


@command("warnings", "show what will soon stop runs, and when")
async def _warnings(arguments: Arguments, admin: Admin) -> None:
    notices = await admin.warnings()
    text = "\n".join(f"{notice.code}: {notice.text}" for notice in notices)
    report(arguments, text or "No warnings.", warnings=notices)
