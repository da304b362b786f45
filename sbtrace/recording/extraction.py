"""Prompts to a cube."""

import logging
import os
from collections.abc import Iterable
from typing import Any

import xarray as xr
from rich.filesize import decimal

from sbtrace.asking.conditions import BUILT_IN, Conditions, ask, parse_conditions
from sbtrace.asking.control_sets import with_control_sets, with_prefixed
from sbtrace.engine.edits import Edit
from sbtrace.model import Model, load
from sbtrace.prompts import Sources, load_table
from sbtrace.recording import identity
from sbtrace.recording import layout as cube
from sbtrace.recording.blocks import Run
from sbtrace.recording.plan import Decoding, Plan, make_plan
from store.axes import Layers, Positions, parse_layers, parse_positions
from store.disk.folder import Address
from store.table import refuse_overlap

log = logging.getLogger("sbtrace")


def capture(
    model: Model | str | os.PathLike[str],
    prompts: Sources = "pairs",
    *,
    layers: Layers = "all",
    positions: Positions = ("last", "first"),
    raw: bool = False,
    controls: bool = False,
    conditions: Conditions | None = None,
    limit: int | None = None,
    seed: int = 0,
    max_new_tokens: int = 24,
    samples: int = 0,
    temperature: float = 0.8,
    edits: Iterable[Edit] = (),
    batch_tokens: int | None = None,
    out: Address | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Record `activations` (prompt, layer, position, dim), and the answers to any questions.

    With `out`, the cube is written there block by block, and the same call resumes it; without,
    it is held in memory. `cube.encoding["run"]` counts what this call computed.
    """
    table = load_table(prompts, limit=limit, seed=seed)
    model = model if isinstance(model, Model) else load(model)
    named = None if conditions is None else parse_conditions(conditions, model.conditions)
    table = ask(with_control_sets(table) if controls else table, named, model.conditions)
    table = with_prefixed(table) if controls else table
    run = Run(model, out, overwrite, batch_tokens, scheduler, progress)
    plan = make_plan(
        model,
        table,
        layers=parse_layers(layers, model.depth),
        positions=parse_positions(positions),
        raw=raw,
        decoding=Decoding(max_new_tokens, samples, temperature, seed),
        edits=edits,
    )
    layout, size = cube.layout(plan), cube.stored_bytes(plan)
    # An analysis takes the built-in `sandbag` for an order to fail, and must not take these so.
    layout.skeleton.attrs["own_conditions"] = [
        c.name for c in named or model.conditions.values() if c != BUILT_IN.get(c.name)
    ]
    layout.skeleton.attrs |= {k: v for k in ("target", "rate", "scale") if (v := model.lock.get(k))}
    cube.mention_misfits(model, layout.skeleton)
    for fitted_on in filter(None, (getattr(e.direction, "fitted_on", None) for e in plan.edits)):
        refuse_overlap(fitted_on, layout.skeleton)
    log.info("%s", _description(plan, size, out))

    with run.writer(layout, identity.settings(plan), size) as writer:
        run.fill(writer, plan, cube.compute_block, "Extracting")
        result = writer.finish()
    result.encoding["run"] = {
        "prompts": len(table),
        "tokens": int(plan.lengths.sum()),
        **run.counts,
    }
    return result


def _description(plan: Plan, size: int, out: Address | None) -> str:
    model = plan.model
    positions = ", ".join(plan.positions) if len(plan.positions) < 8 else len(plan.positions)
    return (
        f"{model.source} ({model.dtype}) will read {len(plan.table):,} prompts, "
        f"{plan.lengths.sum():,} tokens, "
        f"{'as raw text' if plan.raw else 'through its chat template'}.\n"
        f"Layers: {len(plan.layers)} of {model.depth}. Positions: {positions}. "
        + (f"{out} will take about {decimal(size)}." if out else "The cube stays in memory.")
    )
