"""How the host's side of the carrier starts. It is so plain because no digest is fixed yet.

After `MAGIC` comes a count, and that many parts, each after its length. The first part is the
bundle's index, whose digest is the measurement. The others are its files, in the index's order.

After that, and from the VM's first byte, there are only frames.
"""

MAGIC = b"enclave-carrier/1\n"
NUMBER_BYTES = 8  # of the count, and of each length

PORT_NAME = "enclave.carrier"  # of the virtio-serial port
TCP_PORT = 7070  # at which a VM that has no such port listens
