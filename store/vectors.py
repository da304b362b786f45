"""Fitted vectors, kept as safetensors with their provenance in the header."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from store import ledger
from store.errors import InputError
from store.folder import Address, write_whole


@dataclass(frozen=True, eq=False)
class _Saved:
    """Arrays become tensors, and every other field JSON in the header."""

    def save(self, path: Address) -> None:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        arrays = {k: np.ascontiguousarray(v) for k, v in values.items() if type(v) is np.ndarray}
        header = {
            "kind": type(self).__name__.lower(),
            "format_version": str(ledger.FORMAT),
            "fields": json.dumps({k: v for k, v in values.items() if k not in arrays}),
        }
        write_whole(path, safetensors.numpy.save(arrays, header))

    @classmethod
    def load(cls, path: Address) -> Self:
        kind = cls.__name__.lower()
        header, arrays = read_safetensors(path)
        if header.get("kind") != kind:
            raise InputError(f"{path} is not a saved {kind}. Give a file that --save wrote.")
        try:
            ledger.check_format(int(header["format_version"]), str(path))
            return cls(**arrays, **json.loads(header["fields"]))
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged ({error}). Save it again.") from error


def read_safetensors(path: Address) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    if not Path(path).expanduser().is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            return file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as float32 safetensors ({error}). Save or copy it again."
        ) from error


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(_Saved):
    """A linear read-out of one layer at one position. A positive score means label 1."""

    direction: np.ndarray  # (dim,), in activation space: any standardising is undone
    bias: float
    layer: int
    position: str
    method: str = "logistic"
    label: str = "label"
    source: dict[str, Any] = field(default_factory=dict)  # the attrs of the cube it was fitted on
    fitted_on: list[str] = field(default_factory=list)  # digests of those prompts

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """(..., dim) activations to (...) logits."""
        return np.asarray(activations, np.float64) @ self.direction + self.bias
