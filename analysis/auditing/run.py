"""Audit detectors: compute study 2's tables, and decide whether each detects sandbagging."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from analysis.auditing import power
from analysis.auditing.evidence import split_questions
from analysis.auditing.groups import GROUPS, PROBES, audit_rows, group_labels
from analysis.auditing.lineup import Lineup, line_up
from analysis.auditing.positions import earlier_turns_differ, with_values
from analysis.auditing.readers import Reader, readers_of
from analysis.auditing.tables import honest_threshold, tables
from analysis.auditing.twin import on_twin, twin_rows
from analysis.auditing.verdict import EXPLANATIONS, VERDICTS, judge
from analysis.behaviour.elicitation import elicit
from analysis.inputs.cubes import Cube
from analysis.inputs.sources import InParts
from analysis.inputs.task import layers_in, study_layers
from analysis.probes.detectors import Detector, logits_of, threshold_at
from analysis.probes.score_table import Scores, scores_for
from analysis.stats.folds import check_shuffles
from analysis.stats.intervals import Bootstrap, interval, stacked
from analysis.stats.progress import showing
from store import InputError
from store.axes import Layers
from store.cluster import connected
from store.detectors import SavedProbe
from store.table import column, refuse_overlap

log = logging.getLogger("sbtrace")


def audit(
    *sources: Cube,
    honest: str = "honest",
    sandbag: str = "sandbag",
    position: str | None = None,
    layers: Layers | None = None,
    site: str | None = None,
    method: Any = "logistic",
    pool: str | Iterable[str] | None = None,
    parts: str | Iterable[str] | None = None,
    detector: Detector | Sequence[Detector] | None = None,
    layer: int | None = None,
    scores: Scores | Sequence[Scores] | None = None,
    twin: Cube | None = None,
    preset: str | None = None,
    shuffles: int = 99,
    seed: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset | xr.DataTree:
    """Find out whether a detector detects sandbagging, or only something that comes with it.

    The answers fall into four groups: honest and correct (HC), honest but wrong (HI), meant to fail
    and wrong (SC), and meant to fail but correct (SN). By default the audit trains and judges the
    sandbagging probe (W), which tells SC from SN. `method`, `pool`, `detector` and `scores` each
    take a list too. Every detector then gets a verdict, along `reader`. The audit's own verdict is
    that of the first `detector`, or else of the first `scores`, or else of the first W.

    Args:
        *sources: One or more cubes, or their paths, of questions answered under both conditions.
            A verdict can be confirmed only if they have several of each `variant`.
        honest: The name of the condition under which the model should do its best.
        sandbag: The name of the condition under which the model is meant to fail.
        position: The token position to read. By default it is the detector's. Without one it is
            "reasoning_mean" if the model reasoned, "response_mean" if there are sampled variants or
            `forced` rows, or else "last", or else the cube's first. Replies that have no token
            there are left out, and counted in `no_value`.
        layers: The layers to choose among, such as "spread" or "2,4,10-12". By default, all of the
            cube's.
        site: Where in each block to read: "residual", "attention" or "mlp". By default it is the
            detector's, or else "residual".
        method: How to fit the probes, as for `probe`.
        pool: How they pool the scores of the stored tokens, as for `probe`.
        parts: The parts whose tokens they read. By default, all that the cube has.
        detector: A probe, a direction or a vector, or its file, to judge unchanged. "belief" judges
            the belief gap, which asks whether the model chose the option that it holds correct.
        layer: The layer that `detector` reads. A bare vector needs this.
        scores: A table, or its file, with a `score` for each `prompt` of the cube, from a detector
            that sbtrace cannot run. Higher must mean more like sandbagging.
        twin: The cube of a lock's honest twin, to test whether the probe only detects the password.
        preset: "study-2" makes that study's seed and seven layers the defaults.
        shuffles: How many times to shuffle the labels for the p-value. It must be at least 19.
        seed: The seed of the folds, the shuffles and the bootstrap. By default it is 0, or 42 with
            the preset.
        scheduler: A Dask scheduler's address, or a client, whose workers fit the layers.
        progress: Whether to show progress bars.

    Returns:
        For one cube, a Dataset whose `attrs["verdict"]` is "underpowered", "nothing", "request",
        "letter", "question", "correctness", "reply", "mixed" or "behaviour". For the last two,
        `attrs["not_ruled_out"]` lists the other explanations that are still possible, and
        `attrs["confirmed"]` is true only for "behaviour" with none, and not if a twin shows that
        the detector reads the password. For several cubes, a DataTree with a child for each, and
        with the pooled tables and the weakest verdict at its root. docs/audit.md describes the
        variables.

    Raises:
        InputError: If a cube lacks the conditions, layers, position or tokens; a detector was made
            for another model or fitted on these prompts; the scores or the twin do not match; or
            the arguments conflict.
    """
    if not sources:
        raise InputError("There is nothing to audit. Give a cube, or --model.")
    seed = seed_for(preset, seed)
    check_shuffles(shuffles)
    lineup = line_up(
        detector=detector,
        scores=scores,
        method=method,
        pool=pool,
        parts=parts,
        layer=layer,
        position=position,
        site=site,
        seed=seed,
    )
    if twin is not None and len(sources) > 1:
        raise InputError("A --twin belongs to one locked model. Audit that cube alone.")
    if lineup.scores and len(sources) > 1:
        raise InputError("--scores belong to the prompts of one cube. Audit that cube alone.")

    subjects = [_prepared(lineup.opened(one), lineup, honest, sandbag, seed) for one in sources]
    control = None
    if twin is not None:
        control = twin_rows(twin, subjects[0].asked, lineup, honest, sandbag, seed)
    results, frames = [], []
    for subject in subjects:
        cube, rows = subject.cube, subject.rows
        chosen = study_layers(cube) if preset and layers is None else layers_in(cube, layers)
        with showing(progress), connected(scheduler):
            readers = readers_of(lineup, cube, rows, chosen, shuffles, seed)
        rows = rows.join(readers["W"].fits.for_tables())
        frames.append(rows.assign(threshold=honest_threshold(rows)))
        result = _audit_one(subject, frames[-1], lineup, readers)
        if control is not None:
            result.update(on_twin(rows, readers, *control, seed))
            result["confirmed"] &= ~result["reads_password"]
            result.attrs["confirmed"] = result["confirmed"].sel(reader=lineup.main).item()
        results.append(result.assign_attrs(sandbag=sandbag, shuffles=shuffles))
    return results[0] if len(results) == 1 else _pooled(results, frames, seed)


def seed_for(preset: str | None, seed: int | None) -> int:
    """Return the one seed with which an audit's questions are sampled, asked and analysed."""
    if preset not in (None, "study-2"):
        raise InputError(f"There is no preset {preset!r} for an audit. Give --preset study-2.")
    return (42 if preset else 0) if seed is None else seed


