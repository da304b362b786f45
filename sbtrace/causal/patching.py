"""Patch each question's sandbag run from its honest run, at each layer and site in turn."""

import logging
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.causal.design import SweepDesign
from sbtrace.causal.layout import answer_values, sweep_layout
from sbtrace.causal.questions import check_unanswered
from sbtrace.engine.aims import Aim, Copy, Source
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import selection_name
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.recording import answers, identity
from sbtrace.recording.aiming import Aimer
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import warn_of_mismatches
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import Recipe
from store import InputError
from store.axes import parse_sites

log = logging.getLogger("sbtrace")


def record_patches(model: Model, recipe: Recipe, design: SweepDesign, runner: Runner) -> xr.Dataset:
    """Record the answers under every patch. Nothing is fitted, so every question is scored."""
    contrast = (design.honest, design.sandbag)
    table, _ = replace(recipe, needed=contrast).worded(model)
    questions = table[(table["set"] == "contrast") & table["condition"].isin(contrast)]
    check_unanswered(table, questions)
    layers = "all" if design.layers is None else design.layers
    plan = make_plan(model, questions, replace(recipe, layers=layers))
    sites, at = parse_sites(design.site or "all"), selection_name(design.at or "last")
    plan = replace(plan, aims=_aims(plan, design.honest, at, recipe.seed))
    runs = _runs(sites, plan.layers)
    settings = identity.settings(plan) | {
        "honest": design.honest,
        "sandbag": design.sandbag,
        "edits": ["patch"],
        "sites": ",".join(sites),
        "at": at,
        "seed": recipe.seed,
    }
    layout = sweep_layout(plan, runs, [], settings | plan.notes | {"patched": _example(plan)})
    warn_of_mismatches(model, layout.skeleton)
    log.info("%s", _description(plan, runs))
    with runner.writer(model, layout, settings, layout.skeleton.nbytes) as writer:
        work = runner.fill(writer, plan, partial(_compute_block, runs), "Patching")
        result = writer.finish()
    result.encoding["run"] = {"prompts": len(plan.table), "runs": len(runs), **asdict(work)}
    return result


def _runs(sites: list[str], layers: list[int]) -> pd.DataFrame:
    """List the runs, with the unedited one first. A `control` patches from another question."""
    patches = (("patch", *setting) for setting in product(sites, layers, (False, True)))
    rows = [("none", "none", -1, False), *patches]
    return pd.DataFrame(rows, columns=["edit", "site", "layer", "control"])


def _aims(plan: Plan, honest: str, at: str, seed: int) -> list[Aim]:
    """Give each sandbag prompt two copies, which `_under` moves to a run's site and layer.

    The first is from its own honest prompt. The second puts another question's in the same places.
    """
    aimer, items = Aimer(plan), plan.table["item_id"].to_numpy()
    sources = aimer.sources(honest)
    origins = np.array(list(sources.values()))
    if len(set(items[origins])) < 2 or seed < 0:
        raise InputError("Patching needs two questions, and --seed of 0 or more.")
    rng, aims = np.random.default_rng(seed), [Aim()] * len(items)
    for row, origin in sources.items():
        pairs = aimer.pairs(row, origin, at)
        other = int(rng.choice(origins[items[origins] != items[row]]))
        ours, theirs = aimer.tokens(origin, at), aimer.tokens(other, at)
        # The chosen tokens of the two questions are lined up at their ends.
        moved = {token: max(0, len(theirs) - len(ours) + i) for i, token in enumerate(ours)}
        unrelated = tuple((to, theirs[moved[token]]) for to, token in pairs if theirs)
        own = Copy("", -1, pairs, Source(aimer.ids(origin), Aim()))
        aims[row] = Aim(copies=(own, Copy("", -1, unrelated, Source(aimer.ids(other), Aim()))))
    return aims


def _under(aims: Sequence[Aim], site: str, layer: int, control: bool) -> list[Aim]:
    """Return each prompt's aim in one run."""
    return [
        Aim(copies=(replace(aim.copies[control], site=site, layer=layer),))
        if aim.copies and layer >= 0
        else Aim()
        for aim in aims
    ]


def _compute_block(runs: pd.DataFrame, plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    """Answer a block's prompts under every run. The honest ones are answered only once."""
    names, rows, prompts = plan.rendered()
    settings = runs[["site", "layer", "control"]].itertuples(index=False)
    aims = [_under(plan.aims, *setting) for setting in settings]
    asked = np.array([[not run or bool(aim.copies) for aim in own] for run, own in enumerate(aims)])
    # All the runs of a question go in one batch, where they share what comes before the patch.
    queries = [
        Query(
            names[i],
            prompts[i].ids,
            answer_at=len(prompts[i].ids) - 1 if prompts[i].options else None,
            options=prompts[i].options,
            aim=aims[run][i],
            group=rows[i]["item_id"],
        )
        for run, i in np.argwhere(asked)
    ]
    reading = forward.read(queries, [])
    query_of = np.where(asked, asked.cumsum().reshape(asked.shape) - 1, np.arange(len(prompts)))

    replies: list[list[answers.Reply]] = []
    for own, wanted in zip(aims, asked, strict=True):
        patched = replace(plan, aims=own, generated=plan.generated & wanted)
        written = answers.replies(patched, forward, names, rows, prompts, [])
        replies.append([one[0] if wanted[i] else replies[0][i] for i, one in enumerate(written)])
    return answer_values(plan, reading.logprobs[0][query_of], reading.top[0][query_of], replies)


def _example(plan: Plan) -> str:
    """Quote the tokens that are patched in the first question."""
    row, aim = next((row, aim) for row, aim in enumerate(plan.aims) if aim.copies)
    ids = plan.prompts[row].rendered().ids
    tokens = [ids[token] for token, _ in aim.copies[0].pairs]
    text = textwrap.shorten(plan.model.tokenizer.decode(tokens), 300)
    return f"{len(tokens)} token(s) of the first question: {text!r}"


def _description(plan: Plan, runs: pd.DataFrame) -> str:
    patched = np.array([bool(aim.copies) for aim in plan.aims])
    text = (
        f"{plan.model.source} ({plan.model.dtype}): {patched.sum():,} prompts get "
        f"{len(runs) - 1:,} patches each, half of them controls, at {_example(plan)}."
    )
    if replies := int((plan.generated & patched).sum()) * len(runs):
        text += (
            f"\nMost of the time will go to generating {replies:,} replies. For fewer, lower "
            "--limit, or name fewer --layers or one --site."
        )
    return text
