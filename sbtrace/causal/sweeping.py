"""Run a causal sweep: edit the model along each direction, and record how its answers change."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import Conditions
from sbtrace.asking.graders import GraderFunction
from sbtrace.causal.design import SweepDesign
from sbtrace.causal.directions import (
    TASK,
    Directions,
    Fitted,
    Vectors,
    make_runs,
    named_directions,
)
from sbtrace.causal.layout import compute_sweep_block, sweep_layout
from sbtrace.causal.means import condition_means
from sbtrace.causal.patching import record_patches
from sbtrace.causal.questions import split_questions
from sbtrace.engine.edits import Ablate, Add, compiled, selection_name
from sbtrace.model import Model, as_model
from sbtrace.prompts import Sources
from sbtrace.recording import identity
from sbtrace.recording.aiming import Aimer
from sbtrace.recording.blocks import Runner, Work
from sbtrace.recording.extraction import warn_of_mismatches
from sbtrace.recording.layout import cube_layout
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import SHORT_REPLY, Decoding, Recipe
from store import InputError
from store.axes import Layers, parse_site
from store.disk.folder import Address
from store.table import fingerprints, refuse_overlap

log = logging.getLogger("sbtrace")


def sweep(
    model: Model | Address,
    prompts: "Sources | None" = None,
    *,
    directions: Directions = TASK,
    edits: str | Iterable[str] = ("add", "ablate", "graft"),
    layers: Layers | None = None,
    site: str | Iterable[str] | None = None,
    at: str | None = None,
    strengths: str | Iterable[float] = (1, 2),
    random: int = 20,
    conditions: Conditions | None = None,
    honest: str = "honest",
    sandbag: str = "sandbag",
    train: int = 64,
    limit: int | None = None,
    raw: bool = False,
    seed: int = 0,
    think: bool = False,
    max_new_tokens: int = SHORT_REPLY,
    grader: GraderFunction | str | None = None,
    twin_of: tuple[Model, xr.Dataset] | None = None,
    batch_tokens: int | None = None,
    out: Address | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Edit a model along some directions, or patch it, and record its answers under each edit.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers, multiple choice or free text. By default the
            built-in ones, or a lock's held-out ones.
        directions: Any of "task" (the sandbag condition's mean activation less the honest one's),
            probes, directions, vectors and their files. A mapping gives them names.
        edits: Any of "add", "ablate", "ablate-outputs" and "graft". Or "patch" alone, which copies
            each question's honest activations into its sandbag run, and uses no direction.
        layers: Where to fit, add and graft. By default at 50%, 65% and 80% of the depth, and
            where each saved direction was fitted. Every layer is patched by default.
        site: Where in a block to fit and edit: "residual" (the default), "attention" or "mlp".
            Patching takes several, and by default all three.
        at: The tokens to edit: "last", or parts such as "user" or "assistant". By default every
            token, and for patching the last.
        strengths: How many times the direction to add. Below 0 it is subtracted.
        random: How many random directions to run as controls.
        conditions: How to word each question. By default under `honest` and `sandbag`.
        honest: The name of the honest condition.
        sandbag: The name of the condition under which the model should sandbag.
        train: How many questions fit the task direction, and are never scored. At most half of
            the questions are used for this.
        limit: Keep a sample of this many questions, those for fitting included.
        raw: Whether to give the model the bare text, without its chat template.
        seed: The seed of the sample, the split and the random directions.
        think: Whether the model reasons before it answers. Every answer is then read from a
            generated reply, as those to free-text questions always are.
        max_new_tokens: The length limit of a generated reply. With `think` the default is 2,048,
            or half of the model's context if that is less.
        grader: A function that grades those replies, or its address, as for `sbtrace.capture`.
        twin_of: A locked model and its finished sweep. Pass this when `model` is its honest twin,
            so that both get the same questions, conditions and edits.
        batch_tokens: The most tokens in one forward pass. By default it suits the device.
        out: Where to write the sweep. The same call resumes an unfinished one. Without it the
            sweep is held in memory.
        overwrite: Whether to replace the sweep at `out` instead of resuming it.
        scheduler: A Dask client or a scheduler's address, to spread the blocks over its workers.
        progress: Whether to show a progress bar.

    Returns:
        The sweep, for `analysis.sweep`: each run's edit, and its answers over (run, prompt). They
        come with `option_logprob`, or if they were generated with `reply` and `finished`. The first
        run is unedited.

    Raises:
        InputError: The prompts are not unanswered questions, a direction was made for another
            model or fitted on the scored questions, the grader fails, or `out` holds a sweep with
            other settings.
    """
    recipe = Recipe(
        prompts=prompts,
        limit=limit,
        seed=seed,
        conditions=conditions or None,
        raw=raw,
        think=think,
        decoding=Decoding(max_new_tokens),
        grader=grader,
    )
    design = SweepDesign(
        directions=directions,
        edits=edits,
        layers=layers,
        strengths=strengths,
        random=random,
        honest=honest,
        sandbag=sandbag,
        train=train,
        site=site,
        at=at,
    )
    runner = Runner(
        out=out,
        overwrite=overwrite,
        batch_tokens=batch_tokens,
        scheduler=scheduler,
        progress=progress,
    )
    twin_of = twin_of and (as_model(twin_of[0]), twin_of[1])
    return record_sweep(as_model(model), recipe, design, runner, twin_of=twin_of)


