"""Hosts, URLs, proxies and HTTP requests, as the manifest, policy, gateway and relay use them."""
