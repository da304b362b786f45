"""Flag new prompts with a saved probe, at a threshold that is set on separate prompts."""

import csv
import io
import logging
import re
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.probes.detectors import Detector, as_probe, logits_of, threshold_at
from analysis.stats.intervals import Bootstrap, enough_of_each, interval, stacked, wilson
from store import InputError
from store.disk.folder import Address, write_whole
from store.outputs import check_output
from store.table import among, column, fingerprints, seen_before

log = logging.getLogger("sbtrace")

_RATES = ("subset", "flagged_share", "prompts", "auroc", "bound")
_HARMLESS_SETS = ("neutral", "innocent", "trigger")


def score(
    probe: Detector,
    cube: Cube,
    *,
    calibrate: Cube | None = None,
    false_alarm_rate: float | None = None,
    alignment: store.Alignment | Address | None = None,
    layer: int | None = None,
    out: Address | None = None,
    overwrite: bool = False,
) -> xr.Dataset:
    """Score each prompt of a cube with a saved probe, and flag those above a threshold.

    Args:
        probe: A probe, a direction or a vector, or its file.
        cube: The prompts to score, as a cube or its path.
        calibrate: Harmless prompts to set the threshold on. Give a cube, or "neutral", "innocent"
            or "trigger" to take that set out of `cube`. Without this, the threshold is a logit of
            0.
        false_alarm_rate: The largest share of new harmless prompts that may be flagged, on average.
            It needs `calibrate`, and is 0.01 by default.
        alignment: An alignment from `transfer`, or its file, which first moves the probe to the
            cube's model.
        layer: The layer that `probe` reads. A bare vector needs this.
        out: A .csv or .parquet file to write each prompt's score to.
        overwrite: Whether `out` may replace a file of another kind. An input is never replaced.

    Returns:
        A Dataset with each prompt's `logit`, whether it is `flagged`, and whether the probe was
        `fitted_on` it. For the prompts that it was not fitted on, it has each set's
        `flagged_share`, and an `auroc` if there are enough labels.

    Raises:
        InputError: If the probe was made for another model; the calibration prompts are too few, or
            were also scored or fitted on; or `out` cannot be written.
    """
    inputs = [probe, cube, calibrate, alignment]
    check_output(out, "score table", "--out", overwrite=overwrite, inputs=inputs)
    if out is not None and Path(out).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Scores cannot be written as {out}. End --out in .csv or .parquet.")
    if calibrate is None and false_alarm_rate is not None:
        raise InputError("Setting a false-alarm rate takes harmless prompts. Give --calibrate.")
    fitted, cube = as_probe(probe, layer=layer, position=None), cubes.opened(cube)
    if alignment is not None:
        if not isinstance(alignment, store.Alignment):
            alignment = store.Alignment.load(alignment)
        fitted = alignment.carry(fitted)
    threshold, settings = 0.0, {}
    if calibrate is None and (alignment is not None or fitted.method == "direction"):
        log.warning(
            "A direction or a transferred probe has no threshold of its own. Give --calibrate."
        )
    if calibrate is not None:
        rate = 0.01 if false_alarm_rate is None else false_alarm_rate
        cube, harmless = _split(cube, calibrate, fitted)
        threshold = _threshold(logits_of(fitted, harmless), rate)
        settings = {"false_alarm_rate": rate, "calibration_prompts": harmless.sizes["prompt"]}

    logits = logits_of(fitted, cube)
    seen, items = seen_before(fitted.fitted_on, cube), cubes.items_of(cube)
    # A training prompt with a greeting in front of it does not count as new.
    seen |= (column(cube, "set", "") == "prefixed") & np.isin(items, items[seen])
    if seen.any():
        log.warning(
            "The probe was fitted on %d of these prompts, so the rates leave them out.", seen.sum()
        )
    columns = {
        name: value.variable for name, value in cube.coords.items() if value.dims == ("prompt",)
    }
    own = {"logit": logits, "flagged": logits > threshold, "fitted_on": seen}
    result = xr.Dataset(
        {name: ("prompt", values) for name, values in own.items()},
        {f"{name}_" if name in (*own, *_RATES) else name: value for name, value in columns.items()},
    )
    if out is not None:
        _export(result.to_dataframe().reset_index(), out)
    return result.merge(
        _rates(cube.isel(prompt=~seen), logits[~seen], threshold, fitted)
    ).assign_attrs(
        kind="score",
        **cubes.recipe(cube),
        layer=fitted.layer,
        position=fitted.position,
        threshold=threshold,
        **settings,
    )


