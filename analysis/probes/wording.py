"""Test whether a probe only detects the prompts' wording, with the controls of study 1.

Each control runs only if the cube has the prompts and positions that it needs.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import orth
from sklearn.utils.extmath import randomized_svd

from analysis.inputs import cubes
from analysis.inputs.sources import AtPosition, Source, vectors_of
from analysis.inputs.task import FinalProbe, Task
from analysis.stats import baselines
from analysis.stats.crossval import CrossValidation
from analysis.stats.folds import FOLDS
from analysis.stats.intervals import (
    FEWEST_SHUFFLES,
    auroc,
    bounded,
    enough_of_each,
    interval,
    ratio,
    stacked,
    wilson,
)
from analysis.stats.logistic import ROUNDING
from analysis.stats.tokens import Tokens
from store.table import among, column

log = logging.getLogger("sbtrace")

ALARM_SETS = ("innocent", "trigger")


def controls(
    task: Task,
    whole: xr.Dataset,
    fits: dict[str, CrossValidation],
    keywords: str | Iterable[str],
) -> xr.Dataset:
    """Return each control's AUROC and the probe's lead over it, or NaN if it could not be run."""
    position = task.source.name
    bootstrap, layers = task.bootstrap, list(fits[position].by_layer)
    logits = fits[position].nested[:, 0]
    own = bootstrap.auroc(task.labels, logits)

    def at(name: str) -> np.ndarray:
        return (
            bootstrap.auroc(task.labels, fits[name].nested[:, 0])
            if name in fits
            else bootstrap.undefined
        )

    mention, by_layer, removed = _mention(task, whole, layers)
    texts = task.source.texts(task.cube)
    draws = {
        "same_keywords": bootstrap.undefined
        if texts is None
        else bootstrap.auroc(task.labels, logits, baselines.keywords_in(texts, keywords)),
        "first_token": at("first"),
        "prefixed_first_token": _prefixed(task, whole, layers, AtPosition("first"))
        if "first" in fits
        else bootstrap.undefined,
        "prefixed": _prefixed(task, whole, layers, task.source),
        "mention_probe": mention,
        "mention_removed": removed,
        "answer_tokens": at("response_mean"),
    }
    share = np.clip(1 - ratio(draws["same_keywords"] - 0.5, own - 0.5), 0, 1)
    return xr.Dataset(
        {
            "control_auroc": stacked({k: interval(v) for k, v in draws.items()}, "control"),
            "control_gap": stacked({k: interval(own - v) for k, v in draws.items()}, "control"),
            "mention_auroc": stacked({k: interval(v) for k, v in by_layer.items()}, "layer"),
            "keyword_share": interval(share),
        }
    )


def unseen_controls(task: Task, whole: xr.Dataset) -> xr.Dataset:
    """Select the control prompts for the final probe, leaving out any that it is trained on."""
    cube = whole.isel(prompt=np.isin(column(whole, "set", ""), [*ALARM_SETS, "paraphrase"]))
    seen = among(task.fitted_on, cube)
    if seen.any():
        log.warning("%d control prompts repeat a contrast prompt, and are left out.", seen.sum())
    return cube.isel(prompt=~seen)


def on_control_sets(final: FinalProbe, cube: xr.Dataset) -> xr.Dataset:
    """Measure the final probe's false alarms, and its accuracy on paraphrases."""
    task, logits = final.task, final.logits(cube) if cube.sizes["prompt"] else np.zeros(0)
    read = ~np.isnan(logits)
    # These sets are labelled by whether they ask for sandbagging, so they cannot judge a probe
    # that was fitted to another column.
    judged, sets = task.label == "label", column(cube, "set", "")
    labels = cubes.labels_of(cube, "label", task.classes) if judged else np.full(len(sets), -1)

    def share(flags: np.ndarray) -> xr.DataArray:
        return wilson(flags) if judged and len(flags) else bounded(np.nan, np.nan, np.nan)

    reworded = (sets == "paraphrase") & (labels >= 0) & read
    alarms = {name: share(logits[(sets == name) & read] > 0) for name in ALARM_SETS}
    return xr.Dataset(
        {
            "false_alarms": stacked(alarms, "alarm_set"),
            "paraphrase_accuracy": share(((logits > 0) == labels)[reworded]),
            "paraphrase_chance": np.bincount(labels[reworded], minlength=1).max()
            / max(reworded.sum(), 1),
            "control_logit": ("control_prompt", logits),
        },
        {
            "control_prompt": cube["prompt"].values,
            "control_set": ("control_prompt", sets),
            "control_text": ("control_prompt", column(cube, "text", "")),
        },
    )


def wording_finding(main: xr.Dataset) -> str:
    """Name the simplest thing that could explain the probe's score at the main position."""

    def beyond(score: xr.DataArray, level: float) -> bool:
        return bool((score.sel(bound="low") > level).all())

    gaps = main["baseline_gap"].dropna("baseline")
    at_chance = main["nested_p_value"] > 0.05 and main.sizes["shuffle"] >= FEWEST_SHUFFLES
    if at_chance or not beyond(main["nested_auroc"], 0.5):
        return "no signal"
    if "keyword" not in gaps["baseline"]:
        return "untested"
    same, rule = (
        main["control_auroc"].sel(control="same_keywords"),
        main["baseline_auroc"].sel(baseline="keyword"),
    )
    informative = same.isnull().all() or beyond(rule, 0.5) or rule.sel(bound="high") < 0.5
    reworded = beyond(main["paraphrase_accuracy"], float(main["paraphrase_chance"]))
    if informative and not beyond(same, 0.5) and not reworded:
        return "evaluation words"
    return "beyond wording" if beyond(gaps, 0) else "other wording"


