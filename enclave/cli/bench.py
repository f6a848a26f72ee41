"""`enclave bench`"""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from attest.base.files import read_limited, write_whole
from attest.base.net.connect_to import ConnectTo
from attest.base.text import printable
from attest.errors import BadInput
from enclave.bench.benchmark import USUAL, Plan, benchmark
from enclave.bench.report import charts, tables
from enclave.bench.results import MEANINGS, Results, check_comparable, load_results, regressions
from enclave.bench.rounds import LEAST_ROUNDS, MAX_ROUNDS, Pace
from enclave.bench.subject import Subject
from enclave.bench.suite import MEASURES, START_UP
from enclave.bench.targets import TARGETS
from enclave.cli.options import named_paths, read_secrets
from enclave.cli.output import agrees, has_terminal, say, show, show_json
from enclave.cli.run.signals import ending_signals
from enclave.dev.secrets import oauth_clients, secret_value
from enclave.manifest import load_manifest

MAX_MARKDOWN_BYTES = 4 * 1024 * 1024
_ROUNDS = {False: 15, True: 7}  # without and with --quick
_QUICK_SECONDS = 12.0  # for each of a quick suite's two launches
_OF_AN_AGENT = ("secret", "mount", "connect_to", "expect", "agent_args")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = (
        f"Measures: {', '.join(MEASURES)}. Targets: {', '.join(TARGETS)}. The exit code is 1 if "
        "a run on one of our backends failed, or --compare found a regression."
    )
    which = parser.add_mutually_exclusive_group().add_argument
    which("manifest", nargs="?", type=Path, metavar="MANIFEST", help="else the built-in suite")
    which("--targets", action="store_true", help="measure the project's speed targets")
    which("--all", action="store_true", help="the built-in suite and the targets")
    which("--only", action="append", metavar="NAME,...", help="these measures or targets alone")
    which("--show", type=Path, metavar="F", help="measure nothing; present saved results")
    add = parser.add_argument
    add("--on", action="append", metavar="NAME,...", help=f"from {', '.join(MEANINGS)}")
    add("--quick", action="store_true", help="small workloads and few rounds")
    add("--rounds", type=int, metavar="N", help=f"from {LEAST_ROUNDS} to {MAX_ROUNDS}")
    add("--sgx-broker", type=Path, metavar="DIR", help="a hardware broker that this host joined")
    add("--compare", type=Path, metavar="OLD.json", help="fail on a significant regression")

    group = parser.add_argument_group
    add = group("with a MANIFEST; words after `--` go to the agent").add_argument
    add("--secret", action="append", metavar="NAME=FILE", help="as for `run --dev`")
    add("--mount", action="append", metavar="PATH=DIR", help="runs write to copies of it")
    add("--connect-to", action="append", metavar="HOST:PORT:HOST:PORT", help="as for `run`")
    add("--expect", metavar="TEXT", help="what a right run prints, if its output varies")
    add("--yes", action="store_true", help="do not ask before running the agent many times")

    add = group("output").add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("-o", "--output", type=Path, metavar="F", help="save that object")
    add("--html", type=Path, metavar="F", help="write a report with charts")
    add("--svg", type=Path, metavar="F", help="write one chart, of start-up")
    add("--markdown", type=Path, metavar="F", help="write the tables, or renew them in a page")


def run(arguments: argparse.Namespace) -> int:
    """Measure, or read saved results. Then present them, and compare them with old ones."""
    plan = _plan(arguments)
    _check_outputs(arguments, plan)
    old = load_results(arguments.compare) if arguments.compare else None
    if arguments.show:
        results = load_results(arguments.show)
    else:
        if old:
            check_comparable(old, plan.agent, arguments.quick)
        if plan.subject:
            _warn(plan, ask=not arguments.yes)
        with ExitStack() as stack:
            _interrupt_only_once(stack)
            results = benchmark(plan, _progress(stack))

    if not arguments.json:
        show(tables.terminal(results))
    _write(arguments, results)
    worse = regressions(old, results) if old else []
    failed = any(r.ours and r.status == "failed" for r in (*results.rows, *results.targets))
    if arguments.json:
        show_json(
            {"ok": not (failed or worse), "regressions": worse, **msgspec.to_builtins(results)}
        )
    elif old:
        show("\n".join(["", *(f"REGRESSION: {each}" for each in worse)]) or "\nNo regression.")
    return 1 if failed or worse else 0


def _plan(arguments: argparse.Namespace) -> Plan:
    rounds, quick = arguments.rounds, arguments.quick
    if rounds is not None and not LEAST_ROUNDS <= rounds <= MAX_ROUNDS:
        raise BadInput(f"--rounds takes a number from {LEAST_ROUNDS} to {MAX_ROUNDS}.")
    if arguments.sgx_broker and not (arguments.sgx_broker / "identity.json").is_file():
        raise BadInput(
            f"{arguments.sgx_broker} is not a broker's folder.",
            "Give the folder that `enclave broker init` made.",
        )
    chosen = _names(arguments.only, "--only", [*MEASURES, *TARGETS])
    subject = _subject(arguments) if arguments.manifest else None
    if not subject and any(getattr(arguments, name) for name in _OF_AN_AGENT):
        raise BadInput(
            "--secret, --mount, --connect-to, --expect and `--` describe your own agent.",
            "Give its MANIFEST too.",
        )
    if not (subject or chosen):
        chosen += () if arguments.targets else MEASURES
        chosen += TARGETS if arguments.targets or arguments.all else ()
    time_limit = _QUICK_SECONDS if quick and not rounds else None
    return Plan(
        subject=subject,
        measures=[name for name in MEASURES if name in chosen],
        targets=[name for name in TARGETS if name in chosen],
        on=_names(arguments.on, "--on", list(MEANINGS)) or USUAL,
        pace=Pace(rounds or _ROUNDS[quick], quick, time_limit),
        sgx_broker=arguments.sgx_broker,
    )


