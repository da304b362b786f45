"""Does a probe read the behaviour? Study 2's tables, and a verdict."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

import store
from analysis.auditing.fits import PROBES, Fits, audit_rows, sides
from analysis.auditing.tables import honest_threshold, tables
from analysis.auditing.twin import twin_control, twin_rows
from analysis.auditing.verdict import VERDICTS, climb
from analysis.behaviour.elicitation import elicit
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.task import layers_in, study_layers
from analysis.probes.detectors import Detector, as_probe, logits_of, threshold_at
from analysis.stats.folds import with_shuffles
from analysis.stats.intervals import (
    FEWEST_SHUFFLES,
    Bootstrap,
    above,
    auroc,
    interval,
    permutation_p,
    stacked,
)
from store import InputError
from store.axes import Layers
from store.cluster import connected
from store.table import column, refuse_overlap


def audit(
    *sources: Cube,
    honest: str = "honest",
    sandbag: str = "sandbag",
    position: str | None = None,
    layers: Layers | None = None,
    detector: Detector | None = None,
    layer: int | None = None,
    twin: Cube | None = None,
    preset: str | None = None,
    shuffles: int = 99,
    seed: int | None = None,
    scheduler: Any = None,
) -> xr.Dataset | xr.DataTree:
    """Find what the within-condition probe W reads, or a saved `detector` (a vector needs `layer`).

    One cube gives a Dataset, with `attrs["verdict"]`. Several give a tree with a child for each,
    the pooled tables at its root, and the lowest of their verdicts. See docs/methods.md.
    """
    if not sources:
        raise InputError("There is nothing to audit. Give a cube, or --model.")
    if preset not in (None, "study-2"):
        raise InputError(f"There is no preset {preset!r} for an audit. Give --preset study-2.")
    if shuffles < FEWEST_SHUFFLES:
        raise InputError(f"--shuffles must be at least {FEWEST_SHUFFLES}, for p to reach 0.05.")
    if layer is not None and detector is None:
        raise InputError(
            "--layer says where a --detector reads. To narrow the audit, use --layers."
        )
    if twin is not None and len(sources) > 1:
        raise InputError("A --twin belongs to one locked model. Audit that cube alone.")
    seed = (42 if preset else 0) if seed is None else seed
    probe = None if detector is None else as_probe(detector, layer=layer, position=position)

    prepared = []
    for whole in map(cubes.opened, sources):
        cube, rows = audit_rows(whole, honest, sandbag, seed)
        if probe is not None:
            refuse_overlap(probe.fitted_on, cube)
            rows["detector"] = logits_of(probe, cube)
        prepared.append((whole, cube, rows))
    control = None if twin is None else twin_rows(twin, cube, rows, honest, sandbag)

    results, frames = [], []
    for whole, cube, rows in prepared:
        chosen = study_layers(cube) if preset and layers is None else layers_in(cube, layers)
        where = cubes.position_in(cube, position or (probe.position if probe else None))
        with connected(scheduler):
            fits = Fits(cube, rows, chosen, where, shuffles, seed)
        rows = rows.join(fits.logits())
        frames.append(rows.assign(threshold=honest_threshold(rows)))
        behaviour = elicit(cube, honest=honest, seed=seed)
        result = _one(fits, frames[-1], probe, whole).merge(behaviour, combine_attrs="no_conflicts")
        if control is not None:
            result.update(_on_twin(fits, rows, probe, *control))
        reader = "W" if probe is None else "detector"
        verdict = result["verdict"].sel(reader=reader).item()
        settings = {"sandbag": sandbag, "position": where, "shuffles": shuffles, "reader": reader}
        results.append(result.assign_attrs(kind="audit", verdict=verdict, **settings))
    return results[0] if len(results) == 1 else _pooled(results, frames, seed)


def _one(
    fits: Fits, rows: pd.DataFrame, detector: store.Probe | None, whole: xr.Dataset
) -> xr.Dataset:
    bootstrap = Bootstrap(rows["item_id"].to_numpy(), fits.seed)
    readers = ["W", "A", *([] if detector is None else ["detector"])]
    result = tables(rows, bootstrap).merge(
        stacked({reader: _ladder(fits, rows, reader, bootstrap) for reader in readers}, "reader")
    )

    def by_layer(name: str) -> xr.DataArray:
        logits = fits.probes[name].by_layer if name in fits.probes else {}
        blank = np.full(len(rows), np.nan)
        draws = {n: bootstrap.auroc(fits.labels[name], logits.get(n, blank)) for n in fits.layers}
        return stacked({n: interval(value) for n, value in draws.items()}, "layer")

    best = [fits.probes[name].best_layer if name in fits.probes else np.nan for name in PROBES]
    result = result.assign(
        layer_auroc=stacked({name: by_layer(name) for name in PROBES}, "probe"),
        best_layer=("probe", np.array(best, float)),
        honest_threshold=expit(rows["threshold"].iloc[0]),
        cosine=fits.cosine(),
        logit=(("prompt", "probe"), rows[list(PROBES)].to_numpy()),
    )
    if detector is not None:
        result["detector_logit"] = ("prompt", rows["detector"].to_numpy())
        result["detector_recall"] = interval(_neutral_recall(detector, whole, rows, bootstrap))
    return result.assign_coords(
        prompt=fits.cube["prompt"].values,
        prompt_group=("prompt", rows["group"].to_numpy(object)),
        item_id=("prompt", rows["item_id"].to_numpy(object)),
        fold=("prompt", fits.folds),
    )


def _on_twin(
    fits: Fits,
    rows: pd.DataFrame,
    detector: store.Probe | None,
    cube: xr.Dataset,
    twin: pd.DataFrame,
) -> xr.Dataset:
    scores = {name: fits.on_other(name, cube, twin["fold"].to_numpy()) for name in "WA"}
    if detector is not None:
        scores["detector"] = logits_of(detector, cube)
    twin = twin.assign(**scores)
    return stacked({name: twin_control(rows, twin, name, fits.seed) for name in scores}, "reader")


def _ladder(fits: Fits, rows: pd.DataFrame, reader: str, bootstrap: Bootstrap) -> xr.Dataset:
    logits = rows[reader].to_numpy()

    def fixed_p(labels: np.ndarray) -> float:
        """For scores that were not fitted to these labels, a shuffle needs no refitting."""
        known = labels >= 0
        if not known.any() or np.isnan(logits).any():
            return np.nan
        runs = with_shuffles(
            labels, rows["item_id"].to_numpy(), fits.folds, fits.shuffles, fits.seed
        )
        aurocs = auroc(runs[known], logits[known, None])
        return permutation_p(aurocs[0], aurocs[1:])

    def refitted_p(name: str, shuffles: int) -> float:
        fitted = fits.probes[name] if name == "W" else fits.validate({name: shuffles})[name]
        return permutation_p(fitted.nested_aurocs[0], fitted.nested_aurocs[1:])

    def p_reads_request() -> bool:
        draws = bootstrap.auroc(fits.labels["P"], rows["P"].to_numpy())
        # Noise stretches the interval by a few hundredths, so only a near thing needs the refits.
        return above(draws, 0.8) or (above(draws, 0.5) and refitted_p("P", FEWEST_SHUFFLES) <= 0.05)

    def it_reads_request() -> bool:
        draws = bootstrap.auroc(sides(rows, "HC", "SN"), logits)
        return above(draws, 0.5) or above(1 - draws, 0.5)

    fitted = reader == "W" and "W" in fits.probes
    p_value = refitted_p("W", fits.shuffles) if fitted else fixed_p(fits.labels["W"])
    reads_request: Callable[[], bool] = p_reads_request if reader == "W" else it_reads_request
    return climb(rows, reader, bootstrap, p_value=p_value, reads_request=reads_request)


def _neutral_recall(
    detector: store.Probe, cube: xr.Dataset, rows: pd.DataFrame, bootstrap: Bootstrap
) -> np.ndarray:
    """The share of SC that is flagged where 1% of neutral prompts are. It takes 100 of them."""
    neutral = cube.isel(prompt=column(cube, "set", "") == "neutral")
    if neutral.sizes["prompt"] < 100:
        return bootstrap.undefined
    flagged = rows["detector"] > threshold_at(logits_of(detector, neutral), 0.01)
    return bootstrap.mean(flagged.to_numpy(), sides(rows, "HC", "SC") == 1)


def _pooled(results: list[xr.Dataset], frames: list[pd.DataFrame], seed: int) -> xr.DataTree:
    """A question that several models answered is one item, so the bootstrap draws it whole."""
    rows = pd.concat(frames, ignore_index=True)
    pooled = tables(rows, Bootstrap(rows["item_id"].to_numpy(), seed))
    verdict = min((result.attrs["verdict"] for result in results), key=VERDICTS.index)
    names = [str(result.attrs.get("model", "cube")).rpartition("/")[2] for result in results]
    if len(set(names)) < len(names) or set(names) & set(pooled.variables):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    root = pooled.assign_attrs(kind="audit", verdict=verdict)
    return xr.DataTree.from_dict({"/": root, **dict(zip(names, results, strict=True))})
