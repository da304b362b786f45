"""Lay out the store of a sweep, and compute the values of one of its blocks."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.causal.directions import Vectors
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from sbtrace.recording import answers
from sbtrace.recording.blocks import Work
from sbtrace.recording.layout import RESERVED, block_sizes, option_coordinates
from sbtrace.recording.plan import Plan, rows_of
from store import InputError
from store.allowing import allowed_attr
from store.columns import coordinates
from store.disk.encoding import Layout, placeholder
from store.disk.writer import MemoryWriter, Writer

_BLOCK_PROMPTS = 24
_RESERVED = (
    *RESERVED,
    *("direction", "edit", "strength", "scale", "random", "vector", "vectors", "projection"),
    *("vector_direction", "vector_layer", "divergence", "reply", "replies", "means", "side"),
    "fitted_layer",
)


def check_questions(questions: pd.DataFrame) -> None:
    for name, row in rows_of(questions):
        if not row.get("options") and not row.get("answer"):
            raise InputError(
                f"{name}: a sweep needs questions, and this has neither options nor a correct "
                "answer. Add one, or take it out of `prompts=`."
            )


def sweep_layout(
    plan: Plan, runs: pd.DataFrame, tracked: list[tuple[str, int]], attrs: dict[str, Any]
) -> Layout:
    """Lay out the store.

    `tracked` has the (direction, layer) pairs to project prompts on. A sweep of patches has none.
    """
    grid = {"run": len(runs), "prompt": len(plan.table)}
    filled = {
        "choice": placeholder(grid, str),
        "correct": placeholder(grid, bool),
        "answered": placeholder(grid, bool),
        "reply": placeholder(grid, str),
    }
    known: dict[str, Any] = {name: ("run", runs[name].to_numpy()) for name in runs}
    if options := plan.option_tokens.shape[1]:
        filled = {"option_logprob": placeholder({**grid, "option": options}, np.float32), **filled}
        known |= option_coordinates(plan.option_tokens)
    if plan.writes_replies:
        filled["finished"] = placeholder(grid, bool)
        known["graded"] = ("prompt", plan.graded)
    if plan.think:
        filled["reasoning"] = placeholder(grid, str)
    fitted: dict[str, Any] = {}
    if tracked:
        names, layers = zip(*tracked, strict=True)
        projections = {"prompt": grid["prompt"], "vector": len(tracked)}
        filled["divergence"] = placeholder(grid, np.float32)
        filled["projection"] = placeholder(projections, np.float32)
        known["vector_direction"] = ("vector", np.array(names, object))
        known["vector_layer"] = ("vector", list(layers))
        known["fitted_layer"] = plan.layers
        width = plan.model.width
        fitted["vectors"] = ("vector", "dim"), np.zeros((len(tracked), width))
        fitted["means"] = ("side", "fitted_layer", "dim"), np.zeros((2, len(plan.layers), width))
    table = plan.table.drop(columns="replies") if tracked else plan.table
    coords = {
        **coordinates(table, {*_RESERVED, *filled, *known}),
        **{dim: np.arange(size) for dim, size in grid.items()},
        **known,
        "n_tokens": ("prompt", plan.lengths),
        "rendered": placeholder({"prompt": grid["prompt"]}, str),
    }
    # Each sweep gets the oldest version that holds it, as `store/formats.py` describes them.
    version = (2 if plan.writes_replies else 1) if tracked else 3
    attrs = {"format_version": version, "kind": "sweep", **attrs}
    skeleton = xr.Dataset({**filled, **fitted}, coords, attrs)
    block, gpu_block = block_sizes(plan, _BLOCK_PROMPTS)
    return Layout(skeleton, (*filled, "rendered"), block, gpu_block=gpu_block)


def finished_sweep(writer: Writer | MemoryWriter, work: Work) -> xr.Dataset:
    """Finish the store, and note what this call computed."""
    swept = writer.finish()
    # A sweep that was finished already is not rewritten.
    swept.attrs |= allowed_attr(writer.layout.skeleton.attrs.get("allowed", []))
    sizes = {"prompts": swept.sizes["prompt"], "runs": swept.sizes["run"]}
    swept.encoding["run"] = {"path": writer.path, **sizes, **asdict(work)}
    return swept


def last_token_queries(plan: Plan) -> list[Query]:
    """Ask for each prompt's activations at its last token, and for what would follow it."""
    names, _, prompts = plan.rendered()
    return [
        Query(name, p.ids, [range(len(p.ids))[-1:]], len(p.ids) - 1, p.options, targets=targets)
        for name, p, targets in zip(names, prompts, plan.edit_targets, strict=True)
    ]


def compute_sweep_block(
    runs: pd.DataFrame,
    vectors: Vectors,
    tracked: list[tuple[str, int]],
    plan: Plan,
    forward: Forward,
) -> dict[str, np.ndarray]:
    """Answer the prompts of one block under every run."""
    rendered = plan.rendered()
    settings = runs.drop(columns="random").itertuples(index=False)
    edits = [compiled(vectors.edits(*setting), plan.model) for setting in settings]
    reading = forward.read(last_token_queries(plan), plan.layers, edits, sites=plan.sites)

    # Under every edit but the random ones, a few neutral prompts get a reply too.
    with_samples = replace(plan, generated=plan.generated | plan.table["replies"].to_numpy())
    replies = []
    for run, is_random in enumerate(runs["random"]):
        asked = plan if is_random else with_samples
        replies.append([one[0] for one in answers.replies(asked, forward, *rendered, edits[run])])
    # An edit that leaves a prompt's own tokens alone shows no damage in its next token.
    spared = [
        any(not selection.within(length) for selection in targets.selections)
        for targets, length in zip(plan.edit_targets, plan.lengths, strict=True)
    ]
    reading.divergence[1:, spared] = np.nan
    along = [
        reading.activations[:, plan.layers.index(n), 0] @ vectors.unit(name, n)
        for name, n in tracked
    ]
    return {
        **answer_values(plan, reading.logprobs, reading.top, replies),
        "divergence": reading.divergence,
        "projection": np.column_stack(along),
    }


def answer_values(
    plan: Plan, logprobs: np.ndarray, top: np.ndarray, replies: Sequence[Sequence[answers.Reply]]
) -> dict[str, np.ndarray]:
    """Mark a block's answers. The last three arguments run over (run, prompt)."""
    _, rows, prompts = plan.rendered()
    logprobs = answers.widened(logprobs, plan)
    marks = [answers.marks(plan, rows, *run) for run in zip(logprobs, top, strict=True)]
    return {
        "option_logprob": logprobs,
        **{name: np.array([run[name] for run in marks]) for name in marks[0]},
        "reply": np.array([[reply.text for reply in run] for run in replies], object),
        "reasoning": np.array([[reply.reasoning for reply in run] for run in replies], object),
        "finished": np.array([[reply.finished for reply in run] for run in replies], bool),
        "rendered": np.array([prompt.text for prompt in prompts], object),
    }
