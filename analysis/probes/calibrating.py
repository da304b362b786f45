"""Set a saved probe's threshold on harmless prompts."""

import logging

import numpy as np
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.probes.detectors import opened_for, threshold_at
from store import InputError
from store.detectors import SavedProbe
from store.table import among, column, fingerprints

log = logging.getLogger("sbtrace")

HARMLESS_SETS = ("neutral", "innocent", "trigger")


def rate_for(calibrate: Cube | None, rate: float | None) -> float:
    """Check the false-alarm rate that was asked for, or give the default."""
    if calibrate is None and rate is not None:
        raise InputError("Setting a false-alarm rate takes harmless prompts. Give --calibrate.")
    if rate is not None and not 0 < rate < 1:
        raise InputError(f"--false-alarm-rate must lie between 0 and 1, and it is {rate}.")
    return 0.01 if rate is None else rate


def split_off(
    cube: xr.Dataset, calibrate: Cube, probe: SavedProbe
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the prompts to score, and the harmless prompts to set the threshold on."""
    if isinstance(calibrate, str) and calibrate in HARMLESS_SETS:
        chosen = column(cube, "set", "") == calibrate
        cube, harmless = cube.isel(prompt=~chosen), cube.isel(prompt=chosen)
    else:
        harmless = opened_for(probe, calibrate)
        positive = (column(harmless, "label", -1) == 1) | (labels_for(harmless, probe) == 1)
        if positive.any():
            log.warning("%d calibration prompts are labelled 1, and are left out.", positive.sum())
        harmless = harmless.isel(prompt=~positive & ~cubes.forced_rows(harmless))
    used = [*probe.fitted_on, *fingerprints(cube)]
    if repeats := among(used, harmless).sum():
        raise InputError(
            f"{repeats} calibration prompts are also scored, or were fitted on. "
            "Give --calibrate separate prompts."
        )
    return cube, harmless


def labels_for(cube: xr.Dataset, probe: SavedProbe) -> np.ndarray:
    """Label prompts by the column that the probe was fitted to, or with -1 if the cube lacks it."""
    if probe.label not in cube.variables:
        return np.full(cube.sizes["prompt"], -1)
    return cubes.labels_of(cube, probe.label, probe.classes)


def threshold_on(harmless: np.ndarray, rate: float) -> float:
    """Return the threshold that new prompts like these exceed at no more than this rate."""
    # A new harmless prompt is equally likely to take any rank among these, so it is counted as
    # one more of them.
    if rate * (len(harmless) + 1) < 1 - 1e-9:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {np.ceil(1 / rate - 1 - 1e-9):.0f} calibration "
            f"prompts, and there are {len(harmless)}. Add more, or raise the rate."
        )
    return threshold_at(np.append(harmless, np.inf), rate)
