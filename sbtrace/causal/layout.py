"""Lay out the store of a sweep, and compute the values of one of its blocks."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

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
        **option_coordinates(plan.option_tokens),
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
    return Layout(skeleton, (*filled, "rendered"), block_size(plan, _BLOCK_PROMPTS))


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
    queries = [
        Query(name, p.ids, [range(len(p.ids))[-1:]], len(p.ids) - 1, p.options)
        for name, p in zip(names, prompts, strict=True)
    ]
    reading = forward.read(queries, plan.layers, edits)
    logprobs = answers.widened(reading.logprobs, plan)
    nothing = [answers.Reply("", [])] * len(rows)
    marks = [
        answers.marks(names, rows, prompts, *run, nothing, plan.grader)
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
