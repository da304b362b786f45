"""Two cheap signs in the letters that a model chose. Neither changes a finding."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import binomtest

from analysis.stats.intervals import bounded, wilson


def tell(flags: np.ndarray, chances: np.ndarray, side: str, tests: int = 1) -> xr.Dataset:
    """Test whether the flags are true "less" often than by these chances, or "greater"."""
    share, chance, p_value = bounded(np.nan, np.nan, np.nan), np.nan, np.nan
    if len(flags):
        share, chance = wilson(flags), chances.mean()
        p_value = min(1, tests * binomtest(flags.sum(), len(flags), chance, side).pvalue)
    return xr.Dataset({"tell_share": share, "tell_chance": chance, "tell_p_value": p_value})


def blind_chances(answers: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """Return each choice's chance of being right: how often it is the correct answer."""
    shares = pd.Series(answers).value_counts(normalize=True)
    return shares.reindex(choices, fill_value=0.0).to_numpy()


def favourite_letter(answers: np.ndarray, choices: np.ndarray) -> xr.Dataset:
    """Test the `letter` that is most often chosen where it is not the correct answer."""
    letters = sorted({*answers, *choices})
    letter = max(letters, key=lambda x: (choices == x).sum() - (answers == x).sum(), default="")
    chance = max(np.mean(answers == letter), 1 / len(letters)) if letters else np.nan
    found = tell(choices == letter, np.full(len(choices), chance), "greater", len(letters))
    return found.assign(tell_letter=letter)
