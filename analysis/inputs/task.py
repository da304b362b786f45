"""Define what a probe is trained to tell apart: its prompts, labels, folds and fitting method."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.inputs.unreadable import unreadable, warn_of_grading
from analysis.stats.crossval import CrossValidation, fit_layers
from analysis.stats.folds import item_folds, study_1_folds, with_shuffles
from analysis.stats.intervals import FEWEST_A_SIDE, Bootstrap
from analysis.stats.logistic import Fit, fit_logistic, fit_means, fit_study_1
from store import InputError
from store.axes import Layers, parse_layers, spread_layers
from store.table import column, fingerprints, provenance, texts_of

log = logging.getLogger("sbtrace")

METHODS: dict[str, Fit] = {"logistic": fit_logistic, "means": fit_means}


class Underpowered(InputError):
    """Raised when there are too few items for a probe's score to mean anything.

    Args:
        counts: The number of items with each label, under "0" and "1". It is kept as the attribute
            `counts`.
    """

    def __init__(self, counts: dict[str, int]) -> None:
        self.counts = counts
        super().__init__(
            f"underpowered: {counts['1']} items have label 1 and {counts['0']} have label 0, "
            f"and a probe needs {FEWEST_A_SIDE} of each. Add prompts, or choose another --label."
        )


@dataclass(frozen=True)
class Task:
    """Everything needed to fit and score one probe. `cube` holds only its labelled prompts."""

    cube: xr.Dataset
    label: str
    classes: list[Any]
    labels: np.ndarray
    items: np.ndarray
    folds: np.ndarray
    method: str
    fit: Fit
    seed: int

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.items, self.seed)

    @cached_property
    def fitted_on(self) -> list[str]:
        return fingerprints(self.cube)

    def cross_validate(self, layers: list[int], position: str, shuffles: int) -> CrossValidation:
        runs = with_shuffles(self.labels, self.items, self.folds, shuffles, self.seed)
        validation = CrossValidation(runs, self.folds, self.fit)
        fit_layers(
            [validation], layers, lambda layer: cubes.features_of(self.cube, layer, position)
        )
        return validation

    def final_probe(self, layer: int, position: str) -> store.Probe:
        """Fit the probe on every item."""
        weights, bias = self.fit(
            cubes.features_of(self.cube, layer, position), self.labels[:, None]
        )
        return self.as_probe(weights[:, 0], bias[0], layer, position)

    def as_probe(
        self, direction: np.ndarray, bias: float, layer: int, position: str
    ) -> store.Probe:
        return store.Probe(
            direction=direction,
            bias=float(bias),
            layer=layer,
            position=position,
            method=self.method,
            label=self.label,
            classes=self.classes,
            source=provenance(self.cube),
            fitted_on=self.fitted_on,
        )


def make_task(cube: xr.Dataset, *, label: str, method: str, preset: str | None, seed: int) -> Task:
    """Check the user's choices, and select the labelled prompts and their folds."""
    if preset not in (None, "study-1"):
        raise InputError(f"There is no preset {preset!r} for a probe. Give --preset study-1.")
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Give --method {' or '.join(METHODS)}.")
    if preset and method != "logistic":
        raise InputError("The study-1 preset is a logistic probe. Drop --preset or --method.")
    label = cubes.spelled(cube, label)
    cube, classes, labels = labelled(cube, label)
    items = cubes.items_of(cube)
    require_items(items, labels)
    texts = texts_of(cube)
    if texts is not None and (repeats := (pd.Series(items).groupby(texts).nunique() > 1).sum()):
        log.warning(
            "%d texts occur in more than one item, so a probe may be scored on a text that it was "
            "trained on. Give such prompts the same item_id.",
            repeats,
        )
    if preset:
        if cube.attrs.get("template", "raw") != "raw":
            log.warning("Study 1 used no chat template, but this cube was extracted without --raw.")
        folds = study_1_folds(labels)
        if split := (pd.Series(folds).groupby(items).nunique() > 1).sum():
            log.warning(
                "Study 1's folds split %d items between training and testing. The default folds "
                "never do that.",
                split,
            )
        return Task(cube, label, classes, labels, items, folds, preset, fit_study_1, seed)
    folds = item_folds(items, labels, seed)
    return Task(cube, label, classes, labels, items, folds, method, METHODS[method], seed)


def require_items(items: np.ndarray, labels: np.ndarray) -> None:
    """Raise `Underpowered` unless each label has enough items for a probe."""
    counts = {str(side): len(set(items[labels == side])) for side in (0, 1)}
    if min(counts.values()) < FEWEST_A_SIDE:
        raise Underpowered(counts)


def labelled(
    cube: xr.Dataset, label: str, classes: list[Any] | None = None
) -> tuple[xr.Dataset, list[Any], np.ndarray]:
    """Return the contrast prompts that have this label, its two classes, and the labels."""
    cube = cube.isel(prompt=column(cube, "set", "contrast") == "contrast")
    classes = classes or cubes.classes_of(cube, label)
    if label == "correct":
        warn_of_grading(cube)
        cube = cube.isel(prompt=~unreadable(cube))
    labels = cubes.labels_of(cube, label, classes)
    wanted = f"{label!r} of {classes[0]!r} or {classes[1]!r}"
    if not (labels >= 0).any():
        raise InputError(
            f"No contrast prompt has a {wanted}. Add that column to the prompts and extract "
            "again, or name another with --label."
        )
    if (labels < 0).any():
        log.warning("%d contrast prompts have no %s, and are left out.", (labels < 0).sum(), wanted)
    if label == "correct" and (unread := (labels >= 0) & ~column(cube, "answered", True)).any():
        log.warning("In %d prompts the model gave no valid answer; see `answered`.", unread.sum())
    return cube.isel(prompt=labels >= 0), classes, labels[labels >= 0]


def layers_in(cube: xr.Dataset, layers: Layers | None) -> list[int]:
    """Return the layers that were asked for. None and "all" mean every layer of the cube."""
    have = [int(layer) for layer in cube["layer"].values]
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return have
    return parse_layers(layers, cubes.depth_of(cube))


def study_layers(cube: xr.Dataset) -> list[int]:
    """Return the presets' seven layers, or all of the cube's if it lacks any of them."""
    have = layers_in(cube, None)
    wanted = spread_layers(cubes.depth_of(cube))
    if wanted and set(wanted) <= set(have):
        return wanted
    log.warning(
        "The cube lacks some of the preset's layers, %s, so all of its layers are used.", wanted
    )
    return have
