"""Which kind of TEE the guest names to the broker.

A runner takes a bundle that lacks this file for one whose guest can name SGX alone.
"""

from enclave.contract.messages import Order

DEFAULT_TEE = "sgx"


def tee_of(order: Order) -> str:
    """The runner's word. A false one earns only a refusal, since the evidence must fit it."""
    return str(order.get("tee", DEFAULT_TEE))
