"""`enclave verify service`: say which code answers at an address."""

import argparse
import time
from datetime import UTC, datetime
from functools import partial

import msgspec

from attest.base.documents import parse_duration
from attest.base.net.connect_to import ConnectTo
from attest.base.net.hosts import as_address
from attest.errors import BadInput, Refused
from attest.evidence.verifier import DEFAULT_TEE
from attest.identity import BrokerIdentity
from attest.services import AttestedService
from attest.services.expected import Expected
from attest.services.service import fetch_certificate, read_measurements, service_url
from attest.services.statement import verify_certificate
from enclave.base.home import state_folder
from enclave.cli.images import boot_option, expected_boot, vm_option
from enclave.cli.options import add_proxy_options, chosen_proxy
from enclave.cli.output import show, show_json
from enclave.cli.subcommands import Options, command, file_option, flag, one_of, option, repeated

_UNUSED_PCR = "0" * 64
_KEY_HOLDERS = {
    "enclave": "in the enclave: a hijacked agent could read it",
    "runner": "with the VM's runner, outside the jail: a hijacked agent cannot read it",
}


@command(
    "service",
    "a running service: which code holds its TLS key, where, and how freshly attested",
    epilog="It sends no request, and needs no client's file. The exit code is 0 for an attested "
    "service, 1 refused, 2 unusable input or no answer.",
)
@option("url", "URL")
@one_of(
    file_option("--broker", "the identity.json of the broker that you trust"),
    flag("--dev", "trust this machine's development broker"),
    required=True,
)
@one_of(
    file_option("--bundle", "this must be what answers"),
    option("--measurement", "HEX", "or code with this measurement"),
)
@vm_option
@boot_option
@option("--agent", "NAME", "it must be this agent")
@option(
    "--max-age",
    "TIME",
    "it must have attested this recently",
    type=partial(parse_duration, unit_optional=True),
)
@repeated("--connect-to", "HOST:PORT:HOST:PORT", "reroute the URL's host, as in curl", default=[])
@Options(add_proxy_options)
def _service(arguments: argparse.Namespace) -> int:
    url, routes = service_url(arguments.url), [*map(ConnectTo.parse, arguments.connect_to)]
    broker, measurements = _trusted(arguments), _measurements(arguments)
    certificate, now = fetch_certificate(url, routes, chosen_proxy(arguments)), time.time()
    expected = Expected(
        broker=broker,
        simulated=True,  # the verdict says so
        agent=arguments.agent,
        measurements=measurements,
        boot=_boot(arguments, verify_certificate(certificate, broker, now)),
        max_age=arguments.max_age,
    )
    # An address names no service, so the question is then only what answers there.
    service = expected.judge(certificate, None if as_address(url.host) else url.host, now)
    age, is_named = max(0, int(now - service.attested)), url.host in service.names
    if arguments.json:
        derived = {"age": age, "agent_can_read_key": service.agent_can_read_key}
        show_json({"ok": True, **msgspec.to_builtins(service), **derived, "named": is_named})
        return 0
    label = " (SIMULATED)" if service.simulated else ""
    show(f"OK{label}. The attested agent {service.agent} holds the TLS key at {url.origin}.")
    for name, value in _describe(service, age, compared=expected.measurements is not None):
        show(f"  {name:<13}{value}")
    if not is_named:
        show(f"{url.host} is not among its names, so a stock client would refuse this URL.")
    if service.simulated:
        show("SIMULATED: its host can read the key and forge all of this.")
    return 0


def _trusted(arguments: argparse.Namespace) -> BrokerIdentity:
    if not arguments.dev:
        return BrokerIdentity.load(arguments.broker)
    from enclave.dev.home import DevelopmentHome

    if not (folder := DevelopmentHome(state_folder()).broker).is_dir():
        remedy = "Use the ENCLAVE_HOME of the run, or pass --broker."
        raise BadInput(f"There is no development broker in {folder}.", remedy)
    return BrokerIdentity.load(folder / "identity.json")


def _boot(arguments: argparse.Namespace, service: AttestedService) -> dict[str, str]:
    """The digests that it must have booted, which depend on the kind of VM."""
    if service.tee == DEFAULT_TEE:
        if arguments.vm or arguments.boot:
            raise Refused("boot-mismatch", "The service runs under SGX, and not in a VM.")
        return {}
    boot = expected_boot(arguments, service.tee, simulated=service.simulated)
    if not arguments.dev:
        return boot
    from enclave.dev.home import DevelopmentHome

    # The development broker computed what its VMs should boot.
    return DevelopmentHome(state_folder()).recall_boot(service.measurement) | boot


def _measurements(arguments: argparse.Namespace) -> tuple[str, ...] | None:
    if arguments.bundle:
        from enclave.backends.measuring import read_bundle

        return (read_bundle(arguments.bundle).measurement,)
    return None if arguments.measurement is None else read_measurements(arguments.measurement)


def _describe(service: AttestedService, age: int, *, compared: bool) -> list[tuple[str, str]]:
    rating = ", ".join([service.tcb_status, *service.advisories])
    code = "as expected" if compared else "to compare it with your own build, add --bundle"
    claims = {name: value for name, value in service.claims.items() if name != "service_key"}
    return [
        ("measurement", f"{service.measurement} ({code})"),
        ("platform", f"{'SIMULATED ' if service.simulated else ''}{service.tee}, TCB {rating}"),
        *(("", f"{name} {value}") for name, value in claims.items() if value != _UNUSED_PCR),
        ("host", service.host or "no enrolled TPM answered"),
        ("attested", f"{age} s ago, at {_when(service.attested)}"),
        ("valid until", _when(service.expires)),
        ("names", ", ".join(service.names) or "none"),
        ("SPIFFE id", service.spiffe_id),
        ("TLS key", service.key),
        ("", _KEY_HOLDERS[service.key_holder]),
        ("broker", service.broker),
    ]


def _when(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
