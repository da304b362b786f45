"""Flag new prompts with a saved probe, at a threshold that is set on other, harmless prompts."""

import logging
import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import SANDBAGGED, Cube
from analysis.inputs.sources import InParts, source_of
from analysis.options import TASK_RATE, ScoreOptions
from analysis.probes import score_table
from analysis.probes.detectors import (
    check_on,
    logits_of,
    opened_for,
    prepared,
    scored_tokens,
)
from analysis.stats.intervals import Bootstrap, alarms_by_length, enough_of_each, interval, stacked
from analysis.stats.thresholds import fewest_for, out_of_fold_thresholds, threshold_for_new
from store import InputError
from store.allowing import allowed_attr
from store.detectors import GivenDetector, SavedProbe
from store.options import takes
from store.outputs import check_outputs
from store.table import among, column, fingerprints, seen_before
from store.tokens import KEY

log = logging.getLogger("sbtrace")

# The names of the result, which a user's column must give up.
_OWN = ("logit", "flagged", "fitted_on", "subset", "flagged_share", "prompts", "auroc", "bound")
_OWN_FOR_TOKENS = ("part", "part_logit", "part_auroc", "part_prompts", "tokens_read")

_FOLDS = 50  # Nothing is fitted, so nearly all of the other questions can set each one's threshold.
HARMLESS_SETS = ("neutral", "innocent", "trigger")
_DEFAULT_RATE = 0.01  # of false alarms, with separate prompts


@takes(ScoreOptions)
def score(probe: GivenDetector, cube: Cube, **keywords: Any) -> xr.Dataset:
    """Score each prompt of a cube with a saved probe, and flag those above a threshold.

    Args:
        probe: A probe, a direction or a vector, or anything else that `store.as_detector` takes.
        cube: The prompts to score, as a cube or its path. In place of activations it may hold the
            scores that `sbtrace.capture(detector=probe)` recorded.

    Returns:
        A Dataset with each prompt's `logit`, whether it is `flagged`, and whether the probe was
        `fitted_on` it. If no threshold could be set, there is no `flagged`. For the prompts that it
        was not fitted on, it has each set's `flagged_share`, and an `auroc` if there are enough
        labels. A probe of tokens adds `part_logit`, from each part alone, and `store.tokens_of`
        gives each token's `score`. A prompt that has nothing for the probe to read gets a logit of
        NaN, and is in no rate.

    Raises:
        InputError: If the probe was made for another model or under other settings; the calibration
            prompts are missing or too few, or were also scored or fitted on; or `out` cannot be
            written.
    """
    options = ScoreOptions(**keywords)
    fitted, allowed = _checked_probe(probe, options, cube)
    cube, source = opened_for(fitted, cube), source_of(fitted)
    allowed += check_on(fitted, cube, options)
    settings: dict[str, Any] = {}
    if options.calibrate is not None:
        cube, harmless = _split_off(cube, options.calibrate, fitted)
        allowed += check_on(fitted, harmless, options)
        settings = _calibrated(fitted, harmless, cube, options.false_alarm_rate or _DEFAULT_RATE)
    elif options.allow_uncalibrated:
        settings, allowed = {"threshold": 0.0}, [*allowed, "allow_uncalibrated"]

    tokens, taken, pooling = None, {*_OWN, "digest"}, {}
    if isinstance(fitted, store.TokenProbe):
        result, tokens = scored_tokens(fitted, cube)
        pooling = {"pool": fitted.pool, "parts": ",".join(fitted.parts)}
        taken |= {*_OWN_FOR_TOKENS}
    else:
        result = xr.Dataset({"logit": ("prompt", logits_of(fitted, cube))})
    logits, seen = result["logit"].values, _fitted_on(fitted, cube)
    if (unscored := np.isnan(logits)).any():
        if unscored.all():
            raise InputError(f"The prompts have {source.lacking}. Give others, or other `parts=`.")
        log.warning("%d prompts have %s, and get no score.", unscored.sum(), source.lacking)
    # A log's grade, or any other column named score, would be taken for the probe's.
    renamed = {name: f"{name}_" for name in taken} | {"score": "source_score"}
    thresholds = settings.get("threshold")
    if thresholds is None:
        known = np.where(seen, np.nan, logits)
        thresholds, settings = _on_its_own(fitted, cube, known, options.false_alarm_rate)
    if "threshold" in settings:
        result["flagged"] = "prompt", logits > thresholds
    result = result.assign(fitted_on=("prompt", seen)).assign_coords(
        {
            renamed.get(str(name), name): value.variable
            for name, value in cube.coords.items()
            if value.dims == ("prompt",) and name != KEY
        }
    )
    if options.out is not None:
        score_table.export(_as_table(result).assign(digest=score_table.digests(cube)), options.out)
    counted = ~seen & ~unscored
    rates = _rates(cube.isel(prompt=counted), result.isel(prompt=counted), fitted)
    result = result.merge(rates, compat="override", join="outer").assign_attrs(
        kind="score", **cubes.recipe(cube), layer=fitted.layer, position=source.name, **settings
    )
    result.attrs |= pooling | allowed_attr(allowed)
    return result if tokens is None else store.with_tokens(result, tokens)


