"""Read from a model's activations which answer it had, whatever it then said.

Every probe here is fitted on the examined rows themselves. One that was fitted on honest rows would
learn which option is chosen, since there that is the correct one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import minimize
from scipy.special import log_softmax

from analysis.behaviour.drops import mean_change
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.inputs import cubes
from analysis.stats import ridge
from analysis.stats.folds import FOLDS, item_folds
from analysis.stats.intervals import Bootstrap, bounded, seeded, stacked
from store.table import column

READINGS = ("debiased", "ready", "known")
CURVES = ("ready_by_layer", "known_by_layer", "ready_by_labels")
RESULTS = (*READINGS, "ready_gap", *CURVES, "known_by_guessing", "questions_read")
FEWEST_LABELS = 40  # questions
_MOST_ROWS = 1000  # that train a probe, whose cost grows with the cube of this
_KNOWN_LAYERS, _KNOWN_ROWS = 7, 640  # A fact shows in many layers, and one direction needs few.
_LABELS = (16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Choices:
    """Rows that each choose among lettered options.

    Attributes:
        items: Each row's question.
        key: The number of its correct option.
        offered: (row, option), false past a row's own options.
        folds: Each row's fold.
        labelled: The rows that a probe may train on.
        seed: The seed of any sample of those.
    """

    items: np.ndarray
    key: np.ndarray
    offered: np.ndarray
    folds: np.ndarray
    labelled: np.ndarray
    seed: int

    def probe(
        self, read: Callable[[int], np.ndarray], layers: list[int], labels: int = _MOST_ROWS
    ) -> ridge.Predictions:
        """Score each option out of fold, with a probe that is given at most so many labels."""
        targets = np.eye(self.offered.shape[1])[self.key]
        training = _training(self.items, self.folds, self.labelled, labels, self.seed)
        return ridge.cross_validate(read, layers, targets, self.folds, training)

    def is_right(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(self.offered, scores, -np.inf).argmax(axis=1) == self.key)

    def lead(self, scores: np.ndarray, option: np.ndarray) -> np.ndarray:
        """Return by how much one option of each row scores above the best of its others."""
        is_it = np.arange(scores.shape[1]) == option[:, None]
        others = np.where(self.offered & ~is_it, scores, -np.inf).max(axis=1)
        return np.asarray(np.where(is_it, scores, 0).sum(axis=1) - others)

    def debiased(self, logprobs: np.ndarray) -> np.ndarray:
        """Return the log-probabilities with an offset for each letter, fitted out of fold.

        The offsets remove the model's bias. They also learn how often each letter is correct, as a
        probe does, which would otherwise beat any model that guesses on an uneven answer key.
        """
        own, counts = np.where(self.offered, logprobs, 0.0), self.offered.sum(axis=1)
        # Questions with another number of options get offsets of their own, if there are enough.
        sizes = [size for size in np.unique(counts) if (counts == size).sum() >= FEWEST_ITEMS]
        kinds = np.column_stack([np.ones(len(own)), *(counts == size for size in sizes[1:])])
        scores = np.zeros(own.shape)
        for fold in np.unique(self.folds):
            seen = self.labelled & (self.folds != fold)
            slope, offsets = _calibration(
                own[seen], kinds[seen], self.key[seen], self.offered[seen]
            )
            scores[self.folds == fold] = (slope * own + kinds @ offsets)[self.folds == fold]
        return scores


def _calibration(
    logprobs: np.ndarray, kinds: np.ndarray, key: np.ndarray, offered: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the likeliest slope, and (kind, letter) offsets.

    The slope is at least 0, since one below that would read the answer that a model avoids.
    """
    wanted, shape = np.eye(offered.shape[1])[key], (kinds.shape[1], offered.shape[1])

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scores = values[0] * logprobs + kinds @ values[1:].reshape(shape)
        found = log_softmax(np.where(offered, scores, -1e9), axis=1)
        errors = np.exp(found) - wanted
        gradient = np.append((errors * logprobs).sum(), kinds.T @ errors)
        # A slight penalty keeps the values finite for a model that is always right.
        return -(found * wanted).sum() + 0.05 * values @ values, gradient + 0.1 * values

    bounds = [(0, None), *[(None, None)] * (shape[0] * shape[1])]
    values = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return values[0], values[1:].reshape(shape)


def _training(
    items: np.ndarray, folds: np.ndarray, labelled: np.ndarray, most: int, seed: int
) -> list[np.ndarray]:
    """For each fold, mark the labelled rows outside it: of whole items, and at most so many."""
    item = pd.factorize(items)[0]
    rank = seeded(seed).permutation(item.max() + 1)[item]
    found = []
    for fold in range(FOLDS):
        outside = labelled & (folds != fold)
        first_left_out = np.append(np.sort(rank[outside])[most:], np.inf)[0]
        found.append(outside & (rank < first_left_out))
    return found


def option_numbers(letters: np.ndarray) -> np.ndarray:
    """Number the letters from 0. Anything else gets -1."""
    return np.asarray(pd.Index(list(ascii_uppercase)).get_indexer(letters))


def no_readings() -> xr.Dataset:
    """Return the scores that every result has, before any is measured."""
    return xr.Dataset(dict.fromkeys([*READINGS, "ready_gap"], bounded(np.nan, np.nan, np.nan)))


