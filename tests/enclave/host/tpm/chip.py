"""swtpm behind a character device, which is as slow to quote as a real chip."""

import os
import socket
import threading
import time
import tty
from contextlib import ExitStack, suppress

_QUOTE = (0x158).to_bytes(4)


class Chip:
    """Every `device()` is one program's way to the TPM, which takes one command at a time."""

    def __init__(self, tpm, quote_seconds=0.0):
        self._socket, self._delay = tpm.tcti.partition("=")[2], quote_seconds
        self._busy, self._held = threading.Lock(), ExitStack()
        self.quotes = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._held.close()

    def device(self):
        """A path that one program at a time may open, as `/dev/tpm0`."""
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        self._held.callback(os.close, theirs)
        threading.Thread(target=self._serve, args=[open(ours, "r+b", 0)], daemon=True).start()  # noqa: SIM115
        return os.ttyname(theirs)

    def tcti(self, folder):
        """An address that any number of programs may use at once, as `/dev/tpmrm0`."""
        listener = self._held.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{folder}/tpm")
        listener.listen(64)
        os.symlink(f"{self._socket}.ctrl", f"{folder}/tpm.ctrl")
        self._held.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return f"swtpm:path={folder}/tpm"

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    stream = connection.makefile("rwb", 0)
                threading.Thread(target=self._serve, args=[stream], daemon=True).start()

    def _serve(self, stream):
        with stream, suppress(OSError, EOFError):
            while command := _message(stream):
                with self._busy, socket.socket(socket.AF_UNIX) as tpm:
                    if command[6:10] == _QUOTE:
                        self.quotes += 1
                        time.sleep(self._delay)
                    tpm.connect(self._socket)
                    tpm.sendall(command)
                    with tpm.makefile("rb", 0) as replies:
                        reply = _message(replies)
                stream.write(reply)


def _message(stream):
    data = b""
    while missing := (int.from_bytes(data[2:6]) if len(data) >= 6 else 6) - len(data):
        if not (more := stream.read(missing)):
            raise EOFError
        data += more
    return data