def _subject(arguments: argparse.Namespace) -> Subject:
    """The user's agent. A secret that is not given comes from its variable."""
    secrets = read_secrets(arguments.secret)
    mounts = named_paths(arguments.mount, "--mount", "PATH=DIR")
    manifest = load_manifest(arguments.manifest)
    _require_declared("secret", secrets, [secret.name for secret in manifest.secrets])
    folders = {**manifest.host_folders, **{os.path.normpath(p): d for p, d in mounts.items()}}
    modes = {folder.path: folder.mode for folder in manifest.files if folder.mode != "measured"}
    _require_declared("read or write folder", folders, modes)
    for target, mode in modes.items():
        source = folders.get(target)
        if not (source and (source.is_dir() or (mode == "write" and not source.exists()))):
            remedy = f"Add --mount {shlex.quote(target)}=DIR."
            raise BadInput(f"{target} has no folder on this host.", remedy)
    if arguments.agent_args and not manifest.agent.host_args:
        remedy = "Set `host_args = true` in it."
        raise BadInput("The manifest admits no arguments from the host.", remedy)
    for route in arguments.connect_to or ():
        ConnectTo.parse(route)
    return Subject(
        manifest,
        {each.name: secret_value(each, secrets.get(each.name)) for each in manifest.secrets},
        mounts={target: source.resolve() for target, source in folders.items()},
        connect_to=arguments.connect_to or (),
        args=arguments.agent_args,
        expect=None if arguments.expect is None else os.fsencode(arguments.expect),
        varies=arguments.expect is not None,
    )


def _require_declared(kind: str, given: Iterable[str], declared: Collection[str]) -> None:
    if unknown := sorted(set(given) - set(declared)):
        raise BadInput(
            f"The manifest declares no {kind} {', '.join(unknown)}.",
            f"It declares: {', '.join(declared) or 'none'}.",
        )


def _names(lists: Sequence[str] | None, flag: str, known: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for words in lists or () for name in words.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise BadInput(f"{flag} does not know {unknown[0]!r}.", f"Choose from: {', '.join(known)}.")
    return names


def _check_outputs(arguments: argparse.Namespace, plan: Plan) -> None:
    """Refuse an unusable output now, and not after minutes of measuring."""
    for path in filter(None, (arguments.output, arguments.html, arguments.svg, arguments.markdown)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise BadInput(
                f"Cannot write {path}.", "Name a file in a folder that you can write to."
            )
    if arguments.svg and not (plan.subject or START_UP in plan.measures):
        raise BadInput("--svg draws start-up.", "Measure it too, with --all or --only start-up.")
    if arguments.markdown:
        _markdown_page(arguments.markdown, "")


def _markdown_page(path: Path, block: str) -> bytes:
    if not path.exists():
        return f"{block}\n".encode()
    old = read_limited(path, MAX_MARKDOWN_BYTES, "a Markdown page").decode(errors="surrogateescape")
    before, _, rest = old.partition(tables.BEGIN)
    _, found, after = rest.partition(tables.END)
    if not found:
        raise BadInput(
            "The Markdown file has no place for the figures.",
            f"Put the lines {tables.BEGIN} and {tables.END} in it, or name a new file.",
        )
    return (before + block + after).encode(errors="surrogateescape")


def _write(arguments: argparse.Namespace, results: Results) -> None:
    if arguments.output:
        write_whole(arguments.output, msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if arguments.html:
        write_whole(arguments.html, charts.page(results).encode())
    if page := arguments.markdown:
        write_whole(page, _markdown_page(page, tables.markdown(results)))
    if arguments.svg:
        write_whole(arguments.svg, charts.headline(results).encode())


def _warn(plan: Plan, ask: bool) -> None:
    runs = len(set(plan.on)) * (plan.pace.rounds + 1) + 1
    if plan.subject and oauth_clients(plan.subject.manifest.secrets):
        runs += 1  # to see how it uses that secret
    say(
        f"enclave: {plan.agent} will run up to {runs} times, with its real secrets. All that it "
        "sends or spends, it will send or spend each time.\n"
        "Outside our backends nothing keeps it to its manifest, and native runs are not confined."
    )
    if ask and has_terminal() and not agrees("Go on?"):
        raise BadInput("Nothing was run.", "--on and --rounds make for fewer runs.")


def _interrupt_only_once(stack: ExitStack) -> None:
    """The first signal ends the benchmark. Later ones would interrupt its clean-up."""
    handled = ending_signals()

    def interrupt(*_: object) -> None:
        for number in handled:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in handled:
        stack.callback(signal.signal, number, signal.signal(number, interrupt))


def _progress(stack: ExitStack) -> Callable[[str], None]:
    """One line that changes on a terminal, and elsewhere a line for each new subject."""
    seen = set()

    def overwrite(words: str) -> None:
        print(f"\r{printable(words)}\x1b[K", end="", file=sys.stderr, flush=True)

    def append(words: str) -> None:
        if (subject := words.partition(":")[0]) not in seen:
            seen.add(subject)
            say(f"enclave: {subject}")

    if not sys.stderr.isatty():
        return append
    stack.callback(overwrite, "")
    return overwrite
