"""Show whether a detector's false alarms depend on the length of what it reads."""

import numpy as np
import xarray as xr

from analysis.stats.intervals import wilson

MOST_BANDS = 4
FEWEST_IN_A_BAND = 10


def length_bands(lengths: np.ndarray) -> np.ndarray:
    """Number each row's band of length. Bands are about equally full, and never split a length."""
    count = int(np.clip(len(lengths) // FEWEST_IN_A_BAND, 1, MOST_BANDS))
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
    band = length_bands(lengths)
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
