"""A proxy that spends a secret for the holder of a lease, who never sees the secret.

authority    the certificates that a bundle trusts, and that the relay shows     no I/O
screening    whether a request may be forwarded, and in what form                no I/O
credentials  how each kind of secret gets into a request
scrubbing    takes the secret out of a response                                  no I/O
ledger       what the relay needs from the broker: leases, budgets and records
upstream     verified TLS to the one host
server       one call, from end to end
"""
