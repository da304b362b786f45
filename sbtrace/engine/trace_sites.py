"""Read and edit the sites of one block, from inside a trace.

This file is sent to an NDIF server with `trace.py`, and keeps the rules at the top of that one.
"""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from sbtrace.engine.job_types import CompiledEdit, Edits, GenerateJob, Pass
    from sbtrace.loading.anatomy import Anatomy

_BRANCHES = ("attention", "mlp")


def stream_of(output: Any) -> torch.Tensor:
    """Return a module's (row, token, dim) output, which some families wrap in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def like(output: Any, stream: torch.Tensor) -> Any:
    """Wrap a new stream as a module's `output` was wrapped."""
    if isinstance(output, list):
        return [stream, *output[1:]]
    return (stream, *output[1:]) if isinstance(output, tuple) else stream


def edited_sites(runs: "list[Edits]", layer: int) -> set[str]:
    return {edit["site"] for edits in runs for edit in edits if layer in edit["layers"]}


def through_block(
    block: Any, layer: int, anatomy: "Anatomy", job: "Pass | GenerateJob", read: "Sequence[str]"
) -> dict[str, torch.Tensor]:
    """Apply the edits inside a block and to its output.

    If attention or the MLP is among the sites to `read`, return what each added to the stream.
    """
    runs, added = job["runs"], {}
    edited = edited_sites(runs, layer)
    if "writes" in edited and layer == 0:  # The embeddings, after any scaling and positions.
        block.input = _edited(block.input, runs, layer, ["writes"])
    if inner := {*edited, *read} - {"residual"}:
        if job.get("by_inputs"):
            added = _by_inputs(block, block.get(anatomy["between"][layer]), runs, layer)
        else:
            writers = [block.get(name) for name in anatomy["writes"][layer]]
            added = _by_outputs(writers, runs, layer, inner)
    if "residual" in edited:
        block.output = _edited(block.output, runs, layer, ["residual"])
    return added


def _by_outputs(
    writers: list[Any], runs: "list[Edits]", layer: int, needed: set[str]
) -> dict[str, torch.Tensor]:
    """Take each branch at the module whose output is added to the stream."""
    added = {}
    for number, writer in enumerate(writers):
        site = _BRANCHES[number] if len(writers) == len(_BRANCHES) else "writes"
        if edited_sites(runs, layer) & {"writes", site}:
            writer.output = _edited(writer.output, runs, layer, ["writes", site])
        if site in needed and site != "writes":
            added[site] = stream_of(writer.output).clone()  # Some blocks add to it in place.
    return added


def _by_inputs(block: Any, norm: Any, runs: "list[Edits]", layer: int) -> dict[str, torch.Tensor]:
    """Take each branch as the change in the stream. `norm` reads the stream between the two."""
    edits = edited_sites(runs, layer) - {"residual"}
    before, between = block.input, norm.input
    before = before.to(between.device).float()
    attention = _edited(between.float() - before, runs, layer, ["writes", "attention"])
    if edits:
        norm.input = (before + attention).to(between.dtype)
    # The block adds its MLP's output to the stream as it was before that edit.
    output = block.output
    after = stream_of(output)
    mlp = _edited(after.to(between.device).float() - between, runs, layer, ["writes", "mlp"])
    if edits:
        block.output = like(output, (before + attention + mlp).to(after))
    return {"attention": attention, "mlp": mlp}


def _edited(output: Any, runs: "list[Edits]", layer: int, sites: list[str]) -> Any:
    """Apply each run's edits of these sites to its copy of the batch, keeping device and dtype."""
    stream = stream_of(output)
    parts = []
    for part, edits in zip(stream.reshape(len(runs), -1, stream.shape[-1]), runs, strict=True):
        for edit in edits:
            if edit["site"] in sites and layer in edit["layers"]:
                part = _applied(edit, part.float())
        parts.append(part.to(stream.dtype))
    return like(output, torch.stack(parts).reshape(stream.shape))


def _applied(edit: "CompiledEdit", values: torch.Tensor) -> torch.Tensor:
    """Apply one edit to the (token, dim) values of a whole batch."""
    device = values.device
    at = edit["at"].to(device) if "at" in edit else None
    if "source" in edit:
        changed = values[edit["source"].to(device)]
    else:
        chosen, vector = values if at is None else values[at], edit["vector"].to(device)
        if edit["level"] is None:
            changed = chosen + vector
        else:  # A sum, not a matrix product, which a server's autocast would round to 16 bits.
            changed = chosen + (edit["level"] - (chosen * vector).sum(-1, keepdim=True)) * vector
    return changed if at is None else values.index_copy(0, at, changed)


def at_step(edit: "CompiledEdit", rows: int, length: int, step: int) -> "CompiledEdit":
    """Move an edit of some tokens from a batch of prompts to a pass that continues them.

    In that pass each row has `length` tokens of its prompt, or 0 if those are cached, and then
    `step` generated ones.
    """
    if "at" not in edit:
        return edit
    places = torch.arange(rows * (length + step), device=edit["at"].device).reshape(rows, -1)
    prompts, replies = places[:, :length].flatten(), places[:, length:].flatten()
    moved = edit.copy()
    moved["at"] = prompts[edit["at"]] if length else prompts
    if "source" in edit:
        moved["source"] = prompts[edit["source"]] if length else prompts
    if edit.get("in_replies"):
        moved["at"] = torch.cat([moved["at"], replies])
    return moved
