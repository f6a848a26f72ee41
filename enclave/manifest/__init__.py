"""`enclave.toml`: what an agent is, and what it may do."""

from enclave.manifest.load import MANIFEST_NAME, Manifest, load_manifest

__all__ = ["MANIFEST_NAME", "Manifest", "load_manifest"]
