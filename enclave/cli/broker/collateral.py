"""collateral source, fetch, import, export and list; and warnings."""

import re
import typing

from attest.base.files import read_limited, write_whole
from attest.broker.admin import Admin
from attest.collateral import AMD_KDS, INTEL_PCS, MAX_ARCHIVE_BYTES, Held, Track
from attest.collateral.archive import write_archive
from attest.collateral.cache import AnyFamily, Source
from attest.collateral.vendors import VENDORS, Vendor
from attest.errors import BadInput
from attest.sgx import Family
from attest.snp import PRODUCTS, AmdFamily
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
from enclave.cli.verify.common import read_amd_collateral, unreadable_is_bad_input

_POSSESSIVE = {"intel": "Intel's", "amd": "AMD's"}


@command("collateral list", "show what is held, and when it expires")
async def _list(arguments: Arguments, admin: Admin) -> None:
    await _report(arguments, admin, await admin.collateral())


@command("collateral source", "choose where it is fetched from")
@option(
    "url", "intel|amd|URL|none", "Intel's PCS, AMD's key service, a cache of one, or no network"
)
@option(
    "--vendor", None, "whose collateral (default: intel for a URL, both for none)", choices=VENDORS
)
@flag("--api-key", "read an API key from stdin")
@file_option("--ca", "the service's own CA")
@option(
    "--track",
    None,
    "Intel's standard calls a platform up to date for a year after a fix (default: %(default)s)",
    choices=typing.get_args(Track),
    default="early",
)
async def _source(arguments: Arguments, admin: Admin) -> None:
    word, chosen = arguments.url.lower(), arguments.vendor
    if word in VENDORS and chosen not in (None, word):
        raise BadInput(f"{word} does not serve {chosen}'s collateral.", "Leave --vendor out.")
    url = {"intel": INTEL_PCS, "amd": AMD_KDS, "none": None}.get(word, arguments.url)
    vendor: Vendor = chosen or (word if word in VENDORS else "intel")
    api_key = read_credential("API key") if arguments.api_key else None
    source = Source(url, api_key, read_ca(arguments.ca), arguments.track)
    vendors: list[Vendor] = [vendor] if url or chosen else list(VENDORS)
    for each in vendors:
        await admin.set_collateral_source(source, each)
    whose = " and ".join(_POSSESSIVE[each] for each in vendors)
    track = f", on the {arguments.track} track" if url and vendor == "intel" else ""
    text = f"{whose} collateral now comes from {url or 'imports alone'}{track}."
    report(arguments, text, url=url, track=arguments.track, vendors=vendors)


@command("collateral fetch", "ask the source now")
@option("families", "FMSPC|PRODUCT", "such as Genoa; default: all that are held", nargs="*")
@option(
    "--pck-ca",
    None,
    "the issuer of an FMSPC's PCK certificates (default: %(default)s)",
    choices=["platform", "processor"],
    default="platform",
)
@flag("--tdx", "an FMSPC's collateral for TDX, in place of SGX")
@flag("--vlek", "a product's collateral for a cloud provider's keys, in place of each chip's")
@Options(add_proxy_options)
async def _fetch(arguments: Arguments, admin: Admin) -> None:
    families = [_family(word, arguments) for word in arguments.families]
    if arguments.proxy and arguments.admin:
        raise BadInput("With --admin, it is the broker that fetches.", "Give `serve` the --proxy.")
    await _report(arguments, admin, await admin.fetch_collateral(families))


def _family(word: str, arguments: Arguments) -> AnyFamily:
    if word.title() in PRODUCTS:
        return AmdFamily(word.title(), "vlek" if arguments.vlek else "vcek")
    if not re.fullmatch("[0-9a-fA-F]{12}", word):
        raise BadInput(
            f"An FMSPC is 12 hex digits, and AMD's products are {', '.join(PRODUCTS)}.",
            "The broker names it when it lacks collateral.",
        )
    return Family("tdx" if arguments.tdx else "sgx", word.lower(), arguments.pck_ca)


@command("collateral import", "take an export, Intel's collateral.json, or AMD's chain and CRL")
@file_option("file")
@file_option("--crl", "AMD's CRL, if FILE is its cert_chain")
async def _import(arguments: Arguments, admin: Admin) -> None:
    archive = read_limited(arguments.file, MAX_ARCHIVE_BYTES, "the collateral")
    if arguments.crl:
        with unreadable_is_bad_input():
            archive = write_archive([read_amd_collateral(arguments.file, arguments.crl)])
    elif archive.lstrip().startswith(b"-----BEGIN"):
        raise BadInput(f"{arguments.file} holds certificates.", "With AMD's chain, add --crl FILE.")
    await _report(arguments, admin, await admin.import_collateral(archive))


@command("collateral export", "write all that is current, for another broker")
@file_option("file")
async def _export(arguments: Arguments, admin: Admin) -> None:
    write_whole(arguments.file, await admin.export_collateral())
    report(arguments, f"Wrote {arguments.file}.", file=str(arguments.file))


async def _report(arguments: Arguments, admin: Admin, held: list[Held]) -> None:
    tables: dict[str, list[dict[str, object]]] = {}  # each vendor's has its own columns
    for each in held:
        number = "evaluation" if isinstance(each.family, Family) else "crl_number"
        edition = {number: each.evaluation, "expires": when(each.expires.timestamp())}
        tables.setdefault(number, []).append({**each.family.labels, **edition})
    texts = [table([*rows[0]], [[*row.values()] for row in rows], "") for rows in tables.values()]
    entries = [row for rows in tables.values() for row in rows]
    text = "\n\n".join(texts) or "No collateral."
    await report_with_warnings(arguments, admin, text, collateral=entries)


@command("warnings", "show what will soon stop runs, and when")
async def _warnings(arguments: Arguments, admin: Admin) -> None:
    notices = await admin.warnings()
    text = "\n".join(f"{notice.code}: {notice.text}" for notice in notices)
    report(arguments, text or "No warnings.", warnings=notices)
