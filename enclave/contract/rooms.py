"""What the caller, the runner and the room agree on."""

# In the agent's jail. The gateway never gives this address out, nor this port to a wildcard.
ROOMS_ADDRESS = ("127.77.0.0", 7002)

WORK_FOLDER = "/tmp/work"  # noqa: S108 (private to the room)
SNIPPET_NAME = "__snippet__.py"

MAX_INPUT_BYTES = 8 * 2**20  # the snippet and its files
MAX_FILES = 256
MAX_NAME_BYTES = 255
LOOK_AHEAD_BYTES = 16 * 1024  # of output past the cap, so that a secret across it is seen whole