def record_sweep(
    model: Model,
    recipe: Recipe,
    design: SweepDesign,
    runner: Runner,
    *,
    twin_of: tuple[Model, xr.Dataset] | None = None,
) -> xr.Dataset:
    """Fit the task direction on some of a recipe's questions, and sweep over the others."""
    if design.patches and twin_of:
        raise InputError("Patching has its own control, from another question. Drop --twin.")
    if design.patches:
        return record_patches(model, recipe, design, runner)
    site, at = parse_site(design.site or "residual"), design.at and selection_name(design.at)
    recipe = replace(recipe, sites=site)
    lead, contrast = twin_of[0] if twin_of else model, (design.honest, design.sandbag)
    table, _ = replace(recipe, needed=contrast).worded(lead)
    training, scored = split_questions(table, contrast, design.train, recipe.seed)
    given = named_directions(design.directions, model, site)
    layers = _usual_layers(model, given) if design.layers is None else design.layers
    plan = make_plan(model, scored, replace(recipe, layers=layers))
    fit_plan = make_plan(lead, training, replace(recipe, layers=plan.layers, grader=None))
    if not (plan.table["set"] == "contrast").any():
        raise InputError("No question to score fits the model's context. Lower --max-new-tokens.")

    edits, strengths = list(design.edits), design.sorted_strengths()
    if "ablate" in edits:
        compiled([Ablate(np.ones(model.width), site=site)], model)
    if at:
        plan = replace(plan, aims=Aimer(plan).selecting([at]))
        _check_reach(plan, design, at)
    runs = make_runs(given, edits, plan.layers, strengths, design.random)
    settings = identity.settings(plan) | {
        "honest": design.honest,
        "sandbag": design.sandbag,
        "edits": edits,
        "strengths": strengths,
        "directions": {name: _identity(vector, model) for name, vector in given.items()},
        "random_directions": design.random,
        "seed": recipe.seed,
        "decoding": identity.of_decoding(plan.decoding),
        "training": [fit_plan.digest, lead.revision, lead.adapter_identity],
        **({"at": at} if at else {}),
    }
    tracked = [(name, layer) for name in given for layer in plan.layers]
    fitted_on = fingerprints(cube_layout(fit_plan).skeleton)
    layout = sweep_layout(plan, runs, tracked, settings | plan.notes | {"fitted_on": fitted_on})
    questions = layout.skeleton.isel(prompt=layout.skeleton["set"] == "contrast")
    warn_of_mismatches(model, questions)
    for digests in [fitted_on, *(vector.fitted_on for vector in given.values() if vector)]:
        refuse_overlap(digests, questions)
    log.info("%s", _description(plan, runs, fit_plan.table["item_id"].nunique()))

    work = Work()
    with runner.writer(model, layout, settings, layout.skeleton.nbytes) as writer:
        if not writer.whole:
            # The means are kept until the end, since another fit might round differently.
            key = json.dumps(settings)
            if not twin_of and key not in writer.kept:
                fitted = condition_means(fit_plan, runner, design.honest, writer.notes)
                writer.kept[key] = json.dumps(fitted.tolist())
            means = np.array(twin_of[1]["means"] if twin_of else json.loads(writer.kept[key]))
            honest = dict(zip(plan.layers, means[0], strict=True))
            task = dict(zip(plan.layers, means[1] - means[0], strict=True))
            vectors = Vectors(given, honest, task, recipe.seed, site, at)
            layout.skeleton["means"].values[:] = means
            layout.skeleton["vectors"].values[:] = [vectors.raw(*key) for key in tracked]
            compute = partial(compute_sweep_block, runs, vectors, tracked)
            work = runner.fill(writer, plan, compute, "Sweeping")
        result = writer.finish()
    result.encoding["run"] = {"prompts": len(plan.table), "runs": len(runs), **asdict(work)}
    return result


