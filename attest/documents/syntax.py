"""From a file's bytes to TOML's values."""

import re
import tomllib
from pathlib import Path
from typing import Any

from attest.errors import BadInput
from attest.files import decode_saved, read_limited


def load_toml(path: Path, limit: int, what: str) -> dict[str, Any]:
    return parse_toml(read_limited(path, limit, what), path)


def parse_toml(data: bytes, source: Path | str) -> dict[str, Any]:
    """Accept UTF-8 with or without a BOM, UTF-16 with one, and any kind of line end."""
    try:
        content = re.sub(r"\r\n?", "\n", decode_saved(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not UTF-8 text.", "Save it as UTF-8.") from None
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(
            f"{source} is not valid TOML: {error}.", _syntax_remedy(str(error), content)
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(
            f"{source} holds a value that is too long or too deeply nested.",
            "Check that this is the right file.",
        ) from None


def _syntax_remedy(message: str, content: str) -> str:
    # The line itself is not repeated: it might hold a secret that was pasted by mistake.
    position = re.search(r"at line (\d+)", message)
    line = content.split("\n")[int(position[1]) - 1 if position else -1]
    if "\0" in content:
        return "Save it as UTF-8."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return 'That line has curly quotes. Use straight ones: ".'
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return "That line has an invisible or no-break space. Type it again."
    if line.startswith("```"):
        return "Remove the Markdown fences (```) from around it."
    if "twice" in message or "overwrite" in message:
        return "Give each key once. A section that repeats takes double brackets: [[name]]."
    if "\\" in line:
        return "Separate folders with /, or put text that has backslashes in 'single quotes'."
    return 'Each line is [section] or key = value, with text in double quotes: time = "10m".'
