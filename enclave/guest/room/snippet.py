"""Checks what an agent passes to `run_code`."""

from collections.abc import Mapping

from enclave.contract import rooms


def gathered(code: str, files: Mapping[str, bytes | str]) -> dict[str, bytes]:
    """The script and its files, by name."""
    if not isinstance(code, str) or not isinstance(files, Mapping):
        raise TypeError("run_code takes a script as a str, and files as {name: content}.")
    if len(files) > rooms.MAX_FILES:
        raise ValueError(f"A call takes at most {rooms.MAX_FILES} files. Pass an archive.")
    passed = {rooms.SNIPPET_NAME: code.encode(errors="backslashreplace")}
    for name, content in files.items():
        if not isinstance(name, str) or not isinstance(content, str | bytes | bytearray):
            raise TypeError("A file's name is a str, and its content is bytes or a str.")
        plain = name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))
        if not plain or len(name.encode()) > rooms.MAX_NAME_BYTES:
            raise ValueError(
                f"A file's name is a relative path of at most {rooms.MAX_NAME_BYTES} bytes, "
                "like 'data/a.csv'."
            )
        if any(
            f"{a}/".startswith(f"{b}/") for old in passed for a, b in ((old, name), (name, old))
        ):
            raise ValueError(f"A file's name is {rooms.SNIPPET_NAME}, or another file's folder.")
        passed[name.encode().decode()] = (
            content.encode() if isinstance(content, str) else bytes(content)
        )
    if sum(map(len, passed.values())) > rooms.MAX_INPUT_BYTES:
        raise ValueError(f"The script and its files exceed {rooms.MAX_INPUT_BYTES:,} bytes.")
    return passed
