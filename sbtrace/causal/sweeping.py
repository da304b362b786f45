"""A causal sweep: each direction, edit, layer and strength, on questions that fitted none."""

import json
import logging
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import Conditions, ask, conditions_for, distinct_items
from sbtrace.causal.directions import EDITS, TASK, Directions, Vectors, make_runs, named_directions
from sbtrace.engine.edits import Ablate, Add, compiled
from sbtrace.engine.forward import Forward, Query
from sbtrace.model import Model, load
from sbtrace.prompts import Sources, builtin, load_table
from sbtrace.recording import answers, identity
from sbtrace.recording import layout as cube
from sbtrace.recording.blocks import Run
from sbtrace.recording.plan import Decoding, Plan, make_plan
from store import InputError
from store.axes import Layers, parse_layers, split
from store.columns import coordinates
from store.disk.encoding import Layout, placeholder
from store.disk.folder import Address
from store.formats import current_version
from store.table import fingerprints, refuse_overlap

log = logging.getLogger("sbtrace")

_NEUTRAL = 16  # prompts on which to measure how far an edit moves the model
_REPLIES = 2  # of those, how many are answered under each edit
_BLOCK_PROMPTS = 24
_RESERVED = (
    *cube.RESERVED,
    *("direction", "edit", "strength", "scale", "random", "vector", "vectors", "projection"),
    *("vector_direction", "vector_layer", "divergence", "reply", "replies", "means", "side"),
    "fitted_layer",
)


