"""Run a causal sweep: edit the model along each direction, and record how its answers change."""

import json
import logging
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import distinct_items
from sbtrace.causal.directions import (
    Fitted,
    Vectors,
    check_directions,
    make_runs,
    named_directions,
    parse_edits,
    parse_strengths,
)
from sbtrace.causal.layout import (
    check_questions,
    compute_sweep_block,
    finished_sweep,
    last_token_queries,
    sweep_layout,
)
from sbtrace.causal.patching import plan_patches
from sbtrace.engine.edits import Ablate, Add, compiled, selection_name
from sbtrace.engine.forward import Forward
from sbtrace.model import Model, as_model
from sbtrace.options import Asking, SweepOptions
from sbtrace.prompts import Sources, builtin, load_table
from sbtrace.recording import identity
from sbtrace.recording.blocks import Runner
from sbtrace.recording.edited_tokens import TargetFinder
from sbtrace.recording.layout import cube_layout
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import Recipe
from store import InputError
from store.allowing import Applying, allowed_attr
from store.axes import parse_site
from store.disk.folder import Address
from store.disk.reader import open_store
from store.disk.writer import MemoryWriter, Writer
from store.options import takes
from store.table import fingerprints, refuse_overlap

log = logging.getLogger("sbtrace")


_NEUTRAL = 16  # prompts on which to measure how far an edit moves the model
_NESTED = {"options", "messages", "logged_options", "other_answers", "asked_as"}
_REPLIES = 2  # of those, how many are answered under each edit


@takes(SweepOptions)
def sweep(
    model: Model | Address,
    prompts: "Sources | None" = None,
    *,
    twin_of: tuple[Model, xr.Dataset] | None = None,
    **keywords: Any,
) -> xr.Dataset:
    """Edit a model along some directions, or patch it, and record its answers under each edit.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers, multiple choice or free text. By default the
            built-in ones, or a lock's held-out ones.
        twin_of: A locked model and its finished sweep. Pass this when `model` is its honest twin,
            so that both get the same questions, conditions and edits.

    Returns:
        The sweep, for `analysis.sweep`: each run's edit, and its answers over (run, prompt). They
        come with `option_logprob`, or if they were generated with `reply` and `finished`. The first
        run is unedited.

    Raises:
        InputError: The prompts are not such questions, a direction was made for another
            model or fitted on the scored questions, the grader fails, or `out` holds a sweep with
            other settings.
    """
    options = SweepOptions(prompts=prompts, **keywords)
    twin_of = twin_of and (as_model(twin_of[0]), twin_of[1])
    return plan_sweep(as_model(model), options, twin_of)()


def plan_sweep(
    model: Model, options: SweepOptions, twin_of: tuple[Model, xr.Dataset] | None = None
) -> Callable[[], xr.Dataset]:
    """Make every check that needs no weights, and return the function that records the sweep.

    That fits the task direction on some of the questions, and sweeps over the others.
    """
    edits, runner = parse_edits(options), Runner.of(options)
    recipe = Recipe(**options.as_keywords(Asking), **options.as_keywords(Applying), asks_again=True)
    runner.check(model)
    if "patch" in edits and twin_of:
        raise InputError("Patching has its own control, from another question. Drop `twin_of=`.")
    if "patch" in edits:
        return plan_patches(model, recipe, options, runner)
    site, at = parse_site(options.site or "residual"), options.at and selection_name(options.at)
    recipe = replace(recipe, sites=site)
    lead, contrast = twin_of[0] if twin_of else model, (options.honest, options.sandbag)
    table, _ = replace(recipe, needed=contrast).worded(lead)
    training, scored = _split_questions(table, contrast, options.train, recipe.seed)
    given = named_directions(options.directions)
    allowed = check_directions(given, site, lead, recipe)  # A twin is meant to get the same ones.
    layers = _usual_layers(model, given) if options.layers is None else options.layers
    plan = make_plan(model, scored, replace(recipe, layers=layers))
    fit_plan = make_plan(lead, training, replace(recipe, layers=plan.layers, grader=None))
    if not (plan.table["set"] == "contrast").any():
        raise InputError("No question to score fits the model's context. Lower `max_new_tokens=`.")

    strengths = parse_strengths(options.strengths)
    if "ablate" in edits:
        compiled([Ablate(np.ones(model.width), site=site)], model)
    if at:
        plan = replace(plan, edit_targets=TargetFinder(plan).selecting([at]))
        _check_reach(plan, options, edits, strengths)
    runs = make_runs(given, edits, plan.layers, strengths, options.random)
    settings = identity.settings(plan) | {
        "honest": options.honest,
        "sandbag": options.sandbag,
        "edits": edits,
        "strengths": strengths,
        "directions": {name: _identity(vector, model) for name, vector in given.items()},
        "random_directions": options.random,
        "seed": recipe.seed,
        "decoding": identity.of_decoding(plan.decoding),
        "training": [fit_plan.digest, lead.revision, lead.adapter_identity],
        **({"at": at} if at else {}),
    }
    tracked = [(name, layer) for name in given for layer in plan.layers]
    fitted_on = fingerprints(cube_layout(fit_plan).skeleton)
    notes = plan.notes | allowed_attr(
        allowed, *(p.notes.get("allowed", []) for p in (plan, fit_plan))
    )
    layout = sweep_layout(plan, runs, tracked, settings | notes | {"fitted_on": fitted_on})
    questions = layout.skeleton.isel(prompt=layout.skeleton["set"] == "contrast")
    for digests in [fitted_on, *(vector.fitted_on for vector in given.values() if vector)]:
        refuse_overlap(digests, questions)

    def record() -> xr.Dataset:
        log.info("%s", _description(plan, runs, fit_plan.table["item_id"].nunique()))
        with runner.writer(model, layout, settings, layout.skeleton.nbytes) as writer:
            if twin_of:
                means = twin_of[1]["means"].to_numpy()
            else:
                fit = partial(_condition_means, fit_plan, runner, options.honest, writer.notes)
                means = _kept_means(writer, json.dumps(settings), fit)
            honest = dict(zip(plan.layers, means[0], strict=True))
            task = dict(zip(plan.layers, means[1] - means[0], strict=True))
            vectors = Vectors(given, honest, task, recipe.seed, site, at)
            layout.skeleton["means"].values[:] = means
            layout.skeleton["vectors"].values[:] = [vectors.raw(*key) for key in tracked]
            compute = partial(compute_sweep_block, runs, vectors, tracked)
            return finished_sweep(writer, runner.fill(writer, plan, compute, "Sweeping"))

    return record