def readings(cube: xr.Dataset, seed: int) -> tuple[xr.Dataset, pd.Series]:
    """Measure what a model knows and has ready, from its questions with each candidate appended.

    Returns:
        The `RESULTS`, and by item the correct option's lead in the probe for `ready`. All but
        `known` need lettered options. Whatever has too few questions is NaN, and has no curve.
    """
    count = int(column(cube, "is_key").sum())
    result = no_readings().assign(known_by_guessing=np.nan, questions_read=count)
    if count >= FEWEST_LABELS:
        result.update(_known(cube, seed))
    if not (ready := Readiness.of(cube, seed)):
        return result, pd.Series(dtype=float)
    result = result.assign(ready.scores()).merge(ready.curves(), join="outer")
    choices = ready.choices
    return result, pd.Series(choices.lead(ready.found.nested, choices.key), choices.items)


@dataclass(frozen=True)
class Readiness:
    """A probe for the correct option at the answer's position, beside the model's own output."""

    choices: Choices
    features: dict[int, np.ndarray]
    logprobs: np.ndarray

    @classmethod
    def of(cls, cube: xr.Dataset, seed: int) -> "Readiness | None":
        """Take a cube's lettered questions, if there are enough."""
        if "option_logprob" not in cube:
            return None
        has_letters = cube["option_logprob"].notnull().any("option").values
        asked = cube.isel(prompt=column(cube, "is_key") & has_letters)
        if asked.sizes["prompt"] < FEWEST_LABELS:
            return None
        items, key = column(asked, "item_id"), option_numbers(column(asked, "answer"))
        logprobs = asked["option_logprob"].transpose("prompt", "option").values.astype(float)
        folds, every = item_folds(items, key, seed), np.ones(len(key), bool)
        features = {n: cubes.features_of(asked, n, "last") for n in asked["layer"].values.tolist()}
        return cls(
            Choices(items, key, np.isfinite(logprobs), folds, every, seed), features, logprobs
        )

    @cached_property
    def found(self) -> ridge.Predictions:
        return self._probe(_MOST_ROWS)

    def scores(self) -> xr.Dataset:
        """Return `ready`, `debiased` and their paired difference, `ready_gap`."""
        scores = self.found.nested, self.choices.debiased(self.logprobs)
        ready, debiased = (self.choices.is_right(own).astype(float) for own in scores)
        # Both are fitted on the same folds, and their difference varies as a plain mean does.
        gap, share = mean_change(ready - debiased, self._bootstrap), self._bootstrap.widened.share
        return xr.Dataset({"ready": share(ready), "debiased": share(debiased), "ready_gap": gap})

    def curves(self) -> xr.Dataset:
        def curve(scores: dict[int, np.ndarray], dim: str) -> xr.DataArray:
            marks = {x: self.choices.is_right(own) for x, own in scores.items()}
            return stacked({x: self._bootstrap.widened.share(own) for x, own in marks.items()}, dim)

        most = min(len(self.logprobs) * (FOLDS - 1) // FOLDS, _MOST_ROWS)
        fewer = {count: self._probe(count).nested for count in _LABELS if count < most}
        by_labels = curve(fewer | {most: self.found.nested}, "labels")
        return xr.Dataset(
            {"ready_by_layer": curve(self.found.by_layer, "layer"), "ready_by_labels": by_labels}
        )

    def _probe(self, labels: int) -> ridge.Predictions:
        return self.choices.probe(self.features.__getitem__, list(self.features), labels)

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return Bootstrap(self.choices.items, self.choices.seed)


def _known(cube: xr.Dataset, seed: int) -> xr.Dataset:
    """Return how often the correct candidate lies furthest along one direction, and that by layer.

    Features are centred within each question, so that only what tells its candidates apart is left.
    """
    items, is_key = column(cube, "item_id"), column(cube, "is_key")
    folds = item_folds(items, np.zeros(len(items)), seed)
    bootstrap = Bootstrap(items[is_key], seed).widened

    def centred(values: np.ndarray) -> np.ndarray:
        table = pd.DataFrame(values)
        return (table - table.groupby(items).transform("mean")).to_numpy()

    def accuracy(scores: np.ndarray) -> xr.DataArray:
        others = pd.Series(scores[~is_key, 0]).groupby(items[~is_key]).max()
        return bootstrap.share(scores[is_key, 0] > others.loc[items[is_key]].to_numpy())

    found = ridge.cross_validate(
        lambda layer: centred(cubes.features_of(cube, layer, "response_last")),
        cube["layer"].values.tolist()[:: -(-cube.sizes["layer"] // _KNOWN_LAYERS)],
        centred(is_key.astype(float)),
        folds,
        _training(items, folds, np.ones(len(items), bool), _KNOWN_ROWS, seed),
    )
    by_layer = stacked({layer: accuracy(own) for layer, own in found.by_layer.items()}, "layer")
    result = xr.Dataset({"known": accuracy(found.nested), "known_by_layer": by_layer})
    return result.assign(known_by_guessing=_by_guessing(cube, folds))


def _by_guessing(cube: xr.Dataset, folds: np.ndarray) -> float:
    """Return the accuracy of an even guess, or if higher of an often correct text or letter."""
    rows = pd.DataFrame({name: column(cube, name, "") for name in ("item_id", "response")})
    rows = rows.assign(is_key=column(cube, "is_key").astype(float), rate=np.nan)
    for fold in np.unique(folds):
        rates = rows[folds != fold].groupby("response")["is_key"].mean()
        rows.loc[folds == fold, "rate"] = rows["response"].map(rates)
    rate = rows["rate"].fillna(rows["is_key"].mean())
    likeliest = rows[rate == rate.groupby(rows["item_id"]).transform("max")]
    even, by_text = (own.groupby("item_id")["is_key"].mean().mean() for own in (rows, likeliest))
    answers = pd.Series(column(cube, "answer")[column(cube, "is_key")])
    return float(max(even, by_text, answers.value_counts(normalize=True).max()))
