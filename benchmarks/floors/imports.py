"""Notes the libraries that a command imports, and imports them again with nothing of ours.

    imports.py record FILE PROGRAM WORD...
    imports.py replay FILE SOCKET

It is a script, and imports next to nothing for itself. Each line of FILE is a
process, `runner` or `broker`, and then a module or one of the marks `+fork` and `+launch`.
"""

import _frozen_importlib
import gc
import os
import sys

_OURS = ("attest", "enclave", "sim")


def _record(file: str, *command: str) -> None:
    runner, load = os.getpid(), _frozen_importlib._load_unlocked
    marks = {"os.fork": "+fork", "subprocess.Popen": "+launch"}  # the jail comes before swtpm

    def note(word: str) -> None:
        with open(file, "a") as lines:  # at once, since neither process exits normally
            print("runner" if os.getpid() == runner else "broker", word, file=lines)

    def noting_load(spec: "_frozen_importlib.ModuleSpec") -> object:
        if spec.name.partition(".")[0] not in _OURS:
            note(spec.name)
        return load(spec)

    # Not a finder, which would also see the packages that the command only locates.
    _frozen_importlib._load_unlocked = noting_load
    sys.addaudithook(lambda event, _: event in marks and note(marks.pop(event)))
    sys.argv[:] = command
    from enclave.cli.main import main

    sys.exit(main())


def _replay(file: str, address: str) -> None:
    """Connecting asks for the launch, and a byte for the rest.

    A byte comes back after the launch, with the agent's first output, and at the end.
    """
    import _socket

    gc.disable()
    os.environ["SSL_CERT_FILE"] = os.devnull  # as in enclave.dev.process
    with open(file) as lines:
        steps = [line.split() for line in lines]
    channel = _socket.socket(_socket.AF_UNIX)
    imported, importing = os.pipe()
    for word in (word for who, word in steps if who == "runner"):
        if word == "+launch":
            channel.connect(address)
            channel.recv(1)
        elif word != "+fork":
            __import__(word)
        elif not os.fork():
            for name in (name for who, name in steps if who == "broker"):
                __import__(name)
            os.close(importing)
            os._exit(0)
    os.close(importing)
    os.read(imported, 1)
    channel.send(b"!")
    os.write(1, channel.recv(1))
    os._exit(0 if channel.recv(1) else 1)


if __name__ == "__main__":
    {"record": _record, "replay": _replay}[sys.argv[1]](*sys.argv[2:])
