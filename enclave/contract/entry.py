"""What each form of a bundle's `entry` means."""


def python_words(entry: str) -> list[str]:
    """The arguments with which plain Python would run it."""
    if entry.endswith(".py") or entry.startswith("/"):
        return [entry]
    module, _, function = entry.partition(":")
    if not function:
        return ["-m", module]
    name = function.partition(".")[0]
    return ["-c", f"from {module} import {name}; raise SystemExit({function}())"]
