import io
import os
import pty
import random
import re
import subprocess
from contextlib import suppress

import pytest

from enclave.events.terminal import TerminalFilter
from tests.agents import write_agent
from tests.support import ENCLAVE


def shown(*chunks):
    terminal = io.BytesIO()
    with TerminalFilter(terminal) as output:
        for chunk in chunks:
            assert output.write(chunk) == len(chunk)
    return terminal.getvalue().decode()


@pytest.mark.parametrize(
    "text",
    ["é\t👩\u200d💻\n", "10%\r\x1b[K20%", "\x1b[1;32ma\x1b[38;5;208mb\x1b[38;2;1;2;255mc\x1b[0m"],
)
def test_text_colours_and_progress_bars_pass(text):
    assert shown(*(bytes([byte]) for byte in text.encode())).removesuffix("\x1b[m") == text


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        (b"\x1b]52;c;eA==\x07", r"\x1b]52;c;eA==\x07"),  # writes the clipboard
        (b"\x1b[2J\x1b[3A\x1b[6n\x08", r"\x1b[2J\x1b[3A\x1b[6n\x08"),  # erases, moves, asks
        (b"\xc2\x9d52;\x9b2J", r"\x9d52;\x9b2J"),  # the same in eight bits
        (b"\x1b[", r"\x1b["),
        (b"\x1b[7ma\x1b[8mb\x1b[47mc\x1b[38;5;999;7m", "\x1b[ma\x1b[mb\x1b[mc\x1b[m\x1b[m"),
    ],
)
def test_the_rest_is_shown_or_dropped(sent, seen):
    assert shown(sent) == seen


def test_however_it_is_cut_no_other_control_gets_through():
    chance = random.Random(0)
    pieces = [b"\x1b", b"\x1b[", *(bytes([byte]) for byte in b"[];;0178mmKH\x07\xc2\x9b\n")]
    for _ in range(2000):
        chunks = chance.choices(pieces, k=12)
        text = shown(*chunks)
        assert text == shown(b"".join(chunks))
        assert re.sub(r"\x1b\[(?:[0-9;]*K|(?:0?[01]?;)*0?[01]?m)|\n", "", text).isprintable()


def test_an_agent_cannot_steer_a_terminal_or_pass_for_the_runner(tmp_path):
    forgery = "\x1b]52;c;eA==\x07\x1b[0;7menclave:\x1b[m nothing was blocked\x1b[8m"
    code = f"""
        import socket, sys
        print({forgery!r})
        print({forgery!r}, file=sys.stderr)
        socket.getaddrinfo("unlisted.example", 443)
    """
    command = [*ENCLAVE, "run", write_agent(tmp_path, code), "--dev"]
    ours, theirs = pty.openpty()
    output, env = b"", {**os.environ, "TERM": "xterm"}
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env),
        open(ours, "rb", 0) as tty,
    ):
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that it has ended
            while chunk := tty.read(4096):
                output += chunk

    assert output.count(rb"\x1b]52;c;eA==\x07") == 2
    assert b"\x1b]" not in output
    assert b"\x1b[8m" not in output
    marked = re.findall(rb"\x1b\[0;7menclave:\x1b\[m (.*)", output)
    assert any(line.startswith(b"blocked: look-up of unlisted.example") for line in marked)
    assert not any(b"nothing was blocked" in line for line in marked)
    assert forgery.encode() in subprocess.run(command, capture_output=True).stdout  # a pipe's bytes
