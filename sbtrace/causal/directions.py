"""Choose the directions of a sweep, and list the runs that try each of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import store
from sbtrace.engine.edits import Ablate, Add, Edit, Graft, checked
from sbtrace.model import Model
from sbtrace.options import SweepOptions
from sbtrace.recording.mismatches import check_vector
from sbtrace.recording.recipe import Recipe
from store import InputError
from store.axes import split
from store.disk.folder import Address
from store.vectors import read_vector

TASK = "task"
EDITS = ("add", "ablate", "ablate-outputs", "graft")

Fitted = store.Probe | store.Direction
Given = Address | np.ndarray | Fitted
Directions = Given | Iterable[Given] | Mapping[str, Given]


def parse_edits(options: SweepOptions) -> list[str]:
    edits = list(dict.fromkeys(split(options.edits)))
    if not edits or set(edits) - {*EDITS, "patch"}:
        raise InputError(f"`edits=` cannot be {edits}. Choose from {', '.join(EDITS)}, patch.")
    if "patch" in edits and (len(edits) > 1 or "directions" in options.changed()):
        raise InputError(
            'Patching uses no direction, so it is a sweep of its own. Give `edits="patch"` alone, '
            "without `directions=`."
        )
    return edits


def parse_strengths(spec: str | Iterable[float]) -> list[float]:
    """Sort the strengths, additions first. Drop 0, which is every sweep's unedited run."""
    try:
        strengths = sorted(set(map(float, split(spec))) - {0}, key=lambda c: (c < 0, abs(c)))
    except ValueError:
        strengths = []
    if not strengths or not np.isfinite(strengths).all():
        raise InputError(f"`strengths=` cannot be {spec!r}. Give numbers other than 0, like 1,2.")
    return strengths


def named_directions(spec: Directions) -> dict[str, Fitted | None]:
    """Read and name each direction. The task direction is None, as it has yet to be fitted."""
    if isinstance(spec, torch.Tensor):
        spec = spec.detach().float().cpu().numpy()
    if isinstance(spec, Mapping):
        pairs = list(spec.items())
    else:
        parts = (
            [spec] if isinstance(spec, np.ndarray | str) or not isinstance(spec, Iterable) else spec
        )
        words = [
            w
            for p in parts
            for w in (split(p) if isinstance(p, str) and not Path(p).exists() else [p])
        ]
        pairs = [
            (Path(w).stem if isinstance(w, str | Path) else f"vector-{n}", w)
            for n, w in enumerate(words, 1)
        ]
    found: dict[str, Fitted | None] = {}
    for name, given in pairs:
        task = isinstance(given, str) and given == TASK
        if name in found or name == "none" or name.startswith("random-") or task != (name == TASK):
            raise InputError(f"The name {name!r} is taken by another direction. Rename its file.")
        found[name] = None if task else given if isinstance(given, Fitted) else read_vector(given)
    if not found:
        raise InputError("No direction was named. Give `directions='task'`, or a file.")
    return found


def check_directions(
    given: dict[str, Fitted | None], site: str, model: Model, recipe: Recipe
) -> list[str]:
    """Refuse the directions that do not fit this model, and name the options that were needed."""
    allowed = []
    for vector in filter(None, given.values()):
        checked(vector, model)
        allowed += check_vector(vector, site, model, recipe)
    return allowed


def make_runs(
    directions: dict[str, Fitted | None],
    edits: list[str],
    layers: list[int],
    strengths: list[float],
    random: int,
) -> pd.DataFrame:
    """List the runs, one a row, with the unedited one first.

    The column `scale` names the direction whose length an addition takes.
    """
    # A probe's length means nothing, so it takes the task's. A vector keeps its own.
    scales = {
        name: name if isinstance(v, store.Direction) else TASK for name, v in directions.items()
    }
    rows = [("none", "none", -1, 0.0, TASK, False)]
    for edit in edits:
        tried = [(name, scale if edit == "add" else TASK, False) for name, scale in scales.items()]
        lengths = dict.fromkeys(scale for _, scale, _ in tried)
        tried += [(f"random-{n + 1}", scale, True) for scale in lengths for n in range(random)]
        for name, scale, is_random in tried:
            # Ablation acts everywhere, so only the task's direction needs a run for each layer.
            places = [-1] if edit.startswith("ablate") and name != TASK else layers
            for layer, strength in product(places, strengths if edit == "add" else [1.0]):
                rows.append((name, edit, layer, strength, scale, is_random))
    return pd.DataFrame(rows, columns=["direction", "edit", "layer", "strength", "scale", "random"])


@dataclass(frozen=True)
class Vectors:
    """The vectors of a sweep, from which the edits of each run are made."""

    given: dict[str, Fitted | None]
    honest: dict[int, np.ndarray]  # by layer, the training questions' mean when asked honestly
    task: dict[int, np.ndarray]  # by layer, their sandbag mean less their honest mean
    seed: int
    site: str
    at: str | None

    def raw(self, name: str, layer: int) -> np.ndarray:
        if name == TASK:
            return self.task[layer]
        if vector := self.given.get(name):
            return vector.direction
        rng = np.random.default_rng([self.seed, int(name.removeprefix("random-"))])
        return rng.normal(size=len(next(iter(self.task.values()))))

    def unit(self, name: str, layer: int) -> np.ndarray:
        vector = self.raw(name, layer)
        if not vector.any():
            raise InputError(f"At layer {layer} the two conditions look the same. Word them apart.")
        return vector / np.linalg.norm(vector)

    def edits(
        self, direction: str, edit: str, layer: int, strength: float, scale: str
    ) -> list[Edit]:
        if edit == "none":
            return []
        unit, where = self.unit(direction, layer), (self.site, self.at)
        if edit == "add":
            return [Add(unit * np.linalg.norm(self.raw(scale, layer)), layer, strength, *where)]
        if edit == "graft":
            return [Graft(unit, layer, float(self.honest[layer] @ unit), *where)]
        return [Ablate(unit, edit == "ablate-outputs", *where)]
