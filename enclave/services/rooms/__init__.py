"""The host's side of the clean room. Only a bundle with [exec] imports it."""
