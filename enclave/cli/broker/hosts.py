"""join-token, and hosts list, approve, remove, trust and distrust."""

from pathlib import Path

from msgspec.structs import replace

from attest.base.files import read_limited, replacing
from attest.base.inputs import decode_certificates
from attest.broker.admin import Admin
from attest.broker.admin.hosts import JOIN_TOKEN_LIFETIME
from enclave.cli.broker.common import Arguments, Commands, duration, folder, report, when
from enclave.cli.output import show, table

MAX_ROOTS_BYTES = 4 * 1024 * 1024


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    parser = commands.add("join-token", "let a host enrol its TPM", _join_token)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: stdout")
    parser.add_argument("--uses", type=int, default=1, metavar="N", help="for N hosts (default: 1)")
    parser.add_argument(
        "--lifetime", type=duration, default=JOIN_TOKEN_LIFETIME, metavar="TIME", help="default: 1d"
    )
    parser.add_argument("--host", metavar="NAME", help="the one name that it may enrol by")
    parser.add_argument("--cancel-all", action="store_true", help="void every unused token instead")

    hosts = commands.group("hosts", "manage enrolled hosts and trusted TPM vendors")
    hosts.add("list", "show the hosts that have enrolled", _list)
    parser = hosts.add("approve", "vouch for the TPM of a pending host", _approve)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--ek",
        required=True,
        metavar="HEX",
        help="SHA-256 of the EK's DER public key, from the cloud's record or the machine itself",
    )
    parser = hosts.add("remove", "forget a host, and end its leases", _remove)
    parser.add_argument("name", metavar="NAME")
    parser = hosts.add("trust", "add TPM vendors' roots, and list them all", _trust)
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    parser = hosts.add("distrust", "remove a TPM vendor's root", _distrust)
    parser.add_argument("fingerprint", metavar="FINGERPRINT")


async def _join_token(arguments: Arguments, admin: Admin) -> None:
    if arguments.cancel_all:
        count = await admin.cancel_join_tokens()
        report(arguments, f"Cancelled {count} join token(s).", cancelled=count)
        return
    kit = None
    if (await admin.identify()).simulated:
        from enclave.host.simulation import simulation_kit

        kit = simulation_kit(folder(arguments))
    token = await admin.join_token(
        uses=arguments.uses, lifetime=arguments.lifetime, host=arguments.host
    )
    content = replace(token, simulation=kit).to_json()
    if arguments.output is None:
        show(content.decode().rstrip())
        return
    with replacing(arguments.output, 0o600) as file:
        file.write(content)
    text = f"Wrote {arguments.output}. On the host: enclave enrol --broker URL --token FILE"
    report(arguments, text, file=str(arguments.output))


async def _list(arguments: Arguments, admin: Admin) -> None:
    hosts = await admin.hosts()
    revoked = {each.subject for each in await admin.revocations() if each.kind == "host"}
    rows = [
        (
            host.name,
            "revoked" if host.name in revoked else "enrolled" if host.approved else "pending",
            when(host.enrolled),
            host.ppid,
            host.ek,
        )
        for host in hosts
    ]
    text = table(["host", "state", "since", "ppid", "ek"], rows, "No host has enrolled.")
    report(arguments, text, hosts=hosts, revoked=sorted(revoked))


async def _approve(arguments: Arguments, admin: Admin) -> None:
    await admin.approve_host(arguments.name, arguments.ek)
    report(arguments, f"Approved {arguments.name}.")


async def _remove(arguments: Arguments, admin: Admin) -> None:
    await admin.remove_host(arguments.name)
    report(arguments, f"Removed {arguments.name}.")


async def _trust(arguments: Arguments, admin: Admin) -> None:
    roots = [
        der
        for path in arguments.files
        for der in decode_certificates(read_limited(path, MAX_ROOTS_BYTES, "the roots"), str(path))
    ]
    vendors = await (admin.trust_tpm_vendors(roots) if roots else admin.tpm_vendors())
    text = table(["fingerprint", "subject"], vendors.items(), "No TPM vendor is trusted.")
    report(arguments, text, vendors=vendors)


async def _distrust(arguments: Arguments, admin: Admin) -> None:
    await admin.distrust_tpm_vendor(arguments.fingerprint)
    report(arguments, "Removed that root. The hosts that enrolled under it stay enrolled.")
