"""A proxy that spends a secret for the holder of a lease, who never sees the secret.

authority      the certificates that a bundle trusts, and that the relay shows       no I/O
screening      whether a request may be forwarded, and in what form                  no I/O
credentials    how each kind of secret gets into a request
access_tokens  the OAuth tokens that the relay gets for itself
local          what the relay answers itself                                         no I/O
minting        the calls that would hand the agent a credential
scrubbing      takes the secret out of a response                                    no I/O
ledger         what the relay needs from the broker: leases, budgets and records
upstream       verified TLS to the one host
choosing       which rule allows a call                                              no I/O
body           a request's body, in pieces or whole
refusals       the status and the response for each refusal
active         a call in progress, and the watch on its lease
admission      judges a call, charges it, and says what follows its traffic
forwarding     sends an admitted call, and passes the response back
websocket      passes messages both ways
server         one call, from end to end
"""
