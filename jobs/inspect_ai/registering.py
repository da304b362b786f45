"""What the scorer and the scanner both need in order to be found and created by Inspect."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from jobs.inspect_ai.monitor import Monitor

F = TypeVar("F", bound=Callable[..., Any])

# Inspect loads the entry point whose name stands before the slash.
NAME = "sbtrace/sbtrace_probe"

Address = str | PathLike[str]


def unprefixed(factory: F) -> F:
    """Have Inspect register a function under exactly the name that it is given.

    Inspect would put the function's top-level package, `jobs`, in front. It does not do so for a
    function whose module it cannot find.
    """
    factory.__module__ = "sbtrace's plugin"
    return factory


def monitor_for(detector: Address, model: Address, options: dict[str, Any]) -> "Monitor":
    """Check the arguments now, so that an evaluation with a wrong probe never starts."""
    from jobs.inspect_ai.monitor import Monitor
    from jobs.inspect_ai.settings import Settings
    from store import InputError

    try:
        return Monitor(Settings.of(detector, model, options))
    except InputError as error:
        # `inspect score` would take a ValueError to mean that there is no such scorer, and hide it.
        raise RuntimeError(f"sbtrace_probe: {error}") from None
