"""Under Gramine, gives an agent's processes one set of writable files, locks, pipes and ports.

Gramine gives each process its own copy of /tmp, of an open file's offset, and of a pipe's TLS
state. Two writers of one pipe would reuse an AES-GCM nonce. So the supervisor keeps every writable
file and every pipe, and each other process asks it, over a connection that is that process's alone.

The C files in `native` are the shim, which runs in every process and turns system calls into such
requests. `server.py` answers them, and `differences.py` lists what still is not as on Linux. This
file is what the two sides agree on: the build passes it to the compiler.
"""

ADDRESS = b"\0enclave-shim"  # an abstract socket, which Gramine encrypts
CONSOLE = "/gramine/console"  # holds stdout and stderr, if the supervisor takes them
TERMINALS = "/dev/pts"
SHARED_MEMORY = "/dev/shm"  # noqa: S108 (in the enclave)
REAL_PATH = "/gramine/real"  # with a path after it, reads as a link to where that leads out to
FIXED_TIME = 946_684_800  # of a file whose time Gramine does not tell, as of those in a bundle

# A request is six numbers (operation, id, a, b, c, length), then `length` bytes. A reply is four
# (result or minus errno, extra, whether a mapping is out of date, length), then `length` bytes.
MAX_PAYLOAD_BYTES = 2**20
PIPE_BYTES = 256 * 1024
BLOCK_BYTES = 32 * 1024  # the unit in which processes exchange a mapping: one of SQLite's regions
ELSEWHERE = -4096  # a result: the path leads out of the shared folders, to the path in the reply

# Each is a function of that name, in the module after which its list is named.
BY_NAME = (
    *("open", "stat", "access", "enter", "mkdir", "mknod", "symlink", "readlink", "locate"),
    *("link", "rename", "rmdir", "unlink", "chmod", "chown", "utime", "truncate", "measured"),
)
BY_DESCRIPTOR = (
    *("release", "read", "write", "pending", "seek", "entries", "resize", "sync", "flags"),
    *("pipe", "socketpair", "shutdown", "await_peer", "is_attached", "control"),
    *("lockable", "lock", "flock", "map", "publish", "fetch", "refresh"),
    *("claim", "refuse", "forked", "reaped", "signalled", "leave", "ping"),
)
NETWORK = ("bind", "listen", "connect", "accept", "name", "linger", "room")
MEASURED = ("verify", "listing")
OPERATIONS = ("join", "attach", *BY_NAME, *BY_DESCRIPTOR, *NETWORK, *MEASURED)
