"""The `--proxy` options, which several commands share."""

import argparse

from attest.net.proxy import EXCEPTIONS_VARIABLE, URL_VARIABLE, Proxy
from enclave.cli.output import say


def add_proxy_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--proxy", metavar="URL", help=f"an HTTP proxy to leave by (default: ${URL_VARIABLE})")
    add(
        "--no-proxy",
        action="append",
        metavar="LIST",
        help=f"names, addresses and ranges to reach directly (default: ${EXCEPTIONS_VARIABLE})",
    )


def chosen_proxy(arguments: argparse.Namespace) -> Proxy | None:
    proxy = Proxy.choose(arguments.proxy, arguments.no_proxy or ())
    if proxy and proxy.userinfo and arguments.proxy:
        say(
            "enclave: warning: others on this machine can read a password in --proxy. "
            f"Put the URL in ${URL_VARIABLE}."
        )
    return proxy
