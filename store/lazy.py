"""Import a package's public names on first use, so that `--help` does not wait for libraries."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. `homes` maps each name to its module, or to MODULE:NAME."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home, _, attribute = homes[name].partition(":")
        module = import_module(f"{package}.{home}")
        return module if home == name else getattr(module, attribute or name)

    return find