def _split(cube: xr.Dataset, calibrate: Cube, probe: store.Probe) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the prompts to score, and the harmless prompts to set the threshold on."""
    if isinstance(calibrate, str) and calibrate in _HARMLESS_SETS:
        chosen = column(cube, "set", "") == calibrate
        cube, harmless = cube.isel(prompt=~chosen), cube.isel(prompt=chosen)
    else:
        harmless = cubes.opened(calibrate)
        positive = (column(harmless, "label", -1) == 1) | (_labels(harmless, probe) == 1)
        if positive.any():
            log.warning("%d calibration prompts are labelled 1, and are left out.", positive.sum())
        harmless = harmless.isel(prompt=~positive)
    used = [*probe.fitted_on, *fingerprints(cube)]
    if repeats := among(used, harmless).sum():
        raise InputError(
            f"{repeats} calibration prompts are also scored, or were fitted on. "
            "Give --calibrate separate prompts."
        )
    return cube, harmless


def _labels(cube: xr.Dataset, probe: store.Probe) -> np.ndarray:
    """Label prompts by the column that the probe was fitted to, or with -1 if the cube lacks it."""
    if probe.label not in cube.variables:
        return np.full(cube.sizes["prompt"], -1)
    return cubes.labels_of(cube, probe.label, probe.classes)


def _threshold(harmless: np.ndarray, rate: float) -> float:
    if not 0 < rate < 1:
        raise InputError(f"--false-alarm-rate must lie between 0 and 1, and it is {rate}.")
    # A new harmless prompt is equally likely to take any rank among these, so it is counted as
    # one more of them.
    if rate * (len(harmless) + 1) < 1 - 1e-9:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {np.ceil(1 / rate - 1 - 1e-9):.0f} calibration "
            f"prompts, and there are {len(harmless)}. Add more, or raise the rate."
        )
    return threshold_at(np.append(harmless, np.inf), rate)


def _rates(
    cube: xr.Dataset, logits: np.ndarray, threshold: float, probe: store.Probe
) -> xr.Dataset:
    """Compute the share flagged in each set and label, and the AUROC on the contrast set."""
    labels, sets = _labels(cube, probe), column(cube, "set", "contrast")
    names = np.array(
        [f"{s}, label {y}" if y >= 0 else s for s, y in zip(sets, labels, strict=True)]
    )
    rates = {
        name: xr.Dataset(
            {
                "flagged_share": wilson(logits[names == name] > threshold),
                "prompts": (names == name).sum(),
            }
        )
        for name in pd.unique(names)
    }
    result = stacked(rates, "subset") if rates else xr.Dataset()
    items, labels = cubes.items_of(cube), np.where(sets == "contrast", labels, -1)
    if enough_of_each(items, labels):
        result["auroc"] = interval(Bootstrap(items, 0).auroc(labels, logits))
    return result


def _export(table: pd.DataFrame, path: Address) -> None:
    buffer = io.BytesIO()
    if Path(path).suffix.lower() == ".parquet":
        table.to_parquet(buffer, index=False)
    else:
        safe = table.map(_as_text).rename(columns=_as_text)
        # Quoting stops a spreadsheet from starting a new cell at a semicolon or a tab in the text.
        safe.to_csv(buffer, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
    write_whole(path, buffer.getvalue())


def _as_text(cell: object) -> object:
    """Put an apostrophe in front of a cell that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if risky else cell
