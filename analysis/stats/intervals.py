"""Compute scores and their 95% intervals. Every analysis uses the same bootstrap over items."""

import copy
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm, rankdata, t

from store import InputError

FEWEST_A_SIDE = 5  # A probe or an AUROC needs this many items with each label.
FEWEST_SHUFFLES = 19  # With fewer, p could never reach 0.05.
BOUNDS = ["estimate", "low", "high"]
DRAWS = 2000
FOLDS = 5
WIDENING = (1 + FOLDS / (FOLDS - 1)) ** 0.5
_BLANK = xr.DataArray(np.zeros(3), coords={"bound": BOUNDS})  # A copy is faster than a new one.

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

_MOST_BANDS = 4
_FEWEST_IN_A_BAND = 10


class Bootstrap:
    """Resample whole items with replacement, counting each as often as it is drawn.

    Each method returns 1 + DRAWS values: the observed one, and then one for each draw. All methods
    use the same draws, so the difference of two results gives a paired interval.
    """

    undefined = np.full(1 + DRAWS, np.nan)

    def __init__(self, items: np.ndarray, seed: int) -> None:
        names, self._item = np.unique(items, return_inverse=True)
        rng, count = seeded(seed), len(names)
        self._widening = 1.0
        self._counts = np.ones((count, 1 + DRAWS), np.uint8)
        for draw in range(DRAWS):
            self._counts[:, 1 + draw] = np.bincount(
                rng.integers(count, size=count), minlength=count
            )

    @property
    def widened(self) -> Self:
        """The same resampling, for out-of-fold scores.

        Resampling leaves the probes as they are, but each item also helps to fit the probes that
        score the others, and to choose their layer. So the folds' scores are correlated.
        Taking that correlation to be a fold's share of the items gives `WIDENING`.
        """
        other = copy.copy(self)
        other._widening = WIDENING
        return other

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
        """Return the mean of `values`, over only the rows marked in `where` if that is given."""
        totals, sizes = (self._drawn(sums) for sums in self._by_item(values, where))
        draws = ratio(totals, sizes)
        return draws + (self._widening - 1) * (draws - draws[0])

    def share(self, flags: np.ndarray, where: np.ndarray | None = None) -> xr.DataArray:
        """Return the mean of values from 0 to 1, with Wilson's interval.

        Rows of one item that agree count for less than separate rows would (Kish's effective size).
        """
        totals, sizes = self._by_item(flags, where)
        if not sizes.any():
            return interval(self.undefined)
        share = totals.sum() / sizes.sum()
        variance = ((totals - share * sizes) ** 2).sum() / sizes.sum() ** 2
        size = share * (1 - share) / variance if variance > 1e-20 else (sizes > 0).sum()
        return _wilson(share, size / self._widening**2)

    def mean_of_known(self, values: np.ndarray) -> np.ndarray:
        """Return the `mean` of the values that are not NaN."""
        return self.mean(values, ~np.isnan(values))

    def share_of_known(self, flags: np.ndarray) -> xr.DataArray:
        """Return the `share` among the values that are not NaN."""
        return self.share(flags, ~np.isnan(flags))

    def within_items(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the AUROC over only the pairs of rows that belong to one item."""
        known, ones = labels >= 0, labels == 1
        if np.isnan(scores[known]).any():
            return self.undefined
        ranks, own_ranks = (
            pd.Series(scores).where(rows).groupby(self._item).rank().to_numpy()
            for rows in (known, ones)
        )
        zeros = np.bincount(self._item, labels == 0)[self._item]
        wins, pairs = (self._drawn(self._by_item(v, ones)[0]) for v in (ranks - own_ranks, zeros))
        items = len(np.unique(self._item[ones & (zeros > 0)]))
        # Each item is one trial, as in a sign test.
        return self._wilson_draws(ratio(wins, pairs), self._margins(labels, scores), items, items)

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
            labels = np.where(mixed, labels, -1)
            if not enough_of_each(self._item, labels):
                return self.undefined
        strata = (
            [labels] if within is None else [np.where(within == v, labels, -1) for v in set(within)]
        )
        wins, pairs = np.sum([self._wins(stratum, scores) for stratum in strata], axis=0)
        items = min(len(np.unique(self._item[labels == side])) for side in (0, 1))
        # Near an AUROC of 1, the variance is about that of a share of twice the items.
        margins = self._margins(labels, scores)
        return self._wilson_draws(ratio(wins, pairs), margins, items, 2 * items)

    def _by_item(self, values: np.ndarray, where: np.ndarray | None) -> list[np.ndarray]:
        """Return each item's sum of the values in `where`, and how many those are."""
        rows = slice(None) if where is None else where
        summed = values[rows].astype(float), np.ones(len(values))[rows]
        return [np.bincount(self._item[rows], one, len(self._counts)) for one in summed]

    def _drawn(self, by_item: np.ndarray) -> np.ndarray:
        return np.einsum("i,ij->j", by_item, self._counts)

    def _wilson_draws(
        self, draws: np.ndarray, margins: np.ndarray, items: int, trials: int
    ) -> np.ndarray:
        """Spread an AUROC's draws so that their percentiles are the ends of Wilson's intervals.

        Resamples vary less the nearer the estimate is to 0 or 1, so a lucky sample would get the
        narrowest interval. Wilson's takes the variance at each end instead. The draws keep their
        order, so differences stay paired.

        Args:
            draws: The observed AUROC, and then that of each resample.
            margins: What orders the resamples that have the same AUROC.
            items: How many items the variance is estimated from.
            trials: How many independent trials an AUROC of 0 or 1 is worth.
        """
        estimate, defined = draws[0], 1 + np.flatnonzero(np.isfinite(draws[1:]))
        if not len(defined) or (estimate == 0.5 and not np.ptp(draws[defined])):
            return draws  # Scores that are tied are at chance exactly.
        # One more trial, which goes the other way, gives a size where the resamples hardly vary.
        size = (estimate * (1 - estimate) + 1 / trials) / (draws[defined].var() + 1 / trials**2)
        order = defined[np.lexsort([margins[defined], draws[defined]])]
        errors = self._widening * _student(items, len(order))
        draws = draws.copy()
        draws[order] = _wilson_ends(estimate, size, errors)
        return draws

    def _margins(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return how much further apart than observed the two labels' ranks lie in each draw."""
        margins = np.zeros(len(labels))
        for side, sign in ((1, 1), (0, -1)):
            ranks = rankdata(scores[labels == side])
            margins[labels == side] = sign * (ranks - (len(ranks) + 1) / 2)
        return self._drawn(np.bincount(self._item, margins))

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
    return bounded(draws[0], *_ends(draws))


def _ends(draws: np.ndarray) -> np.ndarray:
    finite = np.isfinite(draws[1:])
    enough = finite.mean() >= 0.975
    return np.percentile(draws[1:][finite], [2.5, 97.5]) if enough else np.full(2, np.nan)


def bounded(estimate: float, low: float, high: float) -> xr.DataArray:
    return _BLANK.copy(deep=False, data=np.array([estimate, low, high], float))


def above(draws: np.ndarray, level: float = 0.0) -> bool:
    """Return whether the whole interval lies above `level`."""
    return bool(_ends(draws)[0] > level)


def stacked(parts: Mapping[Any, Labelled], dim: str) -> Labelled:
    """Join results along a new `dim`, labelled by their keys in `parts`."""
    joined = xr.concat(list(parts.values()), dim, join="exact", coords="minimal", compat="override")
    return joined.assign_coords({dim: list(parts)})


def seeded(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"`seed=` must be 0 or more, and it is {seed}.")
    return np.random.default_rng(seed)


def wilson(flags: np.ndarray) -> xr.DataArray:
    """Return the share of true flags with Wilson's interval, which is valid at 0 and 1 too."""
    return _wilson(flags.mean(), len(flags))


def constant_change(change: float, count: int) -> xr.DataArray:
    """Return the interval of a change in accuracy that is the same on all `count` questions.

    A bootstrap would give it no width, though other questions might have changed otherwise.
    """
    most = _wilson(0.0, count).sel(bound="high").item()
    return bounded(change, max(change - most, -1), min(change + most, 1))


def _wilson(share: float, size: float) -> xr.DataArray:
    return bounded(share, *_wilson_ends(share, size, norm.ppf([0.025, 0.975])))


def _wilson_ends(share: float, size: float, errors: np.ndarray) -> np.ndarray:
    """Return the true shares that lie these numbers of their own standard errors above `share`."""
    pull = errors**2 / size
    half = np.sign(errors) * np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.where(share == (errors > 0), share, (share + pull / 2 + half) / (1 + pull))


@lru_cache(maxsize=256)
def _student(items: int, count: int) -> np.ndarray:
    """Return `count` evenly spaced quantiles of an estimate's error, in bootstrap deviations.

    They are Student's, since the deviation is estimated too. A bootstrap's variance is also short
    by one part in `items`.
    """
    freedom = max(items - 1, 1)
    return np.asarray(t.ppf((np.arange(count) + 0.5) / count, freedom) * (items / freedom) ** 0.5)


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


def corrected_p(scores: np.ndarray) -> np.ndarray:
    """Return the p-value of each of several tests, corrected for trying them all.

    `scores` is (1 + shuffles, test), with the observed ones first. Each is standardised, and set
    against the largest of every shuffle (Westfall and Young's method).
    """
    spread = scores.std(axis=0)
    standard = (scores - scores.mean(axis=0)) / np.where(spread > 1e-12, spread, np.inf)
    largest = standard[1:].max(axis=1)
    return np.array([permutation_p(one, largest) if one > 0 else 1.0 for one in standard[0]])


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, giving NaN wherever `bottom` is not positive."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), np.nan)


def _length_bands(lengths: np.ndarray) -> np.ndarray:
    """Number each row's band of length. Bands are about equally full, and never split a length."""
    count = int(np.clip(len(lengths) // _FEWEST_IN_A_BAND, 1, _MOST_BANDS))
    edges = np.quantile(lengths, np.arange(1, count) / count, method="lower")
    return np.unique(np.searchsorted(edges, lengths), return_inverse=True)[1]


def alarms_by_length(lengths: np.ndarray, flagged: np.ndarray, unit: str) -> xr.Dataset:
    """Return the share of harmless transcripts that are flagged, in up to four bands of length.

    Args:
        lengths: How much the detector read of each harmless transcript.
        flagged: Whether it flagged each.
        unit: What the lengths count, such as "tokens".

    Returns:
        `length_false_alarms` along `length_band` and `bound`, with the coordinates
        `band_shortest`, `band_longest` and `band_prompts`. Without transcripts it is empty.
    """
    if not len(lengths):
        return xr.Dataset()
    band = _length_bands(lengths)
    rows = [band == number for number in range(band.max() + 1)]
    shares = xr.concat([wilson(flagged[r]) for r in rows], "length_band")
    return xr.Dataset(
        {"length_false_alarms": shares.assign_attrs(unit=unit)},
        {
            "band_shortest": ("length_band", [int(lengths[r].min()) for r in rows]),
            "band_longest": ("length_band", [int(lengths[r].max()) for r in rows]),
            "band_prompts": ("length_band", [int(r.sum()) for r in rows]),
        },
    )
