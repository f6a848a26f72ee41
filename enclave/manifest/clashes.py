"""Mistakes that no single value shows: entries that are incomplete or contradict each other."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from attest.base.documents import Place, shown
from attest.errors import BadInput
from enclave.base.reserved import check_rule

Entries = Sequence[Mapping[str, Any]]


def check_clashes(values: Mapping[str, Any], top: Place) -> None:
    """Note each such mistake in a manifest's values."""
    agent, folders = values["agent"] or {}, values["files"]
    check_folders(folders, top / "files")
    has_sealed_output = any(each["sealed"] and each["mode"] == "write" for each in folders)
    if agent.get("console") == "sealed" and not has_sealed_output:
        (top / "agent" / "console").fault(
            "A sealed console needs a sealed output to go into.",
            'Add a [[files]] entry with mode = "write" and sealed = true.',
        )
    check_network(values["network"], top / "network")
    _check_secrets(values["secrets"], agent.get("env") or (), top)


def check_folders(folders: Entries, place: Place) -> None:
    """Note folders that overlap, and measured ones that ask to be sealed."""
    _check_apart(folders, "path", place)
    for n, folder in enumerate(folders):
        if folder["sealed"] and folder["mode"] == "measured":
            (place / n / "sealed").fault(
                "A measured folder is in the bundle, which the host can read.",
                'Add mode = "read" or mode = "write".',
            )


def check_network(rules: Entries, place: Place) -> None:
    """Note rules that repeat, or that the gateway cannot serve."""
    usable = [(place / n, rule) for n, rule in enumerate(rules) if rule["host"] and rule["port"]]
    check_unique((at, f"{rule['host']} port {rule['port']}") for at, rule in usable)
    for at, rule in usable:
        if rule["ca_names"] and not rule["ca"] and not (at / "ca").faulty:
            (at / "ca_names").fault("This has no effect without `ca`.", "Add `ca`, or remove it.")
        try:
            check_rule(rule["host"], rule["port"])
        except BadInput as problem:
            (at / "host").fault(problem.cause, problem.remedy)


def _check_secrets(secrets: Entries, variables: Iterable[str], top: Place) -> None:
    place = top / "secrets"
    check_unique((place / n / "name", secret["name"]) for n, secret in enumerate(secrets))
    check_unique(
        [(top / "agent" / "env", name) for name in variables]
        + [(place / n / "env", secret["env"]) for n, secret in enumerate(secrets)]
    )
    _check_apart(secrets, "file", place)
    for n, secret in enumerate(secrets):
        given = [key for key in ("env", "file") if secret[key] or (place / n / key).faulty]
        if len(given) != 1 and not (place / n).faulty:
            (place / n).fault(
                "A secret needs either `env` or `file`, and not both.",
                'Write env = "API_KEY" or file = "/run/secrets/api-key".',
            )


def check_unique(values: Iterable[tuple[Place, Hashable]]) -> None:
    """Note each value that repeats an earlier one."""
    first: dict[Hashable, Place] = {}
    for place, value in values:
        if value is not None and first.setdefault(value, place) is not place:
            place.fault(f"{shown(value)} is already in {first[value].key}.", "Keep one of them.")


def _check_apart(entries: Entries, key: str, place: Place) -> None:
    paths = [(place / n / key, PurePosixPath(e[key])) for n, e in enumerate(entries) if e[key]]
    check_unique((at, str(path)) for at, path in paths)
    places = {path: at for at, path in paths}
    for at, path in paths:
        if outer := next((places[parent] for parent in path.parents if parent in places), None):
            at.fault(f"{shown(str(path))} lies inside {outer.key}.", "Put them side by side.")
