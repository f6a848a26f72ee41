"""Under Gramine, gives an agent's processes one set of writable files and safe pipes.

Gramine gives each process its own copy of /tmp, of an open file's offset, and of a pipe's TLS
state. Two writers of one pipe would reuse an AES-GCM nonce. So the supervisor keeps every writable
file and every pipe, and each other process asks it, over a connection that is that process's alone.

The C files are the shim, which runs in every process and turns system calls into such requests.
`server.py` answers them. This file is what the two agree on: the build passes it to the compiler.
"""

ADDRESS = b"\0enclave-shim"  # an abstract socket, which Gramine encrypts
CONSOLE = "/gramine/console"  # holds stdout and stderr, if the supervisor takes them
MAX_PAYLOAD_BYTES = 2**20

# A request is five numbers (operation, id, a, b, length), then `length` bytes.
# A reply is three (result or minus errno, extra, length), then `length` bytes.
OPERATIONS = (
    *("join", "attach", "release", "claim", "refuse_program", "lose_child", "ping", "pipe"),
    *("open", "stat", "access", "mkdir", "rmdir", "unlink", "rename", "chmod", "truncate"),
    *("read", "write", "pending", "seek", "status", "name", "entries"),
    *("resize", "sync", "set_mode", "allow_locks", "map"),
)

# In each process's private memory. A shared file's stand-in has the file's identity after this.
STAND_IN = "/gramine/memory/shim-"
