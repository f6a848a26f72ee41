"""Prints the manifest's JSON Schema, for editors."""

import json

from enclave.manifest.keys import MANIFEST

_HEAD = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "enclave.toml"}
print(json.dumps(_HEAD | MANIFEST.schema(), indent=2))