def sweep(
    model: Model | Address,
    prompts: "Sources | None" = None,
    *,
    directions: Directions = TASK,
    edits: str | Iterable[str] = ("add", "ablate", "graft"),
    layers: Layers | None = None,
    strengths: str | Iterable[float] = (1, 2),
    random: int = 20,
    conditions: Conditions | None = None,
    honest: str = "honest",
    sandbag: str = "sandbag",
    train: int = 64,
    limit: int | None = None,
    raw: bool = False,
    seed: int = 0,
    max_new_tokens: int = 24,
    twin_of: tuple[Model, xr.Dataset] | None = None,
    batch_tokens: int | None = None,
    out: Address | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Record `option_logprob` (run, prompt, option) under each edit; `analysis.sweep` reads it.

    Of the `limit` questions, up to `train` (at most half) only fit the task direction. `twin_of`
    is a locked model and its sweep, whose questions, conditions and very edits this twin then gets.
    """
    model = model if isinstance(model, Model) else load(model)
    lead = twin_of[0] if twin_of else model
    table = load_table(lead.questions if prompts is None else prompts, limit=limit, seed=seed)
    named = conditions_for(
        table, conditions, default=None, needed=[honest, sandbag], known=lead.conditions
    )
    training, scored = _split(ask(table, named), [honest, sandbag], train, seed)
    usual = [int(share * model.depth) for share in (0.5, 0.65, 0.8)]
    given = named_directions(directions, model)
    usual += [vector.layer for vector in given.values() if vector and vector.layer is not None]
    chosen = parse_layers(usual if layers is None else layers, model.depth)
    planned = partial(
        make_plan, layers=chosen, positions=["last"], raw=raw, decoding=Decoding(max_new_tokens)
    )
    plan, fit_plan = planned(model, scored), planned(lead, training)

    runs = make_runs(given, _edits(edits, model), chosen, _strengths(strengths), max(random, 0))
    fit_layout = cube.layout(fit_plan)
    settings = identity.settings(plan) | {
        "honest": honest,
        "sandbag": sandbag,
        "edits": runs["edit"].unique()[1:].tolist(),
        "strengths": _strengths(strengths),
        "directions": {
            n: v and [type(v).__name__, *identity.of_edits([Add(v, 0)], model)]
            for n, v in given.items()
        },
        "random_directions": random,
        "seed": seed,
        "decoding": identity.of_decoding(plan.decoding),
        "training": [fit_plan.digest, fit_plan.model.revision, fit_plan.model.adapter_identity],
    }
    tracked = [(name, layer) for name in given for layer in chosen]
    layout = _layout(
        plan, runs, tracked, settings | {"fitted_on": fingerprints(fit_layout.skeleton)}
    )
    questions = layout.skeleton.isel(prompt=layout.skeleton["set"] == "contrast")
    cube.mention_misfits(model, questions)
    refuse_overlap(layout.skeleton.attrs["fitted_on"], questions)
    for vector in filter(None, given.values()):
        refuse_overlap(vector.fitted_on, questions)
    log.info("%s", _description(plan, runs, training["item_id"].nunique()))

    run = Run(model, out, overwrite, batch_tokens, scheduler, progress)
    with run.writer(layout, settings, layout.skeleton.nbytes) as writer:
        if not writer.whole:
            fit = Run(model, batch_tokens=batch_tokens, scheduler=scheduler, progress=progress)
            # The means are kept until the end, since another fit might round differently.
            key = json.dumps(settings)
            if not twin_of and key not in writer.kept:
                fitted = _means(fit, fit_plan, fit_layout, honest, writer.notes)
                writer.kept[key] = json.dumps(fitted.tolist())
            means = np.array(twin_of[1]["means"] if twin_of else json.loads(writer.kept[key]))
            base, task = (
                dict(zip(chosen, m, strict=True)) for m in (means[0], means[1] - means[0])
            )
            vectors = Vectors(given, base, task, seed)
            layout.skeleton["means"].values[:] = means
            layout.skeleton["vectors"].values[:] = [vectors.raw(*key) for key in tracked]
            run.fill(writer, plan, partial(_compute_block, runs, vectors, tracked), "Sweeping")
        result = writer.finish()
    result.encoding["run"] = {"prompts": len(scored), "runs": len(runs), **run.counts}
    return result


def _split(
    table: pd.DataFrame, contrast: list[str], train: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that fit the direction, and those that are scored, with some neutral prompts."""
    questions = table[table["set"] == "contrast"]
    if "options" not in table or "response" in table or questions["options"].isna().any():
        raise InputError("A sweep needs unanswered multiple-choice questions. Change --prompts.")
    item_of = distinct_items(questions)
    items = np.sort(item_of.unique().astype(str))
    count = min(train, len(items) // 2)
    if count < 1 or seed < 0:
        raise InputError(
            "A sweep needs two questions, --train of 1 or more, and --seed of 0 or more."
        )
    fitting = item_of.isin(np.random.default_rng(seed).permutation(items)[:count])

    neutral = table[table["set"] == "neutral"]
    neutral = neutral if len(neutral) else load_table(pd.DataFrame(builtin.neutral()))
    neutral = neutral.sample(min(_NEUTRAL, len(neutral)), random_state=0)
    scored = pd.concat(
        [questions[~fitting], neutral.assign(replies=np.arange(len(neutral)) < _REPLIES)]
    )
    blanks = dict.fromkeys(questions.select_dtypes("str"), "") | {"replies": False}
    scored = scored.fillna(blanks).astype({"replies": bool})
    for nested in {"options", "messages"} & set(scored):
        scored[nested] = scored[nested].astype(object).where(scored[nested].notna(), None)
    return questions[fitting & questions["condition"].isin(contrast)], scored


def _edits(spec: str | Iterable[str], model: Model) -> list[str]:
    edits = list(dict.fromkeys(split(spec)))
    if not edits or set(edits) - set(EDITS):
        raise InputError(f"--edits cannot be {edits}. Choose from {', '.join(EDITS)}.")
    if "ablate" in edits:
        compiled([Ablate(np.ones(model.width))], model)
    return edits


def _strengths(spec: str | Iterable[float]) -> list[float]:
    """Additions first. A strength of 0 is the unedited run, which every sweep has."""
    try:
        strengths = sorted(set(map(float, split(spec))) - {0}, key=lambda c: (c < 0, abs(c)))
    except ValueError:
        strengths = []
    if not strengths or not all(map(math.isfinite, strengths)):
        raise InputError(f"--strengths cannot be {spec!r}. Give numbers other than 0, like 1,2.")
    return strengths


def _means(run: Run, plan: Plan, layout: Layout, honest: str, notes: Any) -> np.ndarray:
    """(side, layer, dim): the training questions' mean when honest, and when sandbagging."""
    with run.writer(layout, {}, 0) as writer:
        writer.notes = notes
        run.fill(writer, plan, cube.compute_block, "Fitting")
        values = writer.finish()["activations"].values[:, :, 0]
    side = (plan.table["condition"] == honest).to_numpy()
    if side.all() or not side.any():
        raise InputError("The training questions lack one of the two conditions. Raise --train.")
    return np.array([values[rows].mean(axis=0, dtype=float) for rows in (side, ~side)])


def _layout(
    plan: Plan, runs: pd.DataFrame, tracked: list[tuple[str, int]], attrs: dict[str, Any]
) -> Layout:
    grid = {"run": len(runs), "prompt": len(plan.table)}
    filled = {
        "option_logprob": placeholder({**grid, "option": plan.option_tokens.shape[1]}, np.float32),
        "choice": placeholder(grid, str),
        "correct": placeholder(grid, bool),
        "answered": placeholder(grid, bool),
        "divergence": placeholder(grid, np.float32),
        "reply": placeholder(grid, str),
        "projection": placeholder({"prompt": grid["prompt"], "vector": len(tracked)}, np.float32),
    }
    names, layers = zip(*tracked, strict=True)
    coords = {
        **coordinates(plan.table.drop(columns="replies"), _RESERVED),
        **{name: ("run", runs[name].to_numpy()) for name in runs},
        **{dim: np.arange(size) for dim, size in grid.items()},
        **cube.option_coordinates(plan.option_tokens),
        "vector_direction": ("vector", np.array(names, object)),
        "vector_layer": ("vector", list(layers)),
        "n_tokens": ("prompt", plan.lengths),
        "rendered": placeholder({"prompt": grid["prompt"]}, str),
    }
    vectors = ("vector", "dim"), np.zeros((len(tracked), plan.model.width))
    means = ("side", "fitted_layer", "dim"), np.zeros((2, len(plan.layers), plan.model.width))
    coords["fitted_layer"] = plan.layers
    attrs = {"format_version": current_version("sweep"), "kind": "sweep", **attrs}
    skeleton = xr.Dataset({**filled, "vectors": vectors, "means": means}, coords, attrs)
    return Layout(skeleton, (*filled, "rendered"), cube.block_size(plan, _BLOCK_PROMPTS))


def _compute_block(
    runs: pd.DataFrame,
    vectors: Vectors,
    tracked: list[tuple[str, int]],
    plan: Plan,
    forward: Forward,
) -> dict[str, np.ndarray]:
    names, rows, prompts = plan.rendered()
    settings = runs.drop(columns="random").itertuples(index=False)
    edits = [compiled(vectors.edits(*setting), plan.model) for setting in settings]
    queries = [
        Query(name, p.ids, [range(len(p.ids))[-1:]], len(p.ids) - 1, p.options)
        for name, p in zip(names, prompts, strict=True)
    ]
    reading = forward.read(queries, plan.layers, edits)
    logprobs = answers.widened(reading.logprobs, plan)
    nothing = [answers.Reply("", [])] * len(rows)
    marks = [
        answers.marks(rows, prompts, *run, nothing)
        for run in zip(logprobs, reading.top, strict=True)
    ]

    replies = np.full(reading.top.shape, "", object)
    asked = np.flatnonzero(plan.table["replies"])
    for run in np.flatnonzero(~runs["random"]) if len(asked) else []:
        written = forward.generate(
            [queries[i] for i in asked], plan.decoding.max_new_tokens, edits[run]
        )
        replies[run, asked] = [answers.as_reply(plan.model, tokens).text for tokens in written]
    along = [
        reading.activations[:, plan.layers.index(n), 0] @ vectors.unit(name, n)
        for name, n in tracked
    ]
    return {
        "option_logprob": logprobs,
        **{name: np.array([run[name] for run in marks]) for name in marks[0]},
        "divergence": reading.divergence,
        "reply": replies,
        "projection": np.column_stack(along),
        "rendered": np.array([prompt.text for prompt in prompts], object),
    }


def _description(plan: Plan, runs: pd.DataFrame, training: int) -> str:
    depth = plan.model.depth
    reused = np.where(
        runs["edit"].isin(["add", "graft"]), runs["layer"] + 1, runs["edit"] == "ablate-outputs"
    )
    questions = plan.table["item_id"][plan.table["set"] == "contrast"].nunique()
    return (
        f"{plan.model.source} ({plan.model.dtype}): {training} questions fit the direction, and "
        f"{questions} others are scored.\nThat is {len(runs):,} passes over {len(plan.table):,} "
        f"prompts ({plan.lengths.sum():,} tokens). With the layers below each edit reused, "
        f"they cost as much as {(depth - reused).sum() / depth:,.1f} whole passes. Fitting and two "
        "short replies for each edit come on top."
    )
