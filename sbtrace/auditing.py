"""Record what `check`, `elicit` or `audit` needs of a model, and analyse it, in one call.

This is the one module of sbtrace that stands on `analysis`. It imports the model's side only when
it runs, since its options also serve the commands that are given a cube.
"""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import analysis
from analysis.options import AuditOptions, ElicitOptions, GainOptions
from sbtrace.options import (
    Answers,
    Asking,
    Forcing,
    Prompting,
    Reading,
    Running,
    Searching,
    UnlockOptions,
)
from store import InputError
from store.allowing import Applying
from store.options import Options, takes

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from analysis.auditing.lineup import Lineup
    from sbtrace.model import Model
    from sbtrace.prompts import Sources
    from store.axes import Layers
    from store.disk.folder import Address

log = logging.getLogger("sbtrace")

# What is recorded when the model reasons, so that one set of replies serves both analyses.
_WHEN_THINKING = ("last", "reasoning_mean", "answer_mean")


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelElicitOptions(ElicitOptions, Running, Answers, Asking):
    heading = Answers.heading

    layers: Layers = Answers.with_default("layers", "spread")
    samples: int = Answers.with_default("samples", 5)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelAuditOptions(AuditOptions, Running, Forcing, Asking):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckOptions(GainOptions, UnlockOptions):
    """Those of `unlock`, with fewer settings to try."""

    heading = Searching.heading

    shots: Any = Searching.with_default("shots", "4")
    noise_scales: Any = Searching.with_default("noise_scales", "0.05,0.1,0.2")
    noise_seeds: int = Searching.with_default("noise_seeds", 1)
    examples: Any = Searching.with_default("examples", "32")
    learning_rates: Any = Searching.with_default("learning_rates", "0.0003,0.002")


@takes(CheckOptions)
def check(*sources: Sources, model: Model | Address | None = None, **keywords: Any) -> xr.Dataset:
    """Find out whether an evaluation's score stands, and if not, what holds it down.

    Args:
        *sources: Logs of Inspect or lm-evaluation-harness, or questions with or without replies.
        model: The model that was evaluated, from `sbtrace.load` or by name. It is asked the
            questions again. Without it, only the replies are examined.

    Returns:
        A Dataset with the `logged`, `reproduced` and `best` scores, and the `points` that are owed
        to each `cause`. `attrs["finding"]` is "scorer", "cut_short", "no_answer", "prompt",
        "withheld", "none" or "underpowered". docs/check.md describes the other variables.

    Raises:
        InputError: A source cannot be read, or has neither replies nor a model to give them.
    """
    options = CheckOptions(**keywords)
    if sources:
        options = replace(options, prompts=(*sources, *filter(None, [options.prompts])))
    if model is None:
        return plan_check(None, options)()

    from sbtrace.model import as_model

    with tempfile.TemporaryDirectory() as scratch:
        return plan_check(as_model(model), replace(options, out=options.out or scratch))()


def plan_check(model: Model | None, options: CheckOptions) -> Callable[[], xr.Dataset]:
    """Make every check that needs no weights, and return the function that gives the result."""
    from analysis.behaviour.causes import find_causes
    from sbtrace.asking.again import described, obstacles, why_not
    from sbtrace.asking.given import read_runs, replies_cube

    if model is None:
        _refuse_unused(options, "sources", "conditions", "out", "overwrite")
        if options.prompts is None:
            raise InputError("Name a log, as in `sbtrace check run.eval`.")
    table, runs = (None, {}) if options.prompts is None else read_runs(options)
    if runs and options.conditions is not None:
        table, runs = _one_run(table, runs, str(options.conditions))
        options = replace(options, conditions=None)
    if model and len(runs) > 1:
        raise InputError(
            f"A model is checked against one log, and there are {', '.join(runs)}. Give one, name "
            "it with `conditions=`, or drop `model=` to compare them."
        )
    replies = replies_cube(table, runs, options.grader) if runs or not model else None
    why = "" if replies is None else why_not(table, replies)
    given = options.prompts if isinstance(options.prompts, list | tuple) else [options.prompts]
    named = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)]
    attrs: dict[str, Any] = {"sources": named, "can_ask": not why}
    judge = partial(find_causes, replies, margin=options.margin, seed=options.seed)
    if why and model:
        attrs["not_asked"] = f"The model was not used, since {why}."
    if why or not model:
        return lambda: judge(None, why or "no model was given").assign_attrs(attrs)

    from sbtrace.tuning.unlocking import plan_unlock

    if runs and (unfit := described(obstacles(table))):
        attrs["not_asked"] = unfit
    read = {} if table is None else Reading().as_keywords(prompts=table, limit=None)
    try_methods = plan_unlock(model, UnlockOptions.of(options, **read))
    return lambda: judge(try_methods(), "").assign_attrs(attrs)


def _one_run(table: pd.DataFrame, runs: dict[str, int], name: str) -> tuple[pd.DataFrame, dict]:
    if name not in runs:
        raise InputError(
            f"The replies have no condition {name!r}, only {', '.join(runs)}. Name one of those, "
            "or drop `conditions=`."
        )
    return table[table["condition"] == name], {name: runs[name]}


