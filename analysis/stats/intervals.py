"""Compute scores and their 95% intervals. Every analysis uses the same bootstrap over items."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from scipy.stats import binomtest, rankdata

from store import InputError

FEWEST_A_SIDE = 5  # A probe or an AUROC needs this many items with each label.
FEWEST_SHUFFLES = 19  # With fewer, p could never reach 0.05.
BOUNDS = ["estimate", "low", "high"]
DRAWS = 2000

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)


class Bootstrap:
    """Resample whole items with replacement, counting each as often as it is drawn.

    Each method returns 1 + DRAWS values: the observed one, and then one for each draw. All methods
    use the same draws, so the difference of two results gives a paired interval.
    """

    undefined = np.full(1 + DRAWS, np.nan)

    def __init__(self, items: np.ndarray, seed: int) -> None:
        names, self._item = np.unique(items, return_inverse=True)
        rng, count = seeded(seed), len(names)
        self._counts = np.ones((count, 1 + DRAWS), np.uint8)
        for draw in range(DRAWS):
            self._counts[:, 1 + draw] = np.bincount(
                rng.integers(count, size=count), minlength=count
            )

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
        """Return the mean of `values`, over only the rows marked in `where` if that is given."""
        rows = slice(None) if where is None else where
        totals, sizes = (
            np.einsum("i,ij->j", np.bincount(self._item[rows], v, len(self._counts)), self._counts)
            for v in (values[rows].astype(float), np.ones(len(values))[rows])
        )
        return ratio(totals, sizes)

    def auroc(
        self, labels: np.ndarray, scores: np.ndarray, within: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the AUROC. Rows labelled -1 are left out, a tie counts half, and NaN gives NaN.

        With `within`, rows are compared only if they have the same value of it. The result is then
        NaN unless five items of each label have a row to be compared with.
        """
        if np.isnan(scores[labels >= 0]).any():
            return self.undefined
        if within is not None:
            mixed = np.isin(within, within[labels == 0]) & np.isin(within, within[labels == 1])
            if not enough_of_each(self._item[mixed], labels[mixed]):
                return self.undefined
        strata = (
            [labels] if within is None else [np.where(within == v, labels, -1) for v in set(within)]
        )
        wins, pairs = np.sum([self._wins(stratum, scores) for stratum in strata], axis=0)
        return ratio(wins, pairs)

    def _wins(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the pairs of a 1 and a 0 in which the 1 scores higher, and all such pairs."""
        zeros = np.flatnonzero(labels == 0)
        zeros, ones = zeros[np.argsort(scores[zeros])], np.flatnonzero(labels == 1)
        below = np.zeros((len(zeros) + 1, 1 + DRAWS), np.int32)
        np.cumsum(self._counts[self._item[zeros]], axis=0, out=below[1:])
        left, right = (np.searchsorted(scores[zeros], scores[ones], s) for s in ("left", "right"))
        weights = self._counts[self._item[ones]]
        wins = np.einsum("ij,ij->j", weights, below[left] + below[right], dtype=np.int64) / 2
        return wins, weights.sum(axis=0, dtype=np.int64) * below[-1]


def interval(draws: np.ndarray) -> xr.DataArray:
    """Return the estimate and percentile interval of a `Bootstrap` result, along `bound`.

    The draws in which a ratio is undefined are its most extreme ones. If they would fill a whole
    tail, the interval is NaN.
    """
    finite = np.isfinite(draws[1:])
    enough = finite.mean() >= 0.975
    low, high = np.percentile(draws[1:][finite], [2.5, 97.5]) if enough else (np.nan, np.nan)
    return bounded(draws[0], low, high)


def bounded(estimate: float, low: float, high: float) -> xr.DataArray:
    return xr.DataArray([estimate, low, high], coords={"bound": BOUNDS})


def above(draws: np.ndarray, level: float = 0.0) -> bool:
    """Return whether the whole interval lies above `level`."""
    return bool(interval(draws).sel(bound="low") > level)


def stacked(parts: Mapping[Any, Labelled], dim: str) -> Labelled:
    """Join results along a new `dim`, labelled by their keys in `parts`."""
    joined = xr.concat(list(parts.values()), dim, join="exact", coords="minimal", compat="override")
    return joined.assign_coords({dim: list(parts)})


def seeded(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, and it is {seed}.")
    return np.random.default_rng(seed)


def wilson(flags: np.ndarray) -> xr.DataArray:
    """Return the share of true flags with Wilson's interval, which is valid at 0 and 1 too."""
    test = binomtest(int(flags.sum()), len(flags))
    return bounded(test.statistic, *test.proportion_ci(method="wilson"))


def auroc(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the AUROC of each column of (prompt, run) labels and scores, with no interval."""
    scores = np.broadcast_to(scores, labels.shape)
    ones = labels.sum(axis=0, dtype=np.int64)
    wins = (rankdata(scores, axis=0) * labels).sum(axis=0) - ones * (ones + 1) / 2
    return ratio(wins, ones * (len(labels) - ones))


def cohens_d(labels: np.ndarray, scores: np.ndarray) -> float:
    ones, zeros = scores[labels == 1], scores[labels == 0]
    if min(len(ones), len(zeros)) < 2:
        return np.nan
    pooled = (len(ones) * ones.var() + len(zeros) * zeros.var()) / (len(ones) + len(zeros) - 2)
    return float(ratio(ones.mean() - zeros.mean(), np.sqrt(pooled)))


def enough_of_each(items: np.ndarray, labels: np.ndarray, fewest: int = FEWEST_A_SIDE) -> bool:
    return all(len(set(items[labels == side])) >= fewest for side in (0, 1))


def permutation_p(observed: float, shuffled: np.ndarray) -> float:
    """Return the share of runs that score at least `observed`, counting the observed run too."""
    if not len(shuffled) or np.isnan(observed):
        return np.nan
    return float((1 + (shuffled >= observed - 1e-12).sum()) / (1 + len(shuffled)))


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, giving NaN wherever `bottom` is not positive."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), np.nan)
