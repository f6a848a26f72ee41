"""Runs in the virtual machine: takes scripts from a virtio port, and returns their results."""

import json
import subprocess

with open("/dev/virtio-ports/commands", "r+b", buffering=0) as port:
    answers = open(port.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
    print(json.dumps("ready"), file=answers)
    for line in port:
        user, script = json.loads(line)
        command = ["runuser", "--login", user, "--shell", "/bin/bash", "-c", f"set -e\n{script}"]
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=answers)