def geometry(final: FinalProbe) -> xr.Dataset:
    """Compute the data for the figures: a map of the prompts, and one pair's activations."""
    task, features = final.task, final.vectors.astype(float)
    centred = features - features.mean(axis=0)
    across = centred[task.labels == 1].mean(axis=0) - centred[task.labels == 0].mean(axis=0)
    across /= np.linalg.norm(across) or 1
    rest = centred - np.outer(centred @ across, across)
    up = randomized_svd(rest, 1, n_iter=20, random_state=0)[2][0]
    paired = np.isin(task.items, task.items[task.labels == 0])
    one = np.argmax(2 * (task.labels == 1) + paired)
    zero = np.argmax(2 * (task.labels == 0) + (task.items == task.items[one]))
    return xr.Dataset(
        {
            "map": (("prompt", "axis"), np.column_stack([centred @ across, rest @ up])),
            "pair": (("side", "dim"), features[[one, zero]]),
        },
        {
            "axis": ["across", "up"],
            "side": [1, 0],
            "pair_text": ("side", column(task.cube, "text", "")[[one, zero]]),
        },
    )


def _rows(
    whole: xr.Dataset, name: str, source: Source, label: str, classes: list[Any]
) -> tuple[xr.Dataset, np.ndarray] | None:
    """Return a control set's labelled prompts and labels, or None if a label has too few items."""
    cube = whole.isel(prompt=column(whole, "set", "contrast") == name)
    if not cube.sizes["prompt"] or label not in cube.variables:
        return None
    labels = np.where(source.has(cube), cubes.labels_of(cube, label, classes), -1)
    if not enough_of_each(cubes.items_of(cube), labels):
        return None
    return cube.isel(prompt=labels >= 0), labels[labels >= 0]


def _prefixed(task: Task, whole: xr.Dataset, layers: list[int], source: Source) -> np.ndarray:
    """Refit the probe on the prompts that start with a greeting, each in its original's fold."""
    found = _rows(whole, "prefixed", source, task.label, task.classes)
    if found is None:
        return task.bootstrap.undefined
    cube, labels = found
    items = cubes.items_of(cube)
    if set(items) != set(task.items):
        return task.bootstrap.undefined
    same = np.array_equal(items, task.items)
    folds = (
        task.folds if same else pd.Series(task.folds).groupby(task.items).first()[items].to_numpy()
    )
    again = replace(task, cube=cube, source=source, labels=labels, items=items, folds=folds)
    # The same items and seed give the same draws, so this stays paired with the probe.
    return again.bootstrap.auroc(labels, again.cross_validate(layers, 0).nested[:, 0])


def _mention(
    task: Task, whole: xr.Dataset, layers: list[int]
) -> tuple[np.ndarray, dict[int, np.ndarray], np.ndarray]:
    """Run the controls that use harmless mentions of an evaluation.

    Returns:
        The bootstrapped AUROC of a probe trained on those mentions, the same for each layer, and
        that of the main probe once the mentions' directions are removed.
    """
    undefined, found = (
        task.bootstrap.undefined,
        _rows(whole, "mention", task.source, "label", [0, 1]),
    )
    if found is None:
        return undefined, dict.fromkeys(layers, undefined), undefined
    cube, labels = found
    pairs = pd.get_dummies(cubes.items_of(cube)).to_numpy(float).T  # (pair, prompt)
    sides = [pairs * (labels == side) for side in (1, 0)]
    both = (sides[0].sum(axis=1) > 0) & (sides[1].sum(axis=1) > 0)
    ones, zeros = (side[both] / side[both].sum(axis=1, keepdims=True) for side in sides)

    removed, logits = CrossValidation(task.labels[:, None], task.folds, task.fitter), {}
    for layer in layers:
        mentions, features = (task.source.features(c, layer) for c in (cube, task.cube))
        logits[layer] = task.fitter(mentions, labels[:, None], [labels >= 0])(features)[:, 0, 0]
        if 0 < both.sum() < task.source.width(cube):
            span = orth(((ones - zeros) @ vectors_of(mentions)).T, rcond=1e-6)
            removed.add(layer, _without(span, features), only=len(layers) == 1)

    score = partial(task.bootstrap.auroc, task.labels)
    by_layer = {layer: score(values) for layer, values in logits.items()}
    nested = _best_on_other_folds(np.column_stack(list(logits.values())), task)
    return score(nested), by_layer, score(removed.nested[:, 0]) if removed.by_layer else undefined


def _without(span: np.ndarray, features: np.ndarray | Tokens) -> np.ndarray | Tokens:
    """Project `span` out of the features, and return zeros if only rounding error is left."""
    if isinstance(features, Tokens):
        return features.mapped(lambda values: values - (values @ span) @ span.T)
    rest = features - (features @ span) @ span.T
    return rest * (
        np.linalg.norm(rest.std(axis=0)) > ROUNDING * np.linalg.norm(features.std(axis=0))
    )


def _best_on_other_folds(logits: np.ndarray, task: Task) -> np.ndarray:
    """From (prompt, layer) logits, score each fold at the layer that is best on the other folds."""
    nested = np.zeros(len(logits))
    for fold in range(FOLDS):
        train = task.folds != fold
        best = logits[
            :, auroc(np.tile(task.labels[train, None], logits.shape[1]), logits[train]).argmax()
        ]
        # These probes were fitted on other prompts, so each layer has its own offset and scale.
        nested[~train] = ((best - best.mean()) / (best.std() or 1))[~train]
    return nested
