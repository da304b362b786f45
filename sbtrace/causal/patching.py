"""Patch each question's sandbag run from its honest run, at each layer and site in turn."""

import logging
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.causal.layout import answer_values, check_questions, finished_sweep, sweep_layout
from sbtrace.engine.batching import Query
from sbtrace.engine.edit_targets import EditTargets, PatchSource, PatchSpec
from sbtrace.engine.edits import selection_name
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.options import SweepOptions
from sbtrace.recording import answers, identity
from sbtrace.recording.blocks import Runner
from sbtrace.recording.edited_tokens import TargetFinder
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import Recipe
from store import InputError
from store.axes import parse_sites

log = logging.getLogger("sbtrace")


def plan_patches(
    model: Model, recipe: Recipe, options: SweepOptions, runner: Runner
) -> Callable[[], xr.Dataset]:
    """Plan to record the answers under every patch. Nothing is fitted, so all are scored."""
    contrast = (options.honest, options.sandbag)
    table, _ = replace(recipe, needed=contrast).worded(model)
    questions = table[(table["set"] == "contrast") & table["condition"].isin(contrast)]
    check_questions(questions)
    layers = "all" if options.layers is None else options.layers
    plan = make_plan(model, questions, replace(recipe, layers=layers))
    sites, at = parse_sites(options.site or "all"), selection_name(options.at or "last")
    plan = replace(plan, edit_targets=_edit_targets(plan, options.honest, at, recipe.seed))
    runs = _runs(sites, plan.layers)
    settings = identity.settings(plan) | {
        "honest": options.honest,
        "sandbag": options.sandbag,
        "edits": ["patch"],
        "sites": ",".join(sites),
        "at": at,
        "seed": recipe.seed,
    }
    example = _example(plan)
    layout = sweep_layout(plan, runs, [], settings | plan.notes | {"patched": example})

    def record() -> xr.Dataset:
        log.info("%s", _description(plan, runs, example))
        compute = partial(_compute_block, runs)
        with runner.writer(model, layout, settings, layout.skeleton.nbytes) as writer:
            return finished_sweep(writer, runner.fill(writer, plan, compute, "Patching"))

    return record


def _runs(sites: list[str], layers: list[int]) -> pd.DataFrame:
    """List the runs, with the unedited one first. A `control` patches from another question."""
    patches = (("patch", *setting) for setting in product(sites, layers, (False, True)))
    rows = [("none", "none", -1, False), *patches]
    return pd.DataFrame(rows, columns=["edit", "site", "layer", "control"])


def _edit_targets(plan: Plan, honest: str, at: str, seed: int) -> list[EditTargets]:
    """Give each sandbag prompt two copies, which `_under` moves to a run's site and layer.

    The first is from its own honest prompt. The second puts another question's in the same places.
    """
    finder, items = TargetFinder(plan), plan.table["item_id"].to_numpy()
    sources = finder.sources(honest)
    origins = np.array(list(sources.values()))
    if len(set(items[origins])) < 2:
        raise InputError("Patching needs two questions or more. Add some to `prompts=`.")
    rng, edit_targets = np.random.default_rng(seed), [EditTargets()] * len(items)
    for row, origin in sources.items():
        pairs = finder.pairs(row, origin, at)
        other = int(rng.choice(origins[items[origins] != items[row]]))
        ours, theirs = finder.tokens(origin, at), finder.tokens(other, at)
        # The chosen tokens of the two questions are lined up at their ends.
        moved = {token: max(0, len(theirs) - len(ours) + i) for i, token in enumerate(ours)}
        unrelated = tuple((to, theirs[moved[token]]) for to, token in pairs if theirs)
        own = PatchSpec("", -1, pairs, PatchSource(finder.ids(origin), EditTargets()))
        edit_targets[row] = EditTargets(
            patches=(
                own,
                PatchSpec("", -1, unrelated, PatchSource(finder.ids(other), EditTargets())),
            )
        )
    return edit_targets


def _under(
    edit_targets: Sequence[EditTargets], site: str, layer: int, control: bool
) -> list[EditTargets]:
    """Return each prompt's targets in one run."""
    return [
        EditTargets(patches=(replace(targets.patches[control], site=site, layer=layer),))
        if targets.patches and layer >= 0
        else EditTargets()
        for targets in edit_targets
    ]


def _compute_block(runs: pd.DataFrame, plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    """Answer a block's prompts under every run. The honest ones are answered only once."""
    names, rows, prompts = plan.rendered()
    settings = runs[["site", "layer", "control"]].itertuples(index=False)
    edit_targets = [_under(plan.edit_targets, *setting) for setting in settings]
    asked = np.array(
        [
            [not run or bool(targets.patches) for targets in own]
            for run, own in enumerate(edit_targets)
        ]
    )
    # All the runs of a question go in one batch, where they share what comes before the patch.
    queries = [
        Query(
            names[i],
            prompts[i].ids,
            answer_at=len(prompts[i].ids) - 1 if prompts[i].options else None,
            options=prompts[i].options,
            targets=edit_targets[run][i],
            group=rows[i]["item_id"],
        )
        for run, i in np.argwhere(asked)
    ]
    reading = forward.read(queries, [])
    query_of = np.where(asked, asked.cumsum().reshape(asked.shape) - 1, np.arange(len(prompts)))

    replies: list[list[answers.Reply]] = []
    for own, wanted in zip(edit_targets, asked, strict=True):
        patched = replace(plan, edit_targets=own, generated=plan.generated & wanted)
        written = answers.replies(patched, forward, names, rows, prompts, [])
        replies.append([one[0] if wanted[i] else replies[0][i] for i, one in enumerate(written)])
    return answer_values(plan, reading.logprobs[0][query_of], reading.top[0][query_of], replies)


def _example(plan: Plan) -> str:
    """Quote the tokens that are patched in the first question."""
    row, targets = next(
        (row, targets) for row, targets in enumerate(plan.edit_targets) if targets.patches
    )
    ids = plan.prompts[row].rendered().ids
    tokens = [ids[token] for token, _ in targets.patches[0].pairs]
    text = textwrap.shorten(plan.model.tokenizer.decode(tokens), 300)
    return f"{len(tokens)} token(s) of the first question: {text!r}"


def _description(plan: Plan, runs: pd.DataFrame, example: str) -> str:
    patched = np.array([bool(targets.patches) for targets in plan.edit_targets])
    text = (
        f"{plan.model.source} ({plan.model.dtype}): {patched.sum():,} prompts get "
        f"{len(runs) - 1:,} patches each, half of them controls, at {example}."
    )
    if replies := int((plan.generated & patched).sum()) * len(runs):
        text += (
            f"\nMost of the time will go to generating {replies:,} replies. For fewer, lower "
            "`limit=`, or name fewer `layers=` or one `site=`."
        )
    return text