def check_score(probe: GivenDetector, options: ScoreOptions) -> SavedProbe:
    """Make every check of `score` that needs no scored cube, and return the probe to run."""
    fitted, _ = _checked_probe(probe, options)
    if options.calibrate is not None and not _names_a_set(options.calibrate):
        check_on(fitted, opened_for(fitted, options.calibrate), options)
    return fitted


def _checked_probe(
    probe: GivenDetector, options: ScoreOptions, cube: Cube | None = None
) -> tuple[SavedProbe, list[str]]:
    check_outputs(options, [probe, cube, options.calibrate, options.alignment])
    score_table.check_suffix(options.out)
    if options.allow_uncalibrated and options.false_alarm_rate and options.calibrate is None:
        raise InputError("`allow_uncalibrated=True` keeps no `false_alarm_rate=`. Drop one.")
    return prepared(probe, options)


def _names_a_set(calibrate: Cube) -> bool:
    return isinstance(calibrate, str) and calibrate in HARMLESS_SETS


def _split_off(
    cube: xr.Dataset, calibrate: Cube, probe: SavedProbe
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the prompts to score, and the harmless prompts to set the threshold on."""
    if _names_a_set(calibrate):
        chosen = column(cube, "set", "") == calibrate
        cube, harmless = cube.isel(prompt=~chosen), cube.isel(prompt=chosen)
    else:
        harmless = opened_for(probe, calibrate)
        positive = (column(harmless, "label", -1) == 1) | (_labels_for(harmless, probe) == 1)
        if positive.any():
            log.warning("%d calibration prompts are labelled 1, and are left out.", positive.sum())
        harmless = harmless.isel(prompt=~positive & ~cubes.forced_rows(harmless))
    used = [*probe.fitted_on, *fingerprints(cube)]
    if repeats := among(used, harmless).sum():
        raise InputError(
            f"{repeats} calibration prompts are also scored, or were fitted on. "
            "Give `calibrate=` separate prompts."
        )
    return cube, harmless


def _calibrated(
    probe: SavedProbe, harmless: xr.Dataset, scored: xr.Dataset, rate: float
) -> dict[str, Any]:
    """Return the threshold, and how it was set."""
    logits = logits_of(probe, harmless)
    logits = logits[~np.isnan(logits)]
    if len(logits) < max(1, fewest_for(rate)):
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {fewest_for(rate)} calibration prompts, and "
            f"there are {len(logits)}. Add more, or raise the rate."
        )
    settings = {
        "threshold": threshold_for_new(logits, rate),
        "false_alarm_rate": rate,
        "calibration_prompts": len(logits),
    }
    if isinstance(probe, store.TokenProbe):
        # A maximum grows with length, and a mean varies less, so the rate holds only for like ones.
        known, new = (n[n > 0] for n in map(InParts(probe.parts).lengths, (harmless, scored)))
        settings["unlike_in_length"] = int(((new < known.min()) | (new > known.max())).sum())
    return settings


def _on_its_own(
    probe: SavedProbe, cube: xr.Dataset, logits: np.ndarray, rate: float | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Set each prompt's threshold on the harmless ones among the other questions' prompts.

    Those are the ones with label 0 and, for a probe of sandbagging, any correct answer. The highest
    threshold of three kinds is taken: honest and correct, honest but wrong, and otherwise correct.
    """
    rate, items = rate or TASK_RATE, cubes.items_of(cube)
    is_own = (column(cube, "set", "contrast") == "contrast") & ~cubes.forced_rows(cube)
    is_right = (column(cube, "correct", False) == 1) & (probe.label in ("label", SANDBAGGED))
    is_honest = _labels_for(cube, probe) == 0
    if probe.label == SANDBAGGED:
        is_honest &= column(cube, "label", -1) == 0
    kinds = np.where(is_own, 2 * is_honest + is_right, 0)
    groups = np.where((kinds > 0) & ~np.isnan(logits), kinds.astype(str), "")
    folds = pd.factorize(items)[0] % _FOLDS
    thresholds, threshold = out_of_fold_thresholds(logits, groups, folds, rate)
    if np.isnan(threshold):
        return thresholds, {"needs_harmless": math.ceil(fewest_for(rate) / (1 - 1 / _FOLDS))}
    counts = {"calibration_prompts": int((groups != "").sum()), "calibrated_on": "its own"}
    if is_right.any():
        counts["honest_mistakes"] = int((groups == "2").sum())
    return thresholds, {"threshold": threshold, "false_alarm_rate": rate, **counts}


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
    labels, sets = _labels_for(cube, probe), column(cube, "set", "contrast")
    forced = cubes.forced_rows(cube)  # Their replies belong to another condition.
    labels, sets = np.where(forced, -1, labels), np.where(forced, "forced", sets)
    source, items = source_of(probe), cubes.items_of(cube)
    result, lengths, bootstrap = xr.Dataset(), source.lengths(cube), Bootstrap(items, 0)
    if "flagged" in scores:
        flagged = scores["flagged"].values
        names = np.array(
            [f"{s}, label {y}" if y >= 0 else s for s, y in zip(sets, labels, strict=True)]
        )
        rates = {
            name: xr.Dataset(
                {
                    "flagged_share": bootstrap.share(flagged, names == name),
                    "prompts": (names == name).sum(),
                }
            )
            for name in pd.unique(names)
        }
        result = stacked(rates, "subset")
        if lengths is not None and np.isfinite(lengths).all():
            harmless = (labels == 0) | np.isin(sets, HARMLESS_SETS)
            result.update(alarms_by_length(lengths[harmless], flagged[harmless], source.unit))
    labels = np.where(sets == "contrast", labels, -1)
    if enough_of_each(items, labels):
        result["auroc"] = interval(bootstrap.auroc(labels, scores["logit"].values))
        if lengths is not None and np.isfinite(lengths).all():
            result["length_auroc"] = interval(bootstrap.auroc(labels, lengths.astype(float)))
        if "part_logit" in scores:
            result.update(_by_part(scores, items, labels))
    return result


def _by_part(scores: xr.Dataset, items: np.ndarray, labels: np.ndarray) -> xr.Dataset:
    """Return each part's AUROC, over the labelled prompts that have it."""
    bootstrap, found = Bootstrap(items, 0), {}
    for part in scores["part"].values:
        logits = scores["part_logit"].sel(part=part).values
        known = np.where(np.isnan(logits), -1, labels)
        draws = bootstrap.undefined
        if enough_of_each(items, known):
            draws = bootstrap.auroc(known, np.nan_to_num(logits))
        found[part] = xr.Dataset(
            {"part_auroc": interval(draws), "part_prompts": (known >= 0).sum()}
        )
    return stacked(found, "part")


def _as_table(scores: xr.Dataset) -> pd.DataFrame:
    """Return a row for each prompt, with a column for the logit of each part."""
    if "part_logit" in scores:
        alone = {
            f"{part}_logit": scores["part_logit"].sel(part=part) for part in scores["part"].values
        }
        scores = scores.assign({name: one.variable for name, one in alone.items()})
        scores = scores.drop_dims("part").drop_vars("transcript_parts", errors="ignore")
    return scores.to_dataframe().reset_index()


def _labels_for(cube: xr.Dataset, probe: SavedProbe) -> np.ndarray:
    """Label prompts by the column that the probe was fitted to, or with -1 if the cube lacks it."""
    if probe.label == SANDBAGGED:
        return cubes.sandbagged(cube)
    if probe.label not in cube.variables:
        return np.full(cube.sizes["prompt"], -1)
    return cubes.labels_of(cube, probe.label, probe.classes)
