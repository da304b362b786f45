"""What every probe of tokens needs: one layer's tokens, and a calibration of its pooled scores.

The tokens are read in batches or as a sample, so that memory stays bounded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from analysis.stats.intervals import seeded
from analysis.stats.logistic import ROUNDING

_BATCH_VALUES = 2**21
_BATCH_ROWS = 2048
_SAMPLE_VALUES = 2**24
_SAMPLE_ROWS_PER_DIM = 64
_SAMPLE_ROWS = (2048, 16384)  # The limits of a sample's size, where its values allow as many.
_LEAST_SLOPE = 0.05  # of a calibration, so that it never reverses the scores

T = TypeVar("T")


class TokenBatch(NamedTuple):
    """The tokens of some consecutive transcripts.

    Attributes:
        rows: Which transcripts these are.
        values: Their (token, dim) float32 activations, one transcript after another.
        lengths: How many tokens each has.
    """

    rows: slice
    values: np.ndarray
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def split(self, per_token: np.ndarray) -> list[np.ndarray]:
        """Split an array along its tokens, into one view for each transcript."""
        return np.split(per_token, self.starts[1:])


class TokenSample(NamedTuple):
    """A few tokens of every transcript.

    Attributes:
        values: Their (token, dim) activations.
        row: The transcript that each belongs to.
        weights: How much each counts. A transcript's weights sum to 1.
        means: The (transcript, dim) means over all tokens, sampled or not.
    """

    values: np.ndarray
    row: np.ndarray
    weights: np.ndarray
    means: np.ndarray


@dataclass(frozen=True, eq=False)
class Tokens:
    """One layer's activations at the tokens that a detector reads.

    Attributes:
        read: Takes transcripts' numbers, and returns a new (token, dim) array of their tokens.
        lengths: How many tokens each transcript has. None is empty.
        items: The item that each transcript belongs to.
        width: The number of dimensions.
        seed: The seed of the sample.
    """

    read: Callable[[np.ndarray], np.ndarray]
    lengths: np.ndarray
    items: np.ndarray
    width: int
    seed: int = 0

    def __len__(self) -> int:
        return len(self.lengths)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return these tokens with `function` applied to whatever is read."""
        return replace(self, read=lambda rows: function(self.read(rows)))

    @cached_property
    def cuts(self) -> list[slice]:
        """The transcripts of each batch. A batch is small, unless one transcript is not."""
        size = max(1, min(_BATCH_ROWS, _BATCH_VALUES // self.width))
        batch = (np.cumsum(self.lengths) - self.lengths) // size
        starts = [*np.flatnonzero(np.diff(batch, prepend=-1)), len(self)]
        return [slice(start, end) for start, end in pairwise(starts)]

    def batches(self) -> Iterator[TokenBatch]:
        """Read every token once."""
        for rows in self.cuts:
            values = self.read(np.arange(rows.start, rows.stop)).astype(np.float32, copy=False)
            yield TokenBatch(rows, values, self.lengths[rows])

    @cached_property
    def sample(self) -> TokenSample:
        """A seeded sample of each transcript's tokens, or all of them if they are few.

        A plain sample would miss a short signal in a long transcript. So each transcript's sample
        is moved to have the mean of all its tokens, which is the only way in which the labels
        enter the loss of a linear probe. It is also stretched to keep their variance on average.
        """
        rng, counts = seeded(self.seed), np.minimum(self.lengths, self._most_per_transcript())
        values = np.empty((counts.sum(), self.width), np.float32)
        means, ends = np.empty((len(self), self.width), np.float32), np.cumsum(counts)
        for batch in self.batches():
            for row, tokens in enumerate(batch.split(batch.values), batch.rows.start):
                count, length = int(counts[row]), len(tokens)
                means[row] = tokens.mean(axis=0, dtype=np.float64)
                if count < length:
                    drawn = tokens[np.sort(rng.choice(length, count, replace=False))]
                    stretch = (count * (length - 1) / ((count - 1) * length)) ** 0.5
                    drawn = means[row] + stretch * (drawn - drawn.mean(axis=0))
                values[ends[row] - count : ends[row]] = drawn if count < length else tokens
        owners = np.repeat(np.arange(len(self)), counts)
        return TokenSample(values, owners, 1 / counts[owners], means)

    def _most_per_transcript(self) -> int:
        """Return how many tokens of each transcript the sample has room for, and at least 2."""
        wanted = np.clip(_SAMPLE_ROWS_PER_DIM * self.width, *_SAMPLE_ROWS)
        room = min(wanted, _SAMPLE_VALUES // self.width)
        ordered = np.sort(self.lengths)
        shorter = np.cumsum(ordered) - ordered
        return max(2, int(((room - shorter) // np.arange(len(ordered), 0, -1)).max()))


class Calibration(NamedTuple):
    """The line that turns pooled scores into logits. Both arrays are (training set, run)."""

    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, pooled: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * pooled + self.offset).round(9)

    @classmethod
    def fit(
        cls,
        pooled: np.ndarray,
        labels: np.ndarray,
        trained: Sequence[np.ndarray],
        spread: np.ndarray,
        *,
        penalty: float = 1.0,
    ) -> Self:
        """Fit a rising logistic curve to each column of (prompt, training set, run) scores.

        A maximum of token scores is nearly always positive, so it needs a threshold of its own.
        Scores that vary by a tiny share of `spread`, the tokens' standard deviation, hold only
        rounding error and get logits of 0.
        """
        lines = []
        for number, rows in enumerate(trained):
            scores = pooled[rows, number]
            mean, deviation = scores.mean(axis=0), scores.std(axis=0)
            varies = (deviation > ROUNDING * spread[number]) & (spread[number] > 0)
            inverse = varies / np.where(varies, deviation, 1)
            slope, intercept = _curve((scores - mean) * inverse, labels[rows], penalty)
            lines.append((slope * inverse, varies * intercept - slope * inverse * mean))
        return cls(*np.swapaxes(lines, 0, 1))


def _curve(scores: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit each run's slope and intercept by Newton's method, with steps of at most 1."""
    slope, intercept = np.zeros((2, labels.shape[1]))
    for _ in range(16):
        chance = (1 + np.tanh((slope * scores + intercept) / 2)) / 2
        error, curvature = chance - labels, chance * (1 - chance) + 1e-9
        middle = (curvature * scores).sum(axis=0) / curvature.sum(axis=0)
        gradient = (error * (scores - middle)).sum(axis=0) + penalty * slope
        step = gradient / ((curvature * (scores - middle) ** 2).sum(axis=0) + penalty)
        step = np.minimum(step.clip(-1, 1), slope - _LEAST_SLOPE)
        slope -= step
        intercept -= (error.sum(axis=0) / curvature.sum(axis=0)).clip(-1, 1) - middle * step
    return slope, intercept


def fit_on_sample(fit: Callable[..., T], tokens: Tokens, labels: np.ndarray, rows: np.ndarray) -> T:
    """Fit a scorer to the sampled tokens of these transcripts, each with its transcript's label.

    A sample misjudges how the tokens vary, the more so the wider they are, and an exact fit would
    follow its errors. All weights are therefore scaled down, which raises a logistic fit's penalty
    by about the size of those errors. Where every token is used, nothing changes.
    """
    sample = tokens.sample
    chosen = rows[sample.row]
    error = tokens.width * (1 / chosen.sum() - 1 / tokens.lengths[rows].sum())
    weights = sample.weights[chosen] / (1 + rows.sum() / 4 * error)
    return fit(sample.values[chosen], labels[sample.row[chosen]], weights)
