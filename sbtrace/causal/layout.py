"""Lay out the store of a sweep, and compute the values of one of its blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.render import Rendered
from sbtrace.causal.directions import Vectors
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from sbtrace.recording import answers
from sbtrace.recording.layout import RESERVED, block_size, option_coordinates
from sbtrace.recording.plan import Plan
from store.columns import coordinates
from store.disk.encoding import Layout, placeholder
from store.formats import current_version

_BLOCK_PROMPTS = 24
_RESERVED = (
    *RESERVED,
    *("direction", "edit", "strength", "scale", "random", "vector", "vectors", "projection"),
    *("vector_direction", "vector_layer", "divergence", "reply", "replies", "means", "side"),
    "fitted_layer",
)


def sweep_layout(
    plan: Plan, runs: pd.DataFrame, tracked: list[tuple[str, int]], attrs: dict[str, Any]
) -> Layout:
    """Lay out the store. `tracked` has the (direction, layer) pairs to project prompts on."""
    grid = {"run": len(runs), "prompt": len(plan.table)}
    filled = {
        "choice": placeholder(grid, str),
        "correct": placeholder(grid, bool),
        "answered": placeholder(grid, bool),
        "divergence": placeholder(grid, np.float32),
        "reply": placeholder(grid, str),
        "projection": placeholder({"prompt": grid["prompt"], "vector": len(tracked)}, np.float32),
    }
    known: dict[str, Any] = {}
    if options := plan.option_tokens.shape[1]:
        filled = {"option_logprob": placeholder({**grid, "option": options}, np.float32), **filled}
        known |= option_coordinates(plan.option_tokens)
    if plan.writes_replies:
        filled["finished"] = placeholder(grid, bool)
        known["graded"] = ("prompt", plan.graded)
    if plan.think:
        filled["reasoning"] = placeholder(grid, str)
    names, layers = zip(*tracked, strict=True)
    coords = {
        **coordinates(plan.table.drop(columns="replies"), {*_RESERVED, *filled, *known}),
        **{name: ("run", runs[name].to_numpy()) for name in runs},
        **{dim: np.arange(size) for dim, size in grid.items()},
        **known,
        "vector_direction": ("vector", np.array(names, object)),
        "vector_layer": ("vector", list(layers)),
        "n_tokens": ("prompt", plan.lengths),
        "rendered": placeholder({"prompt": grid["prompt"]}, str),
    }
    vectors = ("vector", "dim"), np.zeros((len(tracked), plan.model.width))
    means = ("side", "fitted_layer", "dim"), np.zeros((2, len(plan.layers), plan.model.width))
    coords["fitted_layer"] = plan.layers
    # A reader of version 1 would take the replies that were cut short for wrong answers.
    version = current_version("sweep") if plan.writes_replies else 1
    attrs = {"format_version": version, "kind": "sweep", **attrs}
    skeleton = xr.Dataset({**filled, "vectors": vectors, "means": means}, coords, attrs)
    return Layout(skeleton, (*filled, "rendered"), block_size(plan, _BLOCK_PROMPTS))


def last_token_queries(names: Sequence[str], prompts: Sequence[Rendered]) -> list[Query]:
    """Ask for each prompt's activations at its last token, and for what would follow it."""
    return [
        Query(name, p.ids, [range(len(p.ids))[-1:]], len(p.ids) - 1, p.options)
        for name, p in zip(names, prompts, strict=True)
    ]


def compute_sweep_block(
    runs: pd.DataFrame,
    vectors: Vectors,
    tracked: list[tuple[str, int]],
    plan: Plan,
    forward: Forward,
) -> dict[str, np.ndarray]:
    """Answer the prompts of one block under every run."""
    names, rows, prompts = plan.rendered()
    settings = runs.drop(columns="random").itertuples(index=False)
    edits = [compiled(vectors.edits(*setting), plan.model) for setting in settings]
    reading = forward.read(last_token_queries(names, prompts), plan.layers, edits)
    logprobs = answers.widened(reading.logprobs, plan)

    # Under every edit but the random ones, a few neutral prompts get a reply too.
    with_samples = replace(plan, generated=plan.generated | plan.table["replies"].to_numpy())
    replies, marks = [], []
    for run, is_random in enumerate(runs["random"]):
        asked = plan if is_random else with_samples
        written = answers.replies(asked, forward, names, rows, prompts, edits[run])
        replies.append([greedy for greedy, *_ in written])
        scores = logprobs[run], reading.top[run]
        marks.append(answers.marks(names, rows, prompts, *scores, replies[run], plan.grader))
    along = [
        reading.activations[:, plan.layers.index(n), 0] @ vectors.unit(name, n)
        for name, n in tracked
    ]
    return {
        "option_logprob": logprobs,
        **{name: np.array([run[name] for run in marks]) for name in marks[0]},
        "divergence": reading.divergence,
        "reply": np.array([[reply.text for reply in run] for run in replies], object),
        "reasoning": np.array([[reply.reasoning for reply in run] for run in replies], object),
        "finished": np.array([[reply.finished for reply in run] for run in replies], bool),
        "projection": np.column_stack(along),
        "rendered": np.array([prompt.text for prompt in prompts], object),
    }