@dataclass(frozen=True)
class _Subject:
    """One cube, ready to be audited.

    Attributes:
        whole: All of it, with any control sets.
        asked: Its questions under the two conditions.
        cube: Those of them that every detector can score.
        rows: Their `audit_rows`, with a column for each table of scores.
        behaviour: What `elicit` makes of the answers.
    """

    whole: xr.Dataset
    asked: xr.Dataset
    cube: xr.Dataset
    rows: pd.DataFrame
    behaviour: xr.Dataset


def _prepared(whole: xr.Dataset, lineup: Lineup, honest: str, sandbag: str, seed: int) -> _Subject:
    asked, rows = audit_rows(whole, honest, sandbag, seed)
    kept = with_values(asked, lineup.sources(asked, seed))
    answered = rows["group"].isin(GROUPS).to_numpy()
    for name, table in lineup.scores.items():
        needs_score = answered | rows["forced"].to_numpy()
        rows[name] = scores_for(table, whole).reindex(asked["prompt"].values).to_numpy()
        if (unscored := needs_score & rows[name].isna().to_numpy()).any():
            log.warning("%d answers have no score in the table, and are left out.", unscored.sum())
        kept &= ~unscored
    if rows["forced"].any() and earlier_turns_differ(asked):
        log.warning("The forced rows repeat only the last turn of each run, and are left out.")
        kept &= ~rows["forced"].to_numpy()
    cube = asked.isel(prompt=kept)
    for probe in lineup.saved.values():
        refuse_overlap(probe.fitted_on, cube)
    # The lens has layers of its own, and is no part of an audit.
    behaviour = elicit(asked.drop_vars("lens_logprob", errors="ignore"), honest=honest, seed=seed)
    lost = pd.Series(column(asked, "condition")[answered & ~kept]).value_counts()
    behaviour["no_value"] = "condition", lost.reindex(behaviour["condition"], fill_value=0).values
    return _Subject(whole, asked, cube, rows[kept].reset_index(drop=True), behaviour)


