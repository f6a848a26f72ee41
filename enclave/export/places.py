"""What the images hold, for the objects that run them."""

USER_ID = 65532  # and the group's
COMMAND = "/usr/bin/enclave"
BUNDLE = "/agent.bundle"
HOME = "/var/lib/enclave"  # ENCLAVE_HOME
SCRATCH = "/tmp"  # noqa: S108 (the container's own)
BROKER_PORT = 8443
SECCOMP_FILE = "seccomp.json"
