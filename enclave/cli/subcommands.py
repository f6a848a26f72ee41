"""Decorators that declare a subcommand and its options above the function that runs it."""

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

_Function = Callable[..., Any]
_OPTIONS: defaultdict[_Function, list["Options"]] = defaultdict(list)


class Options(msgspec.Struct, frozen=True):
    """A decorator, below `command`, for whatever `add_to` adds to a parser."""

    add_to: Callable[[Any], object]

    def __call__(self, function: _Function) -> _Function:
        _OPTIONS[function].insert(0, self)  # decorators apply from the bottom up
        return function


class Command(msgspec.Struct, frozen=True):
    """What `command` makes of a function."""

    name: str
    summary: str
    function: _Function
    epilog: str | None

    def add_parser(self, parsers: Any) -> Any:
        """Add it to argparse's subparsers, by the last word of its name, with no options yet."""
        about = {"help": self.summary, "description": self.summary, "epilog": self.epilog}
        return parsers.add_parser(self.name.split()[-1], allow_abbrev=False, **about)

    def add_options(self, parser: Any) -> None:
        for options in _OPTIONS[self.function]:
            options.add_to(parser)


def command(name: str, summary: str, epilog: str | None = None) -> Callable[[_Function], Command]:
    """Declare a subcommand. The help lists a module's in the order of their definition."""
    return lambda function: Command(name, summary, function, epilog)


def commands_in(package: str, modules: Iterable[str]) -> Iterator[Command]:
    """The subcommands that these modules declare."""
    for name in modules:
        module = importlib.import_module(f"{package}.{name}")
        yield from (each for each in vars(module).values() if isinstance(each, Command))


def option(names: str, metavar: str | None, about: str | None = None, **rest: Any) -> Options:
    """An option, such as "-o --output", or a positional argument. `rest` goes to argparse."""
    rest |= {"metavar": metavar, "help": about}
    return Options(lambda parser: parser.add_argument(*names.split(), **rest))


def file_option(names: str, about: str | None = None, **rest: Any) -> Options:
    """An `option` whose value is a file's path."""
    return option(names, "FILE", about, type=Path, **rest)


def repeated(names: str, metavar: str, about: str, **rest: Any) -> Options:
    """An `option` that may be given several times."""
    return option(names, metavar, about, action="append", **rest)


def flag(name: str, about: str, **rest: Any) -> Options:
    """An option that takes no value."""
    rest |= {"action": "store_true", "help": about}
    return Options(lambda parser: parser.add_argument(name, **rest))


def one_of(*choices: Options, required: bool = False) -> Options:
    """Options that exclude each other."""

    def add_to(parser: Any) -> None:
        group = parser.add_mutually_exclusive_group(required=required)
        for choice in choices:
            choice.add_to(group)

    return Options(add_to)
