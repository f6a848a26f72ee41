"""Hosts, addresses and HTTP calls, as the manifest, the policy, the gateway and the relay share
them. No I/O."""
