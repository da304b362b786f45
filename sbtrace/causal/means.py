"""Fit the mean activations from which a sweep's task direction is made."""

from collections.abc import MutableMapping
from dataclasses import replace

import numpy as np

from sbtrace.causal.layout import last_token_queries
from sbtrace.engine.forward import Forward
from sbtrace.recording.blocks import Runner
from sbtrace.recording.layout import cube_layout
from sbtrace.recording.plan import Plan
from store import InputError


def condition_means(
    plan: Plan, runner: Runner, honest: str, notes: MutableMapping[str, str]
) -> np.ndarray:
    """Return the (side, layer, dim) mean activations under the honest and the other condition.

    They are read at each prompt's last token, so no reply is generated.
    """
    side = (plan.table["condition"] == honest).to_numpy()
    if side.all() or not side.any():
        raise InputError("The training questions lack one of the two conditions. Raise --train.")
    in_memory = replace(runner, out=None)
    layout = replace(cube_layout(replace(plan, sites=["residual"])), filled=("activations",))
    with in_memory.writer(plan.model, layout, {}, 0) as writer:
        writer.notes = notes
        in_memory.fill(writer, plan, _activations, "Fitting")
        values = writer.finish()["activations"].values[:, :, 0]
    return np.array([values[rows].mean(axis=0, dtype=float) for rows in (side, ~side)])


def _activations(plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    reading = forward.read(last_token_queries(plan), plan.layers, sites=plan.sites)
    return {"activations": reading.activations}
