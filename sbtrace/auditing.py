"""Record what `elicit` or `audit` needs of a model, and analyse it, in one call.

This is the one module of sbtrace that stands on `analysis`. It imports the model's side only when
it runs, since its options also serve the commands that are given a cube.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import analysis
from analysis.options import AuditOptions, ElicitOptions
from sbtrace.options import Answers, Asking, Forcing, Running
from store.allowing import Applying
from store.options import takes

if TYPE_CHECKING:
    import xarray as xr

    from analysis.auditing.lineup import Lineup
    from sbtrace.model import Model
    from sbtrace.prompts import Sources
    from store.axes import Layers
    from store.disk.folder import Address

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


@takes(ModelElicitOptions)
def elicit(model: Model | Address, prompts: Sources | None = None, **keywords: Any) -> xr.Dataset:
    """Ask a model the same questions under several conditions, and compare its accuracy.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers. By default the built-in ones, under every built-in
            condition. A lock gets its own held-out questions and its own conditions.

    Returns:
        What `analysis.elicit` makes of the cube.
    """
    from sbtrace.model import as_model

    options = ModelElicitOptions(prompts=prompts, **keywords)
    return plan_elicit(as_model(model), options)()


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
    from store.axes import parse_layers, split
    from store.detectors import check_probe_for

    layers = parse_layers("spread" if options.layers is None else options.layers, model.depth)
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
