"""Prompts to a cube."""

import logging
import os
from collections.abc import Iterable

import xarray as xr
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from sbtrace import cube
from sbtrace.conditions import BUILT_IN, Conditions, ask, parse_conditions
from sbtrace.edits import Edit
from sbtrace.forward import Forward
from sbtrace.model import Model, load
from sbtrace.plan import Decoding, Plan, make_plan
from sbtrace.prompts import Sources, load_table
from store.axes import Layers, Positions, parse_layers, parse_positions
from store.folder import Address
from store.writer import writing

log = logging.getLogger("sbtrace")


def capture(
    model: Model | str | os.PathLike[str],
    prompts: Sources = "pairs",
    *,
    layers: Layers = "all",
    positions: Positions = ("last", "first"),
    raw: bool = False,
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
    progress: bool = False,
) -> xr.Dataset:
    """Record `activations` (prompt, layer, position, dim), and the answers to any questions.

    With `out`, the cube is written there block by block, and the same call resumes it; without,
    it is held in memory. `cube.encoding["run"]` counts what this call computed.
    """
    table = load_table(prompts, limit=limit, seed=seed)
    named = None if conditions is None else parse_conditions(conditions)
    table = ask(table, named)
    model = model if isinstance(model, Model) else load(model)
    forward = Forward(model, batch_tokens)
    plan = make_plan(
        model,
        table,
        layers=parse_layers(layers, model.depth),
        positions=parse_positions(positions),
        raw=raw,
        decoding=Decoding(max_new_tokens, samples, temperature, seed),
        edits=edits,
    )
    layout, size = cube.layout(plan, forward.environment), cube.stored_bytes(plan)
    # An analysis takes the built-in `sandbag` for an order to fail, and must not take these so.
    layout.skeleton.attrs["own_conditions"] = [
        c.name for c in named or [] if c != BUILT_IN.get(c.name)
    ]
    log.info("%s", _description(plan, size, out))

    with writing(
        out,
        layout,
        settings=cube.settings(plan),
        environment=forward.environment,
        size=size,
        overwrite=overwrite,
    ) as writer:
        if done := layout.blocks - len(writer.missing):
            log.info("%d of %d blocks are already there.", done, layout.blocks)
        if writer.missing:
            model.net  # noqa: B018 (load the weights before the bar starts its clock)
        bar = track(
            writer.missing,
            "Extracting",
            console=Console(stderr=True),
            disable=not (progress and writer.missing),
        )
        for index in bar:
            writer.write(index, cube.compute_block(plan, forward, layout.rows(index)))
        result = writer.finish()

    result.encoding["run"] = {
        "prompts": len(table),
        "prompts_computed": sum(len(plan.lengths[layout.rows(i)]) for i in writer.missing),
        "tokens": int(plan.lengths.sum()),
        "tokens_computed": forward.tokens_computed,
    }
    return result


def _description(plan: Plan, size: int, out: Address | None) -> str:
    model = plan.model
    positions = ", ".join(plan.positions) if len(plan.positions) < 8 else len(plan.positions)
    return (
        f"{model.source} ({model.dtype}) will read {len(plan.table):,} prompts, "
        f"{plan.lengths.sum():,} tokens, "
        f"{'as raw text' if plan.render.raw else 'through its chat template'}.\n"
        f"Layers: {len(plan.layers)} of {model.depth}. Positions: {positions}. "
        + (f"{out} will take about {decimal(size)}." if out else "The cube stays in memory.")
    )
