"""`enclave.build`: a bundle for the owner's broker, or for the development one."""

import os
from collections.abc import Callable
from pathlib import Path

from attest.errors import BadInput
from attest.identity import BrokerIdentity
from enclave.backends.gramine import sigstruct
from enclave.builder.build import Built
from enclave.builder.build import build as build_bundle
from enclave.dev.building import build_for_development

PathLike = str | os.PathLike[str]


async def build(
    manifest: PathLike,
    output: PathLike,
    *,
    broker: PathLike | None = None,
    dev: bool = False,
    gramine: bool = False,
    signing_key: PathLike | None = None,
    signature: PathLike | None = None,
    public_key: PathLike | None = None,
    locked: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Built:
    """Package an agent. `broker` is the path of the identity.json to pin.

    With `gramine`, the enclave is signed with `signing_key`, or takes the `signature` that
    `public_key`'s holder made of an earlier build's `signing_request`, or gets a throwaway key.
    """
    if dev == (broker is not None):
        raise BadInput(
            "A bundle pins exactly one broker.",
            "Give --dev, or --broker identity.json (dev=True, or broker=PATH).",
        )
    signer = _given_signer(signing_key, signature, public_key)
    if signer and not gramine:
        raise BadInput("Only an enclave for Gramine is signed.", "Add --gramine (gramine=True).")
    paths = Path(manifest), Path(output)
    if broker is None:
        return await build_for_development(
            *paths, gramine=gramine, signer=signer, locked=locked, progress=progress
        )
    if gramine:
        signer = signer or sigstruct.throwaway_signer
    identity = BrokerIdentity.load(Path(broker))
    return await build_bundle(
        *paths, broker=identity, signer=signer, locked=locked, progress=progress
    )


def _given_signer(
    key: PathLike | None, signature: PathLike | None, public_key: PathLike | None
) -> sigstruct.Signer | None:
    if signature is None and public_key is None:
        return None if key is None else sigstruct.key_signer(Path(key))
    if signature is None or public_key is None or key is not None:
        raise BadInput(
            "An enclave has one signature.",
            "Give either --signing-key, or --signature with --public-key.",
        )
    return sigstruct.external_signer(Path(signature), Path(public_key))
