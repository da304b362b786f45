"""Flag new prompts with a saved probe, at a threshold that is set on separate prompts."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.sources import InParts, source_of
from analysis.options import ScoreOptions
from analysis.probes import calibrating, score_table, token_scores
from analysis.probes.calibrating import HARMLESS_SETS, labels_for
from analysis.probes.detectors import Detector, logits_of, opened_for, prepared
from analysis.stats.intervals import Bootstrap, enough_of_each, interval, stacked
from analysis.stats.lengths import alarms_by_length
from store import InputError
from store.detectors import SavedProbe
from store.disk.folder import Address
from store.outputs import check_outputs
from store.table import column, seen_before
from store.tokens import KEY

log = logging.getLogger("sbtrace")

# The names of the result, which a user's column must give up.
_OWN = ("logit", "flagged", "fitted_on", "subset", "flagged_share", "prompts", "auroc", "bound")
_OWN_FOR_TOKENS = ("part", "part_logit", "part_auroc", "part_prompts", "tokens_read")


def score(
    probe: Detector,
    cube: Cube,
    *,
    calibrate: Cube | None = None,
    false_alarm_rate: float | None = None,
    alignment: store.Alignment | Address | None = None,
    layer: int | None = None,
    parts: str | Iterable[str] | None = None,
    out: Address | None = None,
) -> xr.Dataset:
    """Score each prompt of a cube with a saved probe, and flag those above a threshold.

    Args:
        probe: A probe, a direction or a vector, or its file.
        cube: The prompts to score, as a cube or its path. In place of activations it may hold the
            scores that `sbtrace.capture(detector=probe)` recorded.
        calibrate: Harmless prompts to set the threshold on. Give a cube, or "neutral", "innocent"
            or "trigger" to take that set out of `cube`. Without this, the threshold is a logit of
            0.
        false_alarm_rate: The largest share of new harmless prompts that may be flagged, on average.
            It needs `calibrate`, and is 0.01 by default.
        alignment: An alignment from `transfer`, or its file, which first moves the probe to the
            cube's model.
        layer: The layer that `probe` reads. A bare vector needs this.
        parts: The parts whose tokens a probe of tokens reads. By default, those that it was fitted
            on.
        out: A .csv or .parquet file to write each prompt's score to.

    Returns:
        A Dataset with each prompt's `logit`, whether it is `flagged`, and whether the probe was
        `fitted_on` it. For the prompts that it was not fitted on, it has each set's
        `flagged_share`, and an `auroc` if there are enough labels. A probe of tokens adds
        `part_logit`, from each part alone, and `store.tokens_of` gives each token's `score`. A
        prompt that has nothing for the probe to read gets a logit of NaN, and is in no rate.

    Raises:
        InputError: If the probe was made for another model; the calibration prompts are too few, or
            were also scored or fitted on; or `out` cannot be written.
    """
    inputs = [probe, cube, calibrate, alignment]
    check_outputs(ScoreOptions(out=out), inputs)
    score_table.check_suffix(out)
    rate = calibrating.rate_for(calibrate, false_alarm_rate)
    fitted = prepared(probe, layer=layer, alignment=alignment, parts=parts)
    cube, source = opened_for(fitted, cube), source_of(fitted)
    settings: dict[str, Any] = {"threshold": 0.0}
    if calibrate is not None:
        cube, harmless = calibrating.split_off(cube, calibrate, fitted)
        settings = _calibrated(fitted, harmless, cube, rate)
    elif alignment is not None or fitted.method == "direction":
        log.warning(
            "A direction or a transferred probe has no threshold of its own. Give --calibrate."
        )

    tokens, taken = None, {*_OWN}
    if isinstance(fitted, store.TokenProbe):
        result, tokens = token_scores.scored(fitted, cube)
        settings |= {"pool": fitted.pool, "parts": ",".join(fitted.parts)}
        taken |= {*_OWN_FOR_TOKENS}
    else:
        result = xr.Dataset({"logit": ("prompt", logits_of(fitted, cube))})
    logits, seen = result["logit"].values, _fitted_on(fitted, cube)
    if (unscored := np.isnan(logits)).any():
        if unscored.all():
            raise InputError(f"The prompts have {source.lacking}. Give others, or other --parts.")
        log.warning("%d prompts have %s, and get no score.", unscored.sum(), source.lacking)
    result = result.assign(
        flagged=("prompt", logits > settings["threshold"]), fitted_on=("prompt", seen)
    ).assign_coords(
        {
            f"{name}_" if name in taken else name: value.variable
            for name, value in cube.coords.items()
            if value.dims == ("prompt",) and name != KEY
        }
    )
    if out is not None:
        score_table.export(token_scores.as_table(result), out)
    counted = ~seen & ~unscored
    rates = _rates(cube.isel(prompt=counted), result.isel(prompt=counted), fitted)
    result = result.merge(rates, compat="override", join="outer").assign_attrs(
        kind="score", **cubes.recipe(cube), layer=fitted.layer, position=source.name, **settings
    )
    return result if tokens is None else store.with_tokens(result, tokens)


def _calibrated(
    probe: SavedProbe, harmless: xr.Dataset, scored: xr.Dataset, rate: float
) -> dict[str, Any]:
    """Return the threshold, and how it was set."""
    logits = logits_of(probe, harmless)
    logits = logits[~np.isnan(logits)]
    settings = {
        "threshold": calibrating.threshold_on(logits, rate),
        "false_alarm_rate": rate,
        "calibration_prompts": len(logits),
    }
    if isinstance(probe, store.TokenProbe):
        # A maximum grows with length, and a mean varies less, so the rate holds only for like ones.
        known, new = (n[n > 0] for n in map(InParts(probe.parts).lengths, (harmless, scored)))
        settings["unlike_in_length"] = int(((new < known.min()) | (new > known.max())).sum())
    return settings


def _fitted_on(probe: SavedProbe, cube: xr.Dataset) -> np.ndarray:
    seen, items = seen_before(probe.fitted_on, cube), cubes.items_of(cube)
    # A training prompt with a greeting in front of it does not count as new.
    seen |= (column(cube, "set", "") == "prefixed") & np.isin(items, items[seen])
    if seen.any():
        log.warning(
            "The probe was fitted on %d of these prompts, so the rates leave them out.", seen.sum()
        )
    return seen


def _rates(cube: xr.Dataset, scores: xr.Dataset, probe: SavedProbe) -> xr.Dataset:
    """Compute the share flagged in each set, label and length, and the contrast set's AUROCs."""
    if not cube.sizes["prompt"]:
        return xr.Dataset()
    labels, sets = labels_for(cube, probe), column(cube, "set", "contrast")
    forced = cubes.forced_rows(cube)  # Their replies belong to another condition.
    labels, sets = np.where(forced, -1, labels), np.where(forced, "forced", sets)
    flagged, source = scores["flagged"].values, source_of(probe)
    names = np.array(
        [f"{s}, label {y}" if y >= 0 else s for s, y in zip(sets, labels, strict=True)]
    )
    items = cubes.items_of(cube)
    bootstrap = Bootstrap(items, 0)
    rates = {
        name: xr.Dataset(
            {
                "flagged_share": bootstrap.share(flagged, names == name),
                "prompts": (names == name).sum(),
            }
        )
        for name in pd.unique(names)
    }
    result, lengths = stacked(rates, "subset"), source.lengths(cube)
    if lengths is not None and np.isfinite(lengths).all():
        harmless = (labels == 0) | np.isin(sets, HARMLESS_SETS)
        result.update(alarms_by_length(lengths[harmless], flagged[harmless], source.unit))
    labels = np.where(sets == "contrast", labels, -1)
    if enough_of_each(items, labels):
        result["auroc"] = interval(bootstrap.auroc(labels, scores["logit"].values))
        if lengths is not None and np.isfinite(lengths).all():
            result["length_auroc"] = interval(bootstrap.auroc(labels, lengths.astype(float)))
        if "part_logit" in scores:
            result.update(token_scores.by_part(scores, items, labels))
    return result
