"""Prepare each model of a transfer: check its anchors, and reduce its activations with them."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from analysis.inputs import cubes
from analysis.stats.alignment import Space
from store import InputError
from store.table import among, column, fingerprints, texts_of


@dataclass(frozen=True)
class Side:
    """One model's activations at one layer, in full and reduced to principal components."""

    layer: int
    features: np.ndarray  # (prompt, dim), of the scored prompts
    space: Space
    anchors: np.ndarray  # (anchor, k)
    reduced: np.ndarray  # (prompt, k)

    @classmethod
    def fit(cls, layer: int, features: np.ndarray, anchors: np.ndarray, k: int) -> "Side":
        space = Space.fit(anchors, k)
        return cls(layer, features, space, space(anchors), space(features))

    def first(self, k: int) -> "Side":
        """Keep only the first `k` components."""
        space = Space(self.space.mean, self.space.axes[:, :k])
        return replace(self, space=space, anchors=self.anchors[:, :k], reduced=self.reduced[:, :k])


def anchors_of(cube: xr.Dataset) -> xr.Dataset:
    """Select a cube's neutral prompts, on which the alignment is fitted."""
    anchors = cube.isel(prompt=column(cube, "set", "contrast") == "neutral")
    if not anchors.sizes["prompt"]:
        raise InputError(
            "Each cube needs neutral prompts as anchors. Extract both with --prompts PAIRS neutral."
        )
    return anchors


def side_of(scored: xr.Dataset, anchors: xr.Dataset, layer: int, position: str, k: int) -> Side:
    """Read one layer of one model, refusing anchors that repeat a scored prompt."""
    features, neutral = (cubes.features_of(cube, layer, position) for cube in (scored, anchors))
    repeated = among(fingerprints(scored), anchors)
    if texts_of(anchors) is None:
        seen = {row.tobytes() for row in features}
        repeated = np.array([row.tobytes() in seen for row in neutral])
    if repeated.any():
        raise InputError(
            f"{repeated.sum()} anchors overlap the scored prompts, such as prompt "
            f"{anchors['prompt'].values[repeated][0]}. An alignment fitted on the prompts that it "
            "is scored on can transfer a probe even to noise. Take them out of the neutral set."
        )
    return Side.fit(layer, features, neutral, k)
