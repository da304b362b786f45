"""Edits of the residual stream. They are plain values, and nothing is ever attached to a model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

import store
from sbtrace.engine.job_types import Edits
from sbtrace.loading.spec import ModelSpec
from store import InputError
from store.axes import parse_layers
from store.vectors import check_made_for

Vector = np.ndarray | store.Probe | store.Direction


@dataclass(frozen=True, eq=False)
class Add:
    """Add a multiple of a vector to one layer's output, at every token: x + strength·r.

    Args:
        direction: The vector r, as a (dim,) array, a `store.Direction` or a `store.Probe`.
        layer: The block, counted from 0, whose output is changed.
        strength: How many times r to add.
    """

    direction: Vector
    layer: int
    strength: float = 1.0


@dataclass(frozen=True, eq=False)
class Ablate:
    """Remove a direction from the residual stream, at every layer and token: x − (x·r̂)r̂.

    Args:
        direction: The vector r, as a (dim,) array, a `store.Direction` or a `store.Probe`.
        outputs_only: By default the direction is removed from the embeddings and from all that
            attention and the MLPs add to the stream. If true, it is removed from each layer's
            output instead, so that inside a layer the MLP still sees what attention wrote.
    """

    direction: Vector
    outputs_only: bool = False


@dataclass(frozen=True, eq=False)
class Graft:
    """Set one layer's output to a fixed value along a direction: x + (level − x·r̂)r̂.

    Args:
        direction: The vector r, as a (dim,) array, a `store.Direction` or a `store.Probe`.
        layer: The block, counted from 0, whose output is changed at every token.
        level: The value that x·r̂ is given.
    """

    direction: Vector
    layer: int
    level: float


Edit = Add | Ablate | Graft


def compiled(edits: Iterable[Edit], model: ModelSpec) -> Edits:
    """Check the edits against the model, and turn them into plain data for the trace."""
    result: Edits = []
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


def checked(direction: Vector, model: ModelSpec) -> np.ndarray:
    """Return the direction as a float64 vector, or refuse it if it does not fit the model."""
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


def first_layer(edits: Edits) -> int:
    """Return the lowest layer that a run edits, or -1 if it edits the embeddings."""
    return min(site if isinstance(site, int) else -1 for edit in edits for site in edit["sites"])


def ablates_writes(edits: Edits) -> bool:
    """Tell whether a run removes a direction from everything that is added to the stream."""
    return any("writes" in edit["sites"] for edit in edits)


def cannot_ablate(model: ModelSpec, reason: str) -> InputError:
    return InputError(
        f"A direction cannot be fully ablated in {model.source}: {reason}. Ablate its layer "
        "outputs instead, with --edits ablate-outputs or Ablate(..., outputs_only=True)."
    )


def _writes(model: ModelSpec) -> list[str]:
    if not all(model.anatomy["writes"]):
        raise cannot_ablate(model, "its attention and MLP writes cannot be found")
    return ["writes"]
