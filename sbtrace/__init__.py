"""Run a language model on prompts, and record its activations and answers as labelled arrays."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from store import InputError

if TYPE_CHECKING:
    from sbtrace.asking.conditions import Condition
    from sbtrace.causal.sweeping import sweep
    from sbtrace.engine.edits import Ablate, Add, Graft, Patch
    from sbtrace.model import Model, load
    from sbtrace.prompts import read_prompts
    from sbtrace.recording.extraction import capture
    from sbtrace.tuning.locking import lock
    from sbtrace.tuning.playing import game
    from sbtrace.tuning.unlocking import unlock

# nnsight adds `.save` to every object, after which anyio cannot define these modules' classes,
# and an HTTP client that imported them late would fail.
if "nnsight" not in sys.modules:
    import_module("anyio.abc").SocketAttribute  # noqa: B018 (anyio.abc imports on first use)
    for _module in ("streams.file", "streams.tls"):
        import_module(f"anyio.{_module}")

__all__ = [
    "Ablate",
    "Add",
    "Condition",
    "Graft",
    "InputError",
    "Model",
    "Patch",
    "capture",
    "game",
    "load",
    "lock",
    "read_prompts",
    "sweep",
    "unlock",
]

_HOMES = {
    "Ablate": "engine.edits",
    "Add": "engine.edits",
    "Condition": "asking.conditions",
    "Graft": "engine.edits",
    "Model": "model",
    "Patch": "engine.edits",
    "capture": "recording.extraction",
    "game": "tuning.playing",
    "load": "model",
    "lock": "tuning.locking",
    "read_prompts": "prompts",
    "sweep": "causal.sweeping",
    "unlock": "tuning.unlocking",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading prompts does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sbtrace' has no attribute {name!r}")
    return getattr(import_module(f"sbtrace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
