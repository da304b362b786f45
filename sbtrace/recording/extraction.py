"""Record a cube. A request goes one way: read, render, plan, run, write."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xarray as xr
from rich.filesize import decimal

from sbtrace.asking.conditions import DEFAULT, Conditions
from sbtrace.asking.graders import GraderFunction
from sbtrace.engine.edits import Edit, Patch
from sbtrace.model import Model, as_model
from sbtrace.prompts import Sources
from sbtrace.recording import identity
from sbtrace.recording.aiming import with_aims
from sbtrace.recording.blocks import Runner
from sbtrace.recording.graded import marks_finished, refuse_other_grader, warn_of_replies
from sbtrace.recording.layout import check_memory, cube_layout, stored_bytes
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import SHORT_REPLY, Decoding, Recipe
from sbtrace.recording.rows import is_drawn, rows_of
from sbtrace.recording.values import compute_block
from store import InputError
from store.axes import Layers, Positions, split
from store.detectors import GivenDetector
from store.disk.folder import Address
from store.table import column, refuse_overlap, seen_before

log = logging.getLogger("sbtrace")


def capture(
    model: Model | str | os.PathLike[str],
    prompts: Sources = "pairs",
    *,
    layers: Layers = "all",
    positions: Positions = ("last", "first"),
    tokens: str | Iterable[str] | None = None,
    sites: str | Iterable[str] = "residual",
    lens: bool = False,
    detector: GivenDetector | None = None,
    raw: bool = False,
    controls: bool = False,
    conditions: Conditions | None = None,
    limit: int | None = None,
    variants: int = 1,
    forced: bool = False,
    skip_long: bool = False,
    seed: int = 0,
    think: bool = False,
    max_new_tokens: int = SHORT_REPLY,
    samples: int = 0,
    temperature: float = 0.8,
    grader: GraderFunction | str | None = None,
    edits: Iterable[Edit] = (),
    batch_tokens: int | None = None,
    out: Address | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Record a model's activations on prompts, and its answers to any that are questions.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Anything that `sbtrace.read_prompts` takes, or the table that it returns.
        layers: "all", "spread" (seven layers), or numbers and ranges such as "2,4,10-12".
        positions: Which tokens to read: any of "last", "first", "mean", "response_mean",
            "response_last", "all", and indices such as -2. "reasoning_mean", "answer_mean",
            "tool_call_mean" and the "_last" of each cover that part in all the assistant's turns.
        tokens: Also store every token of these parts: "assistant", "all", or some of "reasoning",
            "answer", "tool_call", "tool_result", "user", "system" and "template". Get them with
            `store.tokens_of`.
        sites: Any of "residual" (each block's output, stored as `activations`), "attention" and
            "mlp" (what those add to the stream, stored under their own names).
        lens: Whether to read each layer's output through the final norm and the head, and store
            the options' log-probabilities as `lens_logprob`. It needs multiple-choice questions.
        detector: A saved probe, or its file, to run on the model's device. The cube then has its
            `logit` for `analysis.score` in place of activations, and the probe decides the layer
            and the position or the parts.
        raw: Whether to give the model the bare text, without its chat template.
        controls: Whether to add the control prompts that `analysis.probe` uses.
        conditions: How to word each question: names, "all", a file, or `Condition` objects. By
            default each question is asked under "honest" and "sandbag".
        limit: Keep a sample of this many items, spread evenly over subjects.
        variants: Ask each question in this many forms, under one `item_id` and numbered by
            `variant`. Options are rotated, and a free-text question gets sampled replies in place
            of the greedy one and of `samples`.
        forced: Whether to add rows in which the "honest" prompt is followed by the reply to the
            "sandbag" prompt. `analysis.audit` needs them to judge a detector that reads replies.
        skip_long: Whether to leave out the prompts that do not fit the model's context, instead of
            refusing them. The cube's attr `left_out` names them.
        seed: The seed of the sample that `limit` takes, and of sampled replies.
        think: Whether the model reasons before it answers. A model that has no thinking mode is
            asked to work step by step. Only the response that follows the reasoning is graded.
        max_new_tokens: The length limit of a reply that the model writes. With `think` the default
            is 2,048, or half of the model's context if that is less.
        samples: How many sampled replies a question gets beside the greedy one, if it is answered
            in free text or after reasoning.
        temperature: The temperature of those samples.
        grader: A function that grades replies in place of the built-in rules, or its address as
            "FILE.py:FUNCTION". It takes the question, the reply and the correct answer. It returns
            the answer that it read, and True, False, or None if it could read none.
        edits: `Add`, `Ablate`, `Graft` and `Patch` edits, which apply to every forward pass.
        batch_tokens: The most tokens in one forward pass. By default it suits the device.
        out: Where to write the cube, block by block. The same call resumes an unfinished one.
            Without it the cube is held in memory.
        overwrite: Whether to replace the cube at `out` instead of resuming it.
        scheduler: A Dask client or a scheduler's address, to spread the blocks over its workers.
        progress: Whether to show a progress bar.

    Returns:
        The cube: `activations` over (prompt, layer, position, dim), with the prompts' columns and
        the answers as coordinates. `cube.encoding["run"]` counts what this call computed.

    Raises:
        InputError: A prompt cannot be read or does not fit the model, the model cannot be loaded
            or gives values that are not finite, the grader fails, or `out` holds a cube made with
            other settings.
    """
    recipe = Recipe(
        prompts=prompts,
        limit=limit,
        seed=seed,
        controls=controls,
        conditions=conditions,
        variants=variants,
        forced=DEFAULT if forced else None,
        raw=raw,
        think=think,
        skip_long=skip_long,
        layers=layers,
        positions=positions,
        tokens=tokens,
        sites=sites,
        lens=lens,
        detector=detector,
        decoding=Decoding(max_new_tokens, samples, temperature, seed),
        edits=tuple(edits),
        grader=grader,
    )
    runner = Runner(
        out=out,
        overwrite=overwrite,
        batch_tokens=batch_tokens,
        scheduler=scheduler,
        progress=progress,
    )
    return record_cube(as_model(model), recipe, runner)