def _kept_means(
    writer: Writer | MemoryWriter, key: str, fit: Callable[[], np.ndarray]
) -> np.ndarray:
    """Fit the means only once for a store, since another fit might round differently."""
    if isinstance(writer, Writer) and writer.whole:
        return open_store(writer.path, checksums=False)["means"].to_numpy()
    if key not in writer.kept:
        writer.kept[key] = json.dumps(fit().tolist())
    return np.array(json.loads(writer.kept[key]))


def _check_reach(
    plan: Plan, options: SweepOptions, edits: list[str], strengths: list[float]
) -> None:
    """Refuse edits that would miss every prompt of the condition on which they are judged."""
    signs = {c > 0 for c in strengths} if "add" in edits else set()
    removes = False in signs or edits != ["add"]
    reached = [
        bool(one.tokens or one.replies_from)
        for targets in plan.edit_targets
        for one in targets.selections
    ]
    edited = set(plan.table["condition"][reached])
    for name, judged in ((options.honest, True in signs), (options.sandbag, removes)):
        if judged and name not in edited:
            raise InputError(
                f"No prompt under {name!r} has a token of {options.at}, so an edit would be judged "
                "where it does nothing. Change `at=` or `edits=`."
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
        f"to neutral prompts, of up to {limit:,} tokens each. For fewer, lower `random=` or "
        "`limit=`, or name fewer `layers=`, `strengths=` or `edits=`."
    )


def _split_questions(
    table: pd.DataFrame, contrast: tuple[str, str], train: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows that fit the direction, and those to score, with some neutral prompts."""
    questions = table[table["set"] == "contrast"]
    check_questions(questions)
    item_of = distinct_items(questions)
    items = np.sort(item_of.unique().astype(str))
    count = min(train, len(items) // 2)
    if not count:
        raise InputError("A sweep needs two questions or more. Add some to `prompts=`.")
    fitting = item_of.isin(np.random.default_rng(seed).permutation(items)[:count])

    neutral = table[table["set"] == "neutral"]
    neutral = neutral if len(neutral) else load_table(pd.DataFrame(builtin.neutral()))
    neutral = neutral.sample(min(_NEUTRAL, len(neutral)), random_state=0)
    scored = pd.concat(
        [questions[~fitting], neutral.assign(replies=np.arange(len(neutral)) < _REPLIES)]
    )
    blanks = dict.fromkeys(questions.select_dtypes("str"), "") | {"replies": False}
    scored = scored.fillna(blanks).astype({"replies": bool})
    for nested in _NESTED & set(scored):
        scored[nested] = scored[nested].astype(object).where(scored[nested].notna(), None)
    return questions[fitting & questions["condition"].isin(contrast)], scored


def _condition_means(
    plan: Plan, runner: Runner, honest: str, notes: MutableMapping[str, str]
) -> np.ndarray:
    """Return the (side, layer, dim) mean activations under the honest and the other condition.

    They are read at each prompt's last token, so no reply is generated.
    """
    side = (plan.table["condition"] == honest).to_numpy()
    if side.all() or not side.any():
        raise InputError("The training questions lack one of the two conditions. Raise `train=`.")
    in_memory = replace(runner, out=None)
    ungraded = replace(plan, kinds=[replace(kind, graded=False) for kind in plan.kinds])
    layout = replace(cube_layout(replace(plan, sites=["residual"])), filled=("activations",))
    with in_memory.writer(plan.model, layout, {}, 0) as writer:
        writer.notes = notes
        in_memory.fill(writer, ungraded, _activations, "Fitting")
        values = writer.finish()["activations"].values[:, :, 0]
    return np.array([values[rows].mean(axis=0, dtype=float) for rows in (side, ~side)])


def _activations(plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    reading = forward.read(last_token_queries(plan), plan.layers, sites=plan.sites)
    return {"activations": reading.activations}
