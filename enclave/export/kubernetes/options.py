"""The options of `enclave export kubernetes`, checked here so that no mistake waits for a pod."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from attest.base.documents import shown
from attest.base.net.hosts import authority
from attest.base.net.proxy import Proxy
from attest.errors import BadInput
from enclave.backends.measuring import MeasuredBundle
from enclave.export.kubernetes.common import Cluster, object_name, service_host
from enclave.run.addresses import parse_broker_url

MAX_OPTION = 512
MAX_ARGUMENT = 32 * 1024
TPM_RESOURCE = "githedgehog.com/tpmrm"  # what Keylime's k8s-tpm-device-plugin calls /dev/tpmrm0

_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"(?![^/]{{254}}){_LABEL}(?:\.{_LABEL})*"
_IMAGE = (
    r"(?:[A-Za-z0-9.-]+(?::[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?"
)
_SCHEDULE = r"@(?:yearly|monthly|weekly|daily|hourly)|[\w*?,/-]+(?: +[\w*?,/-]+){4}"


def _like(pattern: str, example: str) -> Callable[[str], str]:
    def check(typed: str) -> str:
        text = typed.strip()
        if len(text) > MAX_OPTION or not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{shown(typed)} will not do; write it like {example}")
        return text

    return check


def _argument(typed: str) -> str:
    if len(typed) > MAX_ARGUMENT or re.search("[\ud800-\udfff]", typed):
        raise argparse.ArgumentTypeError(f"give UTF-8 text of up to {MAX_ARGUMENT:,} characters")
    return typed


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of `Cluster`."""
    image = _like(_IMAGE, "registry.example.com/team/name@sha256:HEX")
    namespace = _like(_LABEL, "my-team")

    add = parser.add_argument_group("The agent").add_argument
    add("--image", type=image, metavar="REF", help="where you pushed its image")
    add("--namespace", type=namespace, default="enclave-agents", metavar="NAME")
    add("--broker", action="append", metavar="URL", help="if in another cluster; repeat for more")
    when = _like(_SCHEDULE, '"0 6 * * *"')
    add("--schedule", type=when, metavar="CRON", help="write a CronJob, in UTC, and not a Job")
    add("--job", type=_like(r"\w[\w.-]*", "the id of `broker job create`"), metavar="ID")
    order = _like("[0-9a-fA-F]{32}", "the id of `broker order create`")
    add("--order", type=order, metavar="ID", help="write a Deployment that runs this order")
    add("--max-leases", type=int, metavar="N", help="that order's, for a service with no state")
    add("--arg", action="append", type=_argument, metavar="WORD", help="if it takes host_args")
    add("--volume", action="append", metavar="PATH=CLAIM", help="the claim of a host folder")

    add = parser.add_argument_group("Its nodes").add_argument
    add(
        "--seccomp-profile",
        type=_like(r"(?!.*\.\.)[\w.-]+(?:/[\w.-]+)*", "enclave/seccomp.json"),
        metavar="PATH",
        help="where `export oci`'s seccomp.json lies, below each kubelet's seccomp folder",
    )
    add("--privileged", action="store_true", help="for nodes with no user namespaces for pods")
    gid = _like("[1-9][0-9]{0,8}", "113")
    add("--group", action="append", type=gid, metavar="GID", help="one that owns a device")
    add(
        "--tpm-resource",
        type=_like(rf"{_NAME}/[A-Za-z0-9][\w.-]{{0,62}}", TPM_RESOURCE),
        default=TPM_RESOURCE,
        metavar="NAME",
        help="your device plugin's name for /dev/tpmrm0 (default: %(default)s)",
    )

    add = parser.add_argument_group("The broker").add_argument
    add("--broker-image", type=image, metavar="REF", help="where you pushed its image")
    add("--broker-namespace", type=namespace, default="enclave-broker", metavar="NAME")
    add("--replicas", type=_like("[1-9][0-9]?", "3"), default="3", metavar="N", help="default: 3")
    add("--public-url", metavar="URL", help="as for `broker serve`")
    add("--load-balancer", action="store_true", help="make its Service one")

    add = parser.add_argument_group("Both").add_argument
    add("--proxy", metavar="URL", help="an HTTP proxy to leave by, with no password")
    add("--no-proxy", action="append", metavar="LIST", help="as for `run`")
    add(
        "--proxy-secret",
        type=_like(_NAME, "proxy"),
        metavar="NAME",
        help="a Secret whose `url` is that proxy's, with its password",
    )


def read_options(given: argparse.Namespace, bundle: MeasuredBundle, release: str) -> Cluster:
    """Check the options against each other, and fill in the defaults."""
    if given.schedule and given.job:
        raise BadInput("A job runs once, so it cannot have a schedule.", "Leave one of them out.")
    if given.max_leases is not None and not given.order:
        raise BadInput("--max-leases says what a standing order allows.", "Add --order ID.")
    if given.group and not given.privileged:
        raise BadInput(
            "In a pod's user namespace, no group of the node opens a device.",
            "Add --privileged, or set the devices' modes: docs/how-to/deploy-on-kubernetes.md.",
        )
    if given.seccomp_profile and given.privileged:
        raise BadInput("A privileged container has no seccomp profile.", "Leave one of them out.")
    # A name with no registry would be looked up in a public one, where anyone could have taken it.
    name, public = object_name(bundle.config.agent.name), given.public_url
    values: dict[str, Any] = vars(given) | {
        "image": given.image or f"localhost/{name}:{bundle.measurement[:12]}",
        "broker_image": given.broker_image or f"localhost/enclave-broker:{release}",
        "brokers": tuple(_url(url, "broker") for url in given.broker or ()),
        "args": tuple(given.arg or ()),
        "claims": _claims(given.volume or ()),
        "groups": tuple(map(int, given.group or ())),
        "proxy": _proxy(given),
        "replicas": int(given.replicas),
        "public_url": public and _url(public, "public-url").removesuffix(":443"),
    }
    return Cluster(**{field: values[field] for field in Cluster.__struct_fields__})


def _url(typed: str, option: str) -> str:
    """Written anew, so that nothing but a host and a port reaches an object."""
    return f"https://{authority(*parse_broker_url(typed, option))}"


def _claims(pairs: Iterable[str]) -> dict[str, str]:
    claims: dict[str, str] = {}
    for pair in pairs:
        path, _, claim = pair.partition("=")
        if not path or os.path.normpath(path) in claims or not re.fullmatch(_NAME, claim):
            raise BadInput(
                f"--volume cannot take {shown(pair)}.",
                "Give each folder once, with a PersistentVolumeClaim's name: /data=my-data.",
            )
        claims[os.path.normpath(path)] = claim
    return claims


def _proxy(given: argparse.Namespace) -> Proxy | None:
    """This machine's own proxy says nothing about the cluster's, so no variable is read."""
    if not given.proxy:
        if given.proxy_secret or given.no_proxy:
            raise BadInput("The NetworkPolicy needs the proxy's address.", "Add --proxy URL.")
        return None
    exceptions = [*(given.no_proxy or ()), service_host(given.broker_namespace)]
    proxy = Proxy.choose(given.proxy, exceptions)
    if proxy and proxy.userinfo:
        raise BadInput(
            "The proxy's password would be written into the objects.",
            "Put the whole URL in a Secret, name that with --proxy-secret, and give --proxy "
            "without the user and password.",
        )
    return proxy
