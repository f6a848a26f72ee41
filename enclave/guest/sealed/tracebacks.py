"""On a plain console, tracebacks leave out their messages, which name files and quote data."""

import sys
import threading
import traceback
from types import TracebackType

_WITHHELD = '[withheld from the host; console = "sealed" keeps it]'


def withhold_messages() -> None:
    sys.excepthook = _show
    sys.unraisablehook = lambda event: _show(event.exc_type, None, event.exc_traceback)
    threading.excepthook = _show_for_thread


def _show(kind: type[BaseException], _: BaseException | None, trace: TracebackType | None) -> None:
    lines = ["Traceback (most recent call last):\n", *traceback.format_tb(trace)]
    print(*lines, f"{kind.__name__}: {_WITHHELD}", sep="", file=sys.stderr, flush=True)


def _show_for_thread(event: threading.ExceptHookArgs) -> None:
    if event.exc_type is not SystemExit:
        _show(event.exc_type, None, event.exc_traceback)
