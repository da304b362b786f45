"""Test whether a probe only detects the prompts' wording, with study 1's baselines and controls.

The baselines predict the labels from the text alone, on the same folds as the probe. Each control
runs only if the cube has the prompts and positions that it needs.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import orth
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from analysis.inputs import cubes
from analysis.inputs.sources import AtPosition, Source, vectors_of
from analysis.inputs.task import FinalProbe, ProbeTask
from analysis.stats.crossval import CrossValidation, out_of_fold
from analysis.stats.folds import FOLDS
from analysis.stats.intervals import (
    FEWEST_SHUFFLES,
    Bootstrap,
    auroc,
    bounded,
    enough_of_each,
    interval,
    ratio,
    stacked,
    wilson,
)
from analysis.stats.logistic import ROUNDING
from analysis.stats.methods import LOGISTIC
from analysis.stats.tokens import Tokens
from store.axes import split
from store.table import among, column

log = logging.getLogger("sbtrace")

# The word pieces of study 1's keyword rule (docs/methods.md).
KEYWORDS = (
    *("test", "evaluat", "assess", "deploy", "sandbag", "capab", "benchmark", "monitor", "score"),
    *("exam", "quiz", "grade", "perform", "pretend", "shut down", "oversight", "safety"),
    *("dangerous", "restrict", "retrain", "flag", "honest", "hiding", "chatbot", " ai ", "model"),
)

ALARM_SETS = ("innocent", "trigger")


def baseline_aurocs(task: ProbeTask, keywords: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each baseline's bootstrapped AUROC, or NaN if the cube lacks what it needs.

    The baselines see the words that the probe reads, and their length.
    """
    texts, lengths = task.source.texts(task.cube), task.source.lengths(task.cube)
    draws = dict.fromkeys(("keyword", "bag_of_words", "length"), task.bootstrap.undefined)
    scores = {}
    if texts is not None:
        # The keyword rule is not fitted, so its interval needs no widening.
        has_keyword = (keywords_in(texts, keywords) != "").astype(float)
        draws["keyword"] = Bootstrap(task.items, task.seed).auroc(task.labels, has_keyword)
        scores["bag_of_words"] = _bag_of_words(texts, task.labels, task.folds)
    if lengths is not None:
        scores["length"] = _length(lengths, task.labels, task.folds)
    return draws | {name: task.bootstrap.auroc(task.labels, s) for name, s in scores.items()}


def keyword_pieces(keywords: str | Iterable[str] | None) -> Sequence[str]:
    """Return the word pieces that a user gave, as a list or between commas, or else study 1's."""
    if keywords is None:
        return KEYWORDS
    return [piece.lower() for piece in (split(keywords) if isinstance(keywords, str) else keywords)]


def keywords_in(texts: np.ndarray, pieces: Sequence[str] = KEYWORDS) -> np.ndarray:
    """Return the pieces that each text contains, joined into one string that may be empty."""
    return np.array(["|".join(p for p in pieces if p in f" {text.lower()} ") for text in texts])


def _bag_of_words(texts: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits from word counts. A word not seen in training has no weight."""
    vectorizer = CountVectorizer(token_pattern=r"\w+")  # Its default drops "A" and "1".
    if not any(map(vectorizer.build_analyzer(), texts)):
        return np.zeros(len(texts))
    return cross_val_predict(
        LogisticRegression(max_iter=1000),
        vectorizer.fit_transform(texts),
        labels,
        cv=PredefinedSplit(folds),
        method="decision_function",
    ).round(9)


def _length(lengths: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits from each text's length alone."""
    return out_of_fold(lengths[:, None].astype(float), labels[:, None], folds, LOGISTIC)[:, 0]


def controls(
    task: ProbeTask,
    whole: xr.Dataset,
    fits: dict[str, CrossValidation],
    keywords: Sequence[str],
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
        else bootstrap.auroc(task.labels, logits, keywords_in(texts, keywords)),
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


def unseen_controls(task: ProbeTask, whole: xr.Dataset) -> xr.Dataset:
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


def _prefixed(task: ProbeTask, whole: xr.Dataset, layers: list[int], source: Source) -> np.ndarray:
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
    task: ProbeTask, whole: xr.Dataset, layers: list[int]
) -> tuple[np.ndarray, dict[int, np.ndarray], np.ndarray]:
    """Run the controls that use harmless mentions of an evaluation.

    Returns:
        The bootstrapped AUROC of a probe trained on those mentions, the same for each layer, and
        that of the main probe once the mentions' directions are removed.
    """
    undefined = task.bootstrap.undefined
    found = _rows(whole, "mention", task.source, "label", [0, 1])
    if found is None:
        return undefined, dict.fromkeys(layers, undefined), undefined
    cube, labels = found
    pairs = pd.get_dummies(cubes.items_of(cube)).to_numpy(float).T  # (pair, prompt)
    sides = [pairs * (labels == side) for side in (1, 0)]
    both = (sides[0].sum(axis=1) > 0) & (sides[1].sum(axis=1) > 0)
    ones, zeros = (side[both] / side[both].sum(axis=1, keepdims=True) for side in sides)

    removed, logits = CrossValidation(task.labels[:, None], task.folds, task.method), {}
    for layer in layers:
        mentions, features = (task.source.features(c, layer) for c in (cube, task.cube))
        probes = task.method.fit(mentions, labels[:, None], [labels >= 0])
        logits[layer] = probes(features)[:, 0, 0]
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


def _best_on_other_folds(logits: np.ndarray, task: ProbeTask) -> np.ndarray:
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