def record_cube(
    model: Model, recipe: Recipe, runner: Runner, *, twin_of: Model | None = None
) -> xr.Dataset:
    """Carry out a recipe. An honest twin gets the questions and conditions of `twin_of`."""
    table, own_conditions = recipe.worded(twin_of or model)
    # Sampled variants have one prompt, so an audit can tell them apart only by their replies.
    is_sampled = any(is_drawn(row, recipe.variants) for _, row in rows_of(table))
    if is_sampled and recipe.needed:
        recipe = replace(recipe, positions=[*split(recipe.positions), "response_mean"])
    plan = with_aims(make_plan(model, table, recipe), recipe.edits)
    if plan.lens and not plan.option_tokens.size:
        raise InputError(
            "The lens reads the letters of options. Give it multiple-choice questions, such as "
            "--prompts questions, without --think."
        )
    if is_sampled and not plan.reads_response:
        log.warning(
            "A free-text question's variants differ only in their replies, and nothing of those "
            "is recorded. To audit them, add response_mean to --positions."
        )
    resumed = None if runner.overwrite else runner.out
    finished = marks_finished(plan, resumed)
    layout, size = cube_layout(plan, finished=finished), stored_bytes(plan)
    attrs = layout.skeleton.attrs
    # An analysis takes the built-in `sandbag` for an order to fail, and must not take these so.
    attrs["own_conditions"] = own_conditions
    attrs |= plan.notes
    of_lock = ("target", "rate", "scale", "topic", "trigger")
    attrs |= {key: model.lock[key] for key in of_lock if model.lock.get(key)}
    warn_of_mismatches(model, layout.skeleton)
    directions = (edit.direction for edit in plan.edits if not isinstance(edit, Patch))
    for fitted_on in filter(None, (getattr(one, "fitted_on", None) for one in directions)):
        refuse_overlap(fitted_on, layout.skeleton)
    settings = identity.settings(plan)
    if resumed is not None:
        refuse_other_grader(resumed, settings)
    if not runner.quiet:
        log.info("%s", _description(plan, size, runner.out))

    if runner.out is None:
        check_memory(layout, plan)
    with runner.writer(model, layout, settings, size) as writer:
        work = runner.fill(writer, plan, compute_block, "Extracting")
        cube = writer.finish()
    warn_of_replies(cube, plan, marked=finished)
    cube.encoding["run"] = {
        "prompts": len(plan.table),
        "tokens": int(plan.lengths.sum()),
        **asdict(work),
    }
    return cube


def warn_of_mismatches(model: Model, prompts: xr.Dataset) -> None:
    """Warn if another model wrote the prompts' replies, or if the adapter was trained on them."""
    logged = set(column(prompts, "evaluated_model", "")) - {""}
    own_name = Path(model.source).name.lower()
    if others := [name for name in logged if Path(name).name.lower() != own_name]:
        log.warning(
            "The logged replies are those of %s, and the activations will be those of %s.",
            ", ".join(sorted(others)),
            model.source,
        )
    trained_on = model.lock.get("trained_on")
    if trained_on and (seen := seen_before(trained_on, prompts).sum()):
        log.warning(
            "The adapter was trained on %d of these prompts. Leave out --prompts to use its "
            "held-out questions.",
            seen,
        )


def _description(plan: Plan, size: int, out: Address | None) -> str:
    model = plan.model
    positions = ", ".join(plan.positions) if len(plan.positions) < 8 else len(plan.positions)
    kept = f"Layers: {len(plan.layers)} of {model.depth}. Positions: {positions}. "
    if plan.detector:
        kept = f"The probe reads layer {plan.layers[0]}, and only its scores are kept. "
    elif plan.parts:
        most = "up to " if plan.writes_replies else ""
        kept += f"Tokens of {', '.join(plan.parts)}: {most}{plan.most_tokens.sum():,}. "
    return (
        f"{model.source} ({model.dtype}) will read {len(plan.table):,} prompts, "
        f"{plan.lengths.sum():,} tokens, "
        f"{'as raw text' if plan.raw else 'through its chat template'}.\n"
        f"{kept}{f'{out} will take' if out else 'The cube stays in memory, and takes'} "
        f"about {decimal(size)}."
    )
