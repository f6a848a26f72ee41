"""`enclave build`: package an agent as one measured bundle."""

import argparse
import asyncio
import sys
from pathlib import Path

from attest.identity import BrokerIdentity
from enclave.bundle.build import build
from enclave.cli.output import say, show, show_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, help="enclave.toml, or the folder that holds it")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="BUNDLE")
    pinned = parser.add_mutually_exclusive_group(required=True)
    pinned.add_argument(
        "--broker", type=Path, metavar="IDENTITY", help="pin this broker's identity.json"
    )
    pinned.add_argument("--dev", action="store_true", help="pin this machine's development broker")
    parser.add_argument(
        "--locked", action="store_true", help="fail if enclave.lock is missing or out of date"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    manifest, output, locked = arguments.manifest, arguments.output, arguments.locked
    progress = say if sys.stderr.isatty() else None
    if arguments.dev:
        from enclave.dev.building import build_for_development

        building = build_for_development(manifest, output, locked=locked, progress=progress)
    else:
        broker = BrokerIdentity.load(arguments.broker)
        building = build(manifest, output, broker=broker, locked=locked, progress=progress)
    built = asyncio.run(building)

    size = built.path.stat().st_size
    if arguments.json:
        show_json(
            {
                "ok": True,
                "measurement": built.measurement,
                "bundle": str(built.path),
                "bytes": size,
                "agent": built.config.agent.name,
                "simulated": built.config.broker.simulated,
                "warnings": built.warnings,
            }
        )
        return 0
    for warning in built.warnings:
        say(f"enclave: warning: {warning}")
    kind = ", for a simulated broker" if built.config.broker.simulated else ""
    show(f"Built {built.path} ({size / 2**20:.0f} MiB{kind})")
    show(f"Measurement {built.measurement}")
    return 0