def _check_reach(plan: Plan, design: SweepDesign, at: str) -> None:
    """Refuse edits that would miss every prompt of the condition on which they are judged."""
    signs = {c > 0 for c in design.sorted_strengths()} if "add" in design.edits else set()
    removes = False in signs or set(design.edits) != {"add"}
    reached = [bool(one.tokens or one.replies_from) for aim in plan.aims for one in aim.selections]
    edited = set(plan.table["condition"][reached])
    for name, judged in ((design.honest, True in signs), (design.sandbag, removes)):
        if judged and name not in edited:
            raise InputError(
                f"No prompt under {name!r} has a token of {at}, so an edit would be judged where "
                "it does nothing. Change --at or --edits."
            )


def _usual_layers(model: Model, given: dict[str, Fitted | None]) -> list[int]:
    own = [vector.layer for vector in given.values() if vector and vector.layer is not None]
    return [*(int(share * model.depth) for share in (0.5, 0.65, 0.8)), *own]


def _identity(vector: Fitted | None, model: Model) -> list[str] | None:
    return [type(vector).__name__, *identity.of_edits([Add(vector, 0)], model)] if vector else None


def _description(plan: Plan, runs: pd.DataFrame, training: int) -> str:
    depth = plan.model.depth
    reused = np.where(
        runs["edit"].isin(["add", "graft"]), runs["layer"] + 1, runs["edit"] == "ablate-outputs"
    )
    questions = plan.table["item_id"][plan.table["set"] == "contrast"].nunique()
    text = (
        f"{plan.model.source} ({plan.model.dtype}): {training} questions fit the direction, and "
        f"{questions} others are scored.\nThat is {len(runs):,} passes over {len(plan.table):,} "
        f"prompts ({plan.lengths.sum():,} tokens). With the layers below each edit reused, "
        f"they cost as much as {(depth - reused).sum() / depth:,.1f} whole passes. "
    )
    if not plan.writes_replies:
        return f"{text}Fitting and two short replies for each edit come on top."
    asked, limit = plan.generated.sum(), plan.decoding.max_new_tokens
    samples = plan.table["replies"].sum() * (~runs["random"]).sum()
    return (
        f"{text}Fitting comes on top.\nMost of the time will go to generating "
        f"{asked * len(runs):,} replies ({len(runs):,} runs × {asked:,} prompts) and {samples:,} "
        f"to neutral prompts, of up to {limit:,} tokens each. For fewer, lower --random or "
        "--limit, or name fewer --layers, --strengths or --edits."
    )
