"""From saved bytes to text, and from anyone's text to what is safe to show."""

import re

from attest.errors import BadInput


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or what a byte-order mark names. `errors` is as for `bytes.decode`."""
    import webencodings  # most runs decode no file

    return str(webencodings.decode(data, webencodings.UTF8, errors=errors)[0])


def as_text(data: bytes, source: str) -> str:
    """The text of a file, with plain line ends. `source` begins the error."""
    try:
        text = re.sub(r"\r\n?", "\n", decode(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not UTF-8 text.", "Save it as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{source} is not UTF-8 text.", "Save it as UTF-8.")
    return text


def printable(text: str) -> str:
    """Escape all that a terminal would act on rather than show, except for line breaks."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )
