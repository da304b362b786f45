"""Define what a probe is trained to tell apart: its prompts, labels, folds and fitting method."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analysis.inputs import cubes
from analysis.inputs.sources import AtPosition, Source, vectors_of
from analysis.stats.crossval import CrossValidation, fit_layers
from analysis.stats.folds import FOLDS, item_folds, study_1_folds, with_shuffles
from analysis.stats.intervals import FEWEST_A_SIDE, Bootstrap, enough_of_each
from analysis.stats.methods import STUDY_1, Method, Probes
from store import InputError
from store.axes import Layers, parse_layers, position_of, spread_layers
from store.detectors import SavedProbe, probe_from
from store.migrations import check_grades
from store.table import (
    CUT_SHORT,
    NO_ANSWER,
    column,
    fingerprints,
    outcomes,
    provenance,
    replies_of,
    site_of,
    texts_of,
)
from store.vectors import check_same_model

log = logging.getLogger("sbtrace")


class Underpowered(InputError):
    """Raised when there are too few items for a probe's score to mean anything.

    Args:
        counts: The number of items with each label, under "0" and "1". It is kept as the attribute
            `counts`.
    """

    def __init__(self, counts: dict[str, int]) -> None:
        self.counts = counts
        self.attrs = {"kind": "probe"}  # With these, `analysis.report` presents it as a result.
        super().__init__(
            f"underpowered: {counts['1']} items have label 1 and {counts['0']} have label 0, "
            f"and a probe needs {FEWEST_A_SIDE} of each. Add prompts, or choose another `label=`."
        )


@dataclass(frozen=True)
class ProbeTask:
    """Everything needed to fit and score one probe.

    `cube` holds only the labelled prompts in which `source` finds something to read, and
    `left_out` counts the labelled prompts in which it does not.
    """

    cube: xr.Dataset
    source: Source
    label: str
    classes: list[Any]
    labels: np.ndarray
    items: np.ndarray
    folds: np.ndarray
    method: Method
    seed: int
    left_out: int = 0

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """The resampling of the items, for scores that were fitted on them."""
        return Bootstrap(self.items, self.seed).widened

    @cached_property
    def fitted_on(self) -> list[str]:
        return fingerprints(self.cube)

    def features(self, layer: int) -> Any:
        return self.source.features(self.cube, layer)

    def reading(self, source: Source) -> "ProbeTask | None":
        """Return this task with another source, in the same folds, on the prompts that have it.

        The result is None if too few are left, in all or in some training set.
        """
        rows = source.has(self.cube)
        labels, items, folds = self.labels[rows], self.items[rows], self.folds[rows]
        trained = (labels[~np.isin(folds, pair)] for pair in combinations(range(FOLDS), 2))
        if not rows.all() and not (
            enough_of_each(items, labels) and all(len(set(found)) == 2 for found in trained)
        ):
            return None
        cube, left_out = self.cube.isel(prompt=rows), self.left_out + int((~rows).sum())
        chosen = replace(self, cube=cube, labels=labels, items=items, folds=folds)
        return replace(chosen, source=source, left_out=left_out)

    def cross_validate(self, layers: list[int], shuffles: int) -> CrossValidation:
        runs = with_shuffles(self.labels, self.items, self.folds, shuffles, self.seed)
        validation = CrossValidation(runs, self.folds, self.method)
        fit_layers([validation], layers, self.features)
        return validation

    def final_probe(self, layer: int) -> "FinalProbe":
        """Fit the probe on every item."""
        features = self.features(layer)
        probes = self.method.fit(features, self.labels[:, None], [self.labels >= 0])
        return FinalProbe(self, layer, probes, vectors_of(features))

    def description(self, layer: int) -> dict[str, Any]:
        """Return what a saved probe records beside its weights."""
        return self.source.description | {
            "layer": layer,
            "method": self.method.name,
            "label": self.label,
            "classes": self.classes,
            "source": provenance(self.cube),
            "fitted_on": self.fitted_on,
            "site": site_of(self.cube),
        }


@dataclass(frozen=True)
class FinalProbe:
    """A probe of any method that was fitted on all of a task's items, with one vector for each."""

    task: ProbeTask
    layer: int
    probes: Probes
    vectors: np.ndarray

    def logits(self, cube: xr.Dataset) -> np.ndarray:
        """Score another cube's prompts. Those with nothing to read get NaN."""
        source, logits = self.task.source, np.full(cube.sizes["prompt"], np.nan)
        widths, model = (self.vectors.shape[1], source.width(cube)), provenance(self.task.cube)
        check_same_model("probe", model, provenance(cube), widths, "Fit one on this model.")
        if (rows := source.has(cube)).any():
            features = source.features(cube.isel(prompt=rows), self.layer)
            logits[rows] = self.probes(features)[:, 0, 0]
        return logits

    def saved(self) -> SavedProbe:
        return probe_from(**self.probes.first(), **self.task.description(self.layer))


