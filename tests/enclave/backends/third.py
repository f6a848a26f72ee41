"""A third backend. Run as a module, this is the `enclave` command with its row in the table."""

import hashlib
import os
import sys

import msgspec

from attest.errors import Unavailable
from enclave.backends import BACKENDS, Row
from enclave.backends.seam import Measurement, Packager
from enclave.backends.sim import Sim
from enclave.base.checks import Check
from enclave.bundle import index
from enclave.cli.main import main

FIRMWARE = "/enclave/firmware"


def measure(entries):
    return Measurement(hashlib.sha256(b"third" + index.encode_index(entries)).hexdigest())


class ThirdPackager(Packager):
    components = ({"type": "firmware", "bom-ref": "third", "name": "third"},)

    def fill(self, layer, below, config, roots):
        layer.add(FIRMWARE, b"version 3")
        return measure(entry for each in (*below, layer) for entry in each.summary.entries)


class Third(Sim):
    def packager(self, manifest, signing):
        return ThirdPackager()

    def measure(self, config, entries, files):
        return measure(entries)

    def measure_staged(self, bundle):
        return measure(bundle.measured()[0])

    def describe(self, config, measured):
        return {"Firmware": [FIRMWARE]}

    def checks(self):
        present = "THIRD_DEVICE" in os.environ
        return {"The third backend": [Check("third device", present, "THIRD_DEVICE")]}

    def require(self, *, simulated_broker):
        if "THIRD_DEVICE" not in os.environ:
            raise Unavailable("The third device is missing.", "Set THIRD_DEVICE.")

    def launch(self, bundle, measured):
        return msgspec.structs.replace(super().launch(bundle, measured), protection="a third kind")


if __name__ == "__main__":
    BACKENDS["third"] = Row(__name__, "Third", lambda bundle: bundle.holds(FIRMWARE))
    sys.exit(main())
