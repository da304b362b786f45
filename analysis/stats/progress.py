"""Show progress bars for long fits, when the caller has asked for them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


@contextmanager
def showing(progress: bool) -> Iterator[None]:
    """Make `tracked` draw its bars on standard error, if `progress` is true."""
    if not progress:
        yield
        return
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bars:
        token = _bars.set(bars)
        try:
            yield
        finally:
            _bars.reset(token)


def tracked(steps: Iterable[T], total: int, title: str, *, keep: bool = False) -> Iterator[T]:
    """Yield `steps` under a bar, which disappears at the end unless `keep` is true."""
    bars = _bars.get()
    if bars is None:
        yield from steps
        return
    bar = bars.add_task(title, total=total)
    try:
        for step in steps:
            bars.advance(bar)
            yield step
    finally:
        if not keep:
            bars.remove_task(bar)
