"""Read the arguments that the scorer and the scanner take."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from store import InputError
from store.disk.folder import Address

_LOADING = ("dtype", "quantize", "device_map", "max_memory", "adapter", "revision")


@dataclass(frozen=True)
class Settings:
    """The arguments of `sbtrace_probe`. Those that go to `sbtrace.load` are in `loading`."""

    detector: str
    model: str
    loading: dict[str, Any] = field(default_factory=dict)
    parts: str | list[str] | None = None
    layer: int | None = None
    alignment: str | None = None
    raw: bool = False
    think: bool = False
    batch_tokens: int | None = None
    share: bool = True

    @classmethod
    def of(cls, detector: Address, model: Address, options: dict[str, Any]) -> "Settings":
        known = [*(one.name for one in fields(cls)[3:]), *_LOADING]
        if unknown := sorted(options.keys() - known):
            raise InputError(f"There is no option {unknown[0]!r}. Choose from {', '.join(known)}.")
        for name in options.keys() & {"raw", "think", "share"}:
            if not isinstance(options[name], bool):
                raise InputError(f"{name} is {options[name]!r}. Give true or false.")
        loading = {name: value for name, value in options.items() if name in _LOADING}
        if isinstance(loading.get("max_memory"), list):  # Inspect splits an argument at its commas.
            loading["max_memory"] = ",".join(loading["max_memory"])
        rest = {name: value for name, value in options.items() if name not in _LOADING}
        return cls(os.fspath(detector), os.fspath(model), loading, **rest)
