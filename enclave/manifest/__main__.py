"""Prints the manifest's JSON Schema."""

from enclave.manifest.keys import json_schema

print(json_schema())