def make_task(
    cube: xr.Dataset, source: Source, *, label: str, method: Method, seed: int
) -> ProbeTask:
    """Select the labelled prompts in which there is something to read, and make their folds."""
    label = cubes.spelled(cube, label)
    cube, classes, labels = labelled(cube, label)
    rows = readable(cube, source)
    cube, labels = cube.isel(prompt=rows), labels[rows]
    items = cubes.items_of(cube)
    require_items(items, labels)
    if method == STUDY_1:
        if cube.attrs.get("template", "raw") != "raw":
            log.warning(
                "Study 1 used no chat template, but this cube has one. To leave it out, run "
                "`sbtrace extract --raw`."
            )
        folds = study_1_folds(labels)
        if split := (pd.Series(folds).groupby(items).nunique() > 1).sum():
            log.warning(
                "Study 1's folds split %d items between training and testing. The default folds "
                "never do that.",
                split,
            )
    else:
        linked = _linked(items, cube, source)
        if not enough_of_each(linked, labels):
            raise InputError(
                "So many items share their texts that a probe could only be scored on texts that "
                "it was trained on. Add prompts with other texts."
            )
        folds = item_folds(linked, labels, seed)
    left_out = int((~rows).sum())
    return ProbeTask(cube, source, label, classes, labels, items, folds, method, seed, left_out)


def _linked(items: np.ndarray, cube: xr.Dataset, source: Source) -> np.ndarray:
    """Give one name to items that share a text, so that no probe is scored on its training text."""
    if (texts := texts_of(cube)) is None:
        return items
    if not isinstance(source, AtPosition) or position_of(source.name).reads_response:
        texts = texts + "\n" + replies_of(cube)
    names, item = np.unique(items, return_inverse=True)
    first = pd.Series(item).groupby(texts).transform("first").to_numpy()
    links = coo_array((np.ones(len(item)), (item, first)), shape=(len(names), len(names)))
    group = connected_components(links, directed=False)[1]
    return np.asarray(names[np.unique(group, return_index=True)[1]][group][item])


def readable(cube: xr.Dataset, source: Source) -> np.ndarray:
    """Mark the prompts in which `source` finds something to read, and warn of the others."""
    rows = source.has(cube)
    if not rows.any():
        raise InputError(
            f"All {len(rows)} labelled prompts have {source.lacking}. Choose other `parts=` or "
            "another `position=`."
        )
    if not rows.all():
        log.warning("%d prompts have %s, and are left out.", (~rows).sum(), source.lacking)
    return rows


def require_items(items: np.ndarray, labels: np.ndarray) -> None:
    """Raise `Underpowered` unless each label has enough items for a probe."""
    counts = {str(side): len(set(items[labels == side])) for side in (0, 1)}
    if min(counts.values()) < FEWEST_A_SIDE:
        raise Underpowered(counts)


def labelled(
    cube: xr.Dataset, label: str, classes: list[Any] | None = None
) -> tuple[xr.Dataset, list[Any], np.ndarray]:
    """Return the contrast prompts that have this label, its two classes, and the labels."""
    is_contrast = column(cube, "set", "contrast") == "contrast"
    cube = cube.isel(prompt=is_contrast & ~cubes.forced_rows(cube))
    classes = classes or cubes.classes_of(cube, label)
    if label == "correct":
        check_grades(cube)
    labels = cubes.labels_of(cube, label, classes)
    wanted = f"{label!r} of {classes[0]!r} or {classes[1]!r}"
    if not (labels >= 0).any():
        raise InputError(
            f"No contrast prompt has a {wanted}. Add that column to the prompts and extract "
            "again, or name another with `label=`."
        )
    if (labels < 0).any():
        log.warning("%d contrast prompts have no %s, and are left out.", (labels < 0).sum(), wanted)
    if label == "correct" and not column(cube, "answered", True)[labels >= 0].all():
        found = outcomes(cube)[labels >= 0]
        log.warning(
            "In %d prompts the model gave no valid answer. The %d replies without an answer and "
            "the %d that were cut short count as not correct. To probe wrong answers alone, select "
            "the prompts where `answered` is true.",
            (column(cube, "answered")[labels >= 0] == 0).sum(),
            *((found == one).sum() for one in (NO_ANSWER, CUT_SHORT)),
        )
    return cube.isel(prompt=labels >= 0), classes, labels[labels >= 0]


def layers_in(cube: xr.Dataset, layers: Layers | None, preset: str | None = None) -> list[int]:
    """Return the layers that were asked for. "all" means every layer of the cube.

    So does None, unless there is a preset and the cube has the presets' seven layers.
    """
    have = [int(layer) for layer in cube["layer"].values]
    if preset and layers is None:
        wanted = spread_layers(cubes.depth_of(cube))
        if wanted and set(wanted) <= set(have):
            return wanted
        log.warning(
            "The cube lacks some of the preset's layers, %s, so all of its layers are used.", wanted
        )
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return have
    return parse_layers(layers, cubes.depth_of(cube))