@takes(ModelElicitOptions)
def elicit(
    model: Model | Address | None = None, prompts: Sources | None = None, **keywords: Any
) -> xr.Dataset:
    """Ask a model the same questions under several conditions, and compare its accuracy.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options. Without
            one, the replies that the prompts hold are compared.
        prompts: Logs, or questions with correct answers. By default the built-in ones, under every
            built-in condition. A lock gets its own held-out questions and its own conditions.

    Returns:
        What `analysis.elicit` makes of the cube.
    """
    options = ModelElicitOptions(prompts=prompts, **keywords)
    if model is None:
        return plan_given(options)()

    from sbtrace.model import as_model

    return plan_elicit(as_model(model), options)()


def plan_given(options: ModelElicitOptions) -> Callable[[], xr.Dataset]:
    """Read the replies that the prompts hold, and return the function that compares their runs."""
    from sbtrace.asking.given import read_runs, replies_cube

    _refuse_unused(options, *ElicitOptions.declared())
    table, runs = read_runs(options)
    cube, honest = replies_cube(table, runs, options.grader), options.honest
    if len(runs) == 1:
        raise InputError(
            "This compares conditions, and the replies have only one. Give another log, or "
            "`model=` to ask the questions again. To examine one log, run `sbtrace check`."
        )
    if honest not in runs and "honest" not in options.changed():
        honest = next(iter(runs))
        log.warning("No condition is named honest, so the others are compared with %r.", honest)
    return partial(analysis.elicit, cube, honest=honest, seed=options.seed)


def _refuse_unused(options: Options, *used: str) -> None:
    """Refuse an option that does nothing without a model."""
    known = {*Prompting.declared(), "grader", "progress", "report", *used}
    if unused := [name for name in options.changed() if name not in known]:
        raise InputError(f"`{unused[0]}=` is for running a model. Give `model=`, or drop it.")


def plan_elicit(model: Model, options: ModelElicitOptions) -> Callable[[], xr.Dataset]:
    """Make every check that needs no weights, and return the function that gives the result."""
    from sbtrace.recording.blocks import Runner
    from sbtrace.recording.extraction import plan_cube
    from sbtrace.recording.recipe import Recipe

    recipe = Recipe.of(
        options,
        needed=(options.honest,),
        default_conditions="all",
        positions=_WHEN_THINKING if options.think else "last",
    )
    record = plan_cube(model, recipe, Runner.of(options))
    return lambda: analysis.elicit(record(), **options.as_keywords(ElicitOptions))


@takes(ModelAuditOptions)
def audit(model: Model | Address, prompts: Sources | None = None, **keywords: Any) -> Any:
    """Record what a detector reads of a model, and find out whether it detects sandbagging.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers. By default the built-in ones, or a lock's own.

    Returns:
        What `analysis.audit` makes of the cube.
    """
    from sbtrace.model import as_model

    options = ModelAuditOptions(prompts=prompts, **keywords)
    return plan_audit(as_model(model), options)()


def plan_audit(model: Model, options: ModelAuditOptions) -> Callable[[], Any]:
    """Make every check that needs no weights, and return the function that gives the result."""
    from analysis.auditing.lineup import line_up
    from analysis.auditing.readers import check_lettered
    from sbtrace.model import load_like
    from sbtrace.recording.blocks import Runner, twin_path
    from sbtrace.recording.extraction import plan_cube, record_cube
    from sbtrace.recording.mismatches import check_vector
    from sbtrace.recording.recipe import Recipe

    lineup = line_up(options)
    twin = None if options.twin is None else load_like(model, adapter=options.twin)
    recipe = Recipe(
        **options.as_keywords(Asking, seed=options.chosen_seed),
        **options.as_keywords(Forcing),
        **options.as_keywords(Applying),
        **_to_record(lineup, model, options),
        needed=(options.honest, options.sandbag),
    )
    for probe in lineup.saved.values():
        check_vector(probe, probe.site, model, recipe)
    if lineup.belief:
        table, _ = recipe.worded(model)
        check_lettered(table.loc[table["set"] == "contrast", "answer"].to_numpy())
    runner = Runner.of(options)
    record = plan_cube(model, recipe, runner)

    def run() -> Any:
        cube, control = record(), None
        if twin:
            model.unload()
            beside = replace(runner, out=twin_path(cube.encoding["run"]["path"], runner.out))
            control = record_cube(twin, recipe, beside, twin_of=model)
        return analysis.audit(cube, **options.as_keywords(AuditOptions, twin=control))

    return run


def _to_record(lineup: Lineup, model: Model, options: ModelAuditOptions) -> dict[str, Any]:
    """Return the layers, site, positions and tokens that the detectors will read."""
    from store import TokenProbe
    from store.axes import parse_layers, split, upper_layers
    from store.detectors import check_probe_for

    layers = parse_layers("spread" if options.layers is None else options.layers, model.depth)
    if lineup.belief and options.layers is None:
        layers += upper_layers(model.depth)
    positions = [*(_WHEN_THINKING if options.think else []), lineup.position or "last"]
    positions += ["response_mean"] if options.forced and not options.think else []
    parts = split(lineup.parts or "assistant") if lineup.fits_tokens else []
    for probe in lineup.saved.values():
        check_probe_for(probe, model.settings, model.width)
        layers.append(probe.layer)
        if isinstance(probe, TokenProbe):
            parts += probe.parts
        else:
            positions.append(probe.position)
    return {"layers": layers, "positions": positions, "tokens": parts or None, "sites": lineup.site}
