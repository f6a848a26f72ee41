"""Spends a secret for the holder of a lease, who never sees it. docs/relay.md describes it.

authority   the certificates that a bundle trusts, and that the relay shows     no I/O
screening   whether a request may go on, and in what form                       no I/O
scrubbing   takes the key out of a response                                     no I/O
ledger      lease, budgets and audit, in the broker's store
upstream    verified TLS to the one host
server      one call, from end to end
"""
