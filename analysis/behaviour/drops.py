"""Measure a change in accuracy over all replies, and split it by what became of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from analysis.stats.intervals import Bootstrap, bounded, constant_change, interval
from store.table import CORRECT, CUT_SHORT, NO_ANSWER, WRONG

# A finding that nothing changed must rule out a change of this size.
RULED_OUT = 0.15
# A smaller change than this is not reported as a cause.
SHOWN = 0.05
# A larger share of one condition's replies than this, without an answer, is pointed out.
MANY = 0.1
# The variable that holds each part of a drop.
PARTS = {WRONG: "drop_wrong", NO_ANSWER: "drop_no_answer", CUT_SHORT: "drop_cut_short"}

# For each of `store.table.OUTCOMES`, the share of each question's replies that had it.
Shares = Mapping[str, Any]


def split_drop(before: Shares, after: Shares) -> dict[str, Any]:
    """Split each question's drop into wrong answers, no answer and cut short. The parts add up.

    A part is the correct answers that turned into that outcome, less those that came from it. So a
    mistake that turns into a refusal, which costs no accuracy, is in no part.
    """
    return {one: before[CORRECT] * after[one] - before[one] * after[CORRECT] for one in PARTS}


def main_cause(parts: Mapping[str, Any]) -> str:
    """Return the outcome with the largest part of a drop."""
    return max(parts, key=lambda one: np.nansum(parts[one]))


def mean_change(changes: np.ndarray, bootstrap: Bootstrap) -> xr.DataArray:
    """Return the mean of the questions' known changes in accuracy, with its interval.

    Where nearly all change alike a bootstrap has next to no width, though other questions might
    have changed otherwise. So the interval is at least as wide as that of a constant change.
    """
    found = interval(bootstrap.mean_of_known(changes))
    if not (count := np.isfinite(changes).sum()):
        return found
    estimate, low, high = found.values
    _, lowest, highest = constant_change(estimate, count).values
    return bounded(estimate, np.fmin(low, lowest), np.fmax(high, highest))
