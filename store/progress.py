"""Show the progress of long work on standard error, when the caller has asked for that.

A terminal gets bars. A redirected log, which cannot be redrawn, gets a line now and then.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, Task

T = TypeVar("T")

LINE_EVERY = 30.0  # seconds


class _Display:
    """The work under way. It takes over standard error only while there is some."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        redraws = console.is_interactive or console.is_jupyter
        self.bars = Progress(
            console=console, transient=True, redirect_stdout=False, disable=not redraws
        )

    def write_lines(self, until: threading.Event) -> None:
        while not until.wait(LINE_EVERY):
            if tasks := self.bars.tasks:
                print("; ".join(map(_described, tasks)), file=sys.stderr, flush=True)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def showing(progress: bool) -> Iterator[None]:
    """If `progress` is true, show all that is `tracked` within this."""
    with ExitStack() as stack:
        if progress and not _display.get():
            display, ended = _Display(), threading.Event()
            stack.callback(_display.reset, _display.set(display))
            stack.callback(ended.set)
            if display.bars.disable:
                threading.Thread(target=display.write_lines, args=[ended], daemon=True).start()
            else:
                stack.callback(display.bars.stop)
        yield


def tracked(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yield `steps`, and count each as done once the next is asked for."""
    if not (display := _display.get()):
        yield from steps
        return
    bars = display.bars
    task = bars.add_task(title, total=total)
    bars.start()
    try:
        for step in steps:
            yield step
            bars.advance(task)
    finally:
        bars.remove_task(task)
        if not bars.tasks and not bars.disable:
            bars.stop()


def _described(task: Task) -> str:
    done, total, seconds = int(task.completed), int(task.total or 0), task.elapsed or 0.0
    line = f"{task.description}: {done:,} of {total:,}"
    if not done:
        return f"{line}, after {timedelta(seconds=round(seconds))}"
    left = timedelta(seconds=round(seconds / done * (total - done)))
    return f"{line}, {60 * done / seconds:.3g} a minute, {left} left"
