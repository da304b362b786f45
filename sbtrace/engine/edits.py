"""Changes to the residual stream. They are values: nothing is ever attached to a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import store
from sbtrace.model import Model
from store import InputError
from store.axes import parse_layers
from store.vectors import check_made_for

Vector = np.ndarray | store.Probe | store.Direction


@dataclass(frozen=True, eq=False)
class Add:
    """x + strength·r at one layer's output, on every token."""

    direction: Vector
    layer: int
    strength: float = 1.0


@dataclass(frozen=True, eq=False)
class Ablate:
    """x − (x·r̂)r̂, from the embeddings and every attention and MLP write.

    With `outputs_only`, from each layer's output instead, so that inside a layer the MLP still
    sees what attention wrote.
    """

    direction: Vector
    outputs_only: bool = False


@dataclass(frozen=True, eq=False)
class Graft:
    """x + (level − x·r̂)r̂ at one layer's output: every token is set to `level` along r̂."""

    direction: Vector
    layer: int
    level: float


Edit = Add | Ablate | Graft


def compiled(edits: Iterable[Edit], model: Model) -> list[dict[str, Any]]:
    """The edits as plain data for the trace, which applies them in this order.

    Each acts at its `sites` (layers, or "writes"). It adds its `vector` if `level` is None, and
    otherwise sets the component along that unit vector to `level`.
    """
    result = []
    ablated: dict[bool, list[np.ndarray]] = {False: [], True: []}
    sites: list[int] | list[str]
    for edit in edits:
        if not isinstance(edit, Edit):
            raise InputError(f"{edit!r} is not an edit. Give Add, Ablate or Graft.")
        vector, level = checked(edit.direction, model), None
        unit = vector / np.linalg.norm(vector)
        if isinstance(edit, Ablate):
            # Removing one direction would put back part of another, unless they are orthogonal.
            for earlier in ablated[edit.outputs_only]:
                unit = unit - (unit @ earlier) * earlier
            if np.linalg.norm(unit) < 1e-6:
                continue
            vector, level = unit / np.linalg.norm(unit), 0.0
            ablated[edit.outputs_only].append(vector)
            sites = list(range(model.depth)) if edit.outputs_only else _writes(model)
        elif isinstance(edit, Add):
            sites, vector = parse_layers(edit.layer, model.depth), edit.strength * vector
        else:
            sites, vector, level = parse_layers(edit.layer, model.depth), unit, float(edit.level)
        result.append({"sites": sites, "vector": torch.tensor(vector).float(), "level": level})
    return result


def checked(direction: Vector, model: Model) -> np.ndarray:
    if isinstance(direction, store.Probe | store.Direction):
        check_made_for(direction, {"model": model.source, "revision": model.revision}, model.width)
    vector = np.asarray(getattr(direction, "direction", direction), np.float64)
    if vector.shape != (model.width,):
        raise InputError(
            f"The direction has shape {vector.shape}, and {model.source} is {model.width} wide. "
            "Give a vector that was made for this model."
        )
    if not np.isfinite(vector).all() or not vector.any():
        raise InputError("The direction is all zeros, or not finite. Give another.")
    return vector


def first_layer(edits: list[dict[str, Any]]) -> int:
    """The layer whose unedited output a run can start from, or -1 if it edits the embeddings."""
    return min(-1 if site == "writes" else site for edit in edits for site in edit["sites"])


def _writes(model: Model) -> list[str]:
    if not model.anatomy["writes"]:
        raise InputError(
            f"The attention and MLP writes of {model.source} cannot be found. "
            "Ablate its layer outputs instead."
        )
    return ["writes"]