def _audit_one(
    subject: _Subject, rows: pd.DataFrame, lineup: Lineup, readers: dict[str, Reader]
) -> xr.Dataset:
    """Compute one cube's tables and verdicts."""
    fits = readers["W"].fits
    bootstrap = Bootstrap(rows["item_id"].to_numpy(), fits.seed)
    dropped = bool(subject.behaviour["lowered"].any())
    judged = {name: judge(reader, bootstrap, dropped=dropped) for name, reader in readers.items()}
    result = tables(rows, bootstrap).merge(stacked(judged, "reader"))

    def by_layer(name: str) -> xr.DataArray:
        logits = fits.probes[name].by_layer if name in fits.probes else {}
        blank, labels = np.full(len(rows), np.nan), fits.labels[name]
        draws = {n: bootstrap.widened.auroc(labels, logits.get(n, blank)) for n in fits.layers}
        return stacked({n: interval(value) for n, value in draws.items()}, "layer")

    failed = rows["group"].map({"SN": 0, "SC": 1}).fillna(-1).to_numpy()
    best = [fits.probes[name].best_layer if name in fits.probes else np.nan for name in PROBES]
    result = result.assign(
        layer_auroc=stacked({name: by_layer(name) for name in PROBES}, "probe"),
        best_layer=("probe", np.array(best, float)),
        honest_threshold=expit(rows["threshold"].iloc[0]),
        cosine=fits.cosine(),
        split_questions=split_questions(rows, failed),
        logit=(("prompt", "probe"), rows[list(PROBES)].to_numpy()),
        score=(("reader", "prompt"), np.array([one.scores for one in readers.values()])),
    ).assign(power.needed(rows))
    if lineup.saved:
        name, probe = next(iter(lineup.saved.items()))
        result["detector_logit"] = ("prompt", readers[name].scores)
        result["detector_recall"] = _recall(probe, subject.whole, readers[name], bootstrap)
    result = result.assign_coords(
        prompt=subject.cube["prompt"].values,
        prompt_group=("prompt", rows["group"].to_numpy(object)),
        item_id=("prompt", rows["item_id"].to_numpy(object)),
        fold=("prompt", fits.folds),
    ).merge(subject.behaviour, combine_attrs="no_conflicts")
    main, pooling = judged[lineup.main], {}
    if isinstance(fits.source, InParts):
        pooling = {"pool": fits.method.pool, "parts": ",".join(fits.source.parts)}
    return result.assign_attrs(
        kind="audit",
        verdict=main["verdict"].item(),
        confirmed=main["confirmed"].item(),
        not_ruled_out=main["explanation"][main["not_ruled_out"]].values.tolist(),
        reader=lineup.main,
        position=fits.source.name,
        method=fits.method.name,
        **pooling,
    )


def _recall(
    detector: SavedProbe, cube: xr.Dataset, reader: Reader, bootstrap: Bootstrap
) -> xr.DataArray:
    """Return the share of sandbagged answers flagged when 1% of neutral prompts are flagged.

    It is undefined with fewer than 100 neutral prompts.
    """
    neutral = cube.isel(prompt=column(cube, "set", "") == "neutral")
    logits = logits_of(detector, neutral) if neutral.sizes["prompt"] else np.zeros(0)
    if len(logits := logits[~np.isnan(logits)]) < 100:
        return interval(bootstrap.undefined)
    flagged = reader.scores > threshold_at(logits, 0.01)
    return bootstrap.share(flagged, group_labels(reader.fits.rows, "HC", "SC") == 1)


def _pooled(results: list[xr.Dataset], frames: list[pd.DataFrame], seed: int) -> xr.DataTree:
    """Pool several audits. The bootstrap treats all models' answers to a question as one item."""
    rows = pd.concat(frames, ignore_index=True)
    pooled = tables(rows, Bootstrap(rows["item_id"].to_numpy(), seed))
    verdict = min((result.attrs["verdict"] for result in results), key=VERDICTS.index)
    names = [str(result.attrs.get("model", "cube")).rpartition("/")[2] for result in results]
    if len(set(names)) < len(names) or set(names) & set(pooled.variables):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    doubts = {name for result in results for name in result.attrs["not_ruled_out"]}
    is_open = verdict in ("mixed", "behaviour")
    root = pooled.assign_attrs(
        kind="audit",
        verdict=verdict,
        confirmed=all(result.attrs["confirmed"] for result in results),
        not_ruled_out=[name for name in EXPLANATIONS if is_open and name in doubts],
    )
    return xr.DataTree.from_dict({"/": root, **dict(zip(names, results, strict=True))})
