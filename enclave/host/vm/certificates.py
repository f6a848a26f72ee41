"""Fetches the certificate of an SEV-SNP chip for its VM, which has no route to AMD."""

from pathlib import Path

from attest.base.files import read_limited, write_whole
from attest.base.net.proxy import Proxy
from attest.collateral.service import AMD_KDS, KeyService
from attest.errors import Refused, Unavailable
from attest.snp import parse_report
from attest.snp.chains import read_vek
from enclave.base.home import make_private

_MAX_CERTIFICATE_BYTES = 16 * 1024


async def fetch_vcek(report: bytes, home: Path, proxy: Proxy | None, url: str = AMD_KDS) -> bytes:
    """The VCEK that signed `report`, if there is a report. AMD limits requests, so it is kept."""
    if not report:
        return b""
    claimed = parse_report(report)
    versions = "-".join(map(str, claimed.reported_tcb.values()))
    kept = home / "vcek" / f"{claimed.chip_id}-{versions}.der"
    if kept.exists():
        return read_limited(kept, _MAX_CERTIFICATE_BYTES, "the chip's certificate")
    try:
        vcek = await KeyService(url, proxy=proxy).fetch_vcek(claimed)
        read_vek(vcek)
    except (Unavailable, Refused) as problem:
        remedy = f"Try again, or fetch the chip's VCEK on another machine and save it as {kept}."
        raise Unavailable(problem.cause, remedy) from None
    make_private(kept.parent)
    write_whole(kept, vcek)
    return vcek
