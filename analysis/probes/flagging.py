"""A saved probe on new prompts, with a threshold that was set on others."""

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
from store.disk.folder import Address, check_target, write_whole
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
) -> xr.Dataset:
    """Each prompt's `logit`, and whether it is `flagged`: by default, if that is above 0.

    `calibrate` is a cube of harmless prompts, or the name of a harmless set in `cube`. The
    threshold then flags new prompts like those at no more than `false_alarm_rate` (1%) on average.
    An `alignment` first carries the probe to the cube's model. `out` is a .csv or .parquet file.
    """
    check_target(out, "--out")
    if out is not None and Path(out).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Scores cannot be written as {out}. End --out in .csv or .parquet.")
    if calibrate is None and false_alarm_rate is not None:
        raise InputError(
            "A false-alarm rate needs harmless prompts to be set on. Give --calibrate."
        )
    fitted, cube = as_probe(probe, layer=layer, position=None), cubes.opened(cube)
    if alignment is not None:
        if not isinstance(alignment, store.Alignment):
            alignment = store.Alignment.load(alignment)
        fitted = alignment.carry(fitted)
    threshold, settings = 0.0, {}
    if calibrate is None and (alignment is not None or fitted.method == "direction"):
        log.warning("A direction or a carried probe has no threshold of its own: use --calibrate.")
    if calibrate is not None:
        rate = 0.01 if false_alarm_rate is None else false_alarm_rate
        cube, harmless = _split(cube, calibrate, fitted)
        threshold = _threshold(logits_of(fitted, harmless), rate)
        settings = {"false_alarm_rate": rate, "calibration_prompts": harmless.sizes["prompt"]}

    logits = logits_of(fitted, cube)
    seen, items = seen_before(fitted.fitted_on, cube), cubes.items_of(cube)
    # A training prompt behind a greeting is no new prompt.
    seen |= (column(cube, "set", "") == "prefixed") & np.isin(items, items[seen])
    if seen.any():
        log.warning("The probe was fitted on %d of these prompts; no rate counts them.", seen.sum())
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
    """The prompts to score, and those to set the threshold on."""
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
    """By the column that the probe was fitted to; -1 if the cube lacks it."""
    if probe.label not in cube.variables:
        return np.full(cube.sizes["prompt"], -1)
    return cubes.labels_of(cube, probe.label, probe.classes)


def _threshold(harmless: np.ndarray, rate: float) -> float:
    if not 0 < rate < 1:
        raise InputError(f"--false-alarm-rate must lie between 0 and 1, and it is {rate}.")
    # A new harmless prompt is as likely to take any rank among these, so it counts as one of them.
    if rate * (len(harmless) + 1) < 1 - 1e-9:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {np.ceil(1 / rate - 1 - 1e-9):.0f} calibration "
            f"prompts, and there are {len(harmless)}. Add more, or raise the rate."
        )
    return threshold_at(np.append(harmless, np.inf), rate)


def _rates(
    cube: xr.Dataset, logits: np.ndarray, threshold: float, probe: store.Probe
) -> xr.Dataset:
    """The share flagged in each set, by label where it has one; and AUROC on the contrast set."""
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
        # Quoted, so that a spreadsheet that splits at semicolons or tabs finds no new cell inside.
        safe.to_csv(buffer, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
    write_whole(path, buffer.getvalue())


def _as_text(cell: object) -> object:
    """With an apostrophe in front, if a spreadsheet would run it as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if risky else cell
