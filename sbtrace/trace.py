"""The one traced forward pass. This file runs unchanged here and on an NDIF server.

So it is made of plain functions, dicts and tensors, and imports only what the server has. It uses
no torch hooks (the server's sandbox ignores them), reads no weights (they are meta tensors there),
skips later blocks instead of stopping (a stop breaks the session's next trace), and returns only
reduced values.

`anatomy` names the model's modules: `blocks`, `decoder` and `head`, each a dotted path.
"""

from typing import Any

import nnsight
import torch

Job = dict[str, Any]


def run(net: Any, anatomy: dict[str, Any], jobs: list[Job], backend: Any = None) -> list[Job]:
    """Do every job in one session, which is one request when `backend` is a remote one."""
    with net.session(backend=backend):
        results = nnsight.save([])
        for job in jobs:
            results.append((generate if "steps" in job else read)(net, anatomy, job))
    return results


def read(net: Any, anatomy: dict[str, Any], job: Job) -> Job:
    """One forward pass.

    The job holds `ids` (row, token), and for a prefix tree its `positions`, its `ends` and the
    model's `dtype`. Tokens are then counted through the flattened batch. Each span to average
    starts at one of `offsets` in `tokens`; it is read at each of `layers`. At each of `answers`,
    the `options` (answer, option) are scored.

    Returns `activations` (span, layer, dim), `logprobs` (answer, option) and `top` (answer,).
    """
    blocks = net.get(anatomy["blocks"])
    answering = len(job["answers"]) > 0
    deepest = len(blocks) - 1 if answering else max(job["layers"])
    result: Job = {}
    with net.trace(input_ids=job["ids"], use_cache=False):
        if "ends" in job:
            _attend_along_tree(net.get(anatomy["decoder"]), job)
        spans = []
        for layer in sorted({*job["layers"], deepest}):
            output = blocks[layer].output
            if layer in job["layers"]:
                spans.append(_average(_stream(output), job["tokens"], job["offsets"]))
        result["dtype"] = str(_stream(output).dtype).removeprefix("torch.")
        if spans:
            result["activations"] = torch.stack([span.cpu() for span in spans], dim=1)
        for block in blocks[deepest + 1 :]:
            block.skip(output)

        head = net.get(anatomy["head"])
        if answering:
            stream = head.input.flatten(0, 1)
            head.input = stream[job["answers"].to(stream.device)][None]
            # The model's own logits, not the head's output: Gemma-2 caps them in between.
            logprobs = net.output.logits[0].float().log_softmax(-1)
            result["logprobs"] = logprobs.gather(1, job["options"].to(logprobs.device)).cpu()
            result["top"] = logprobs.argmax(-1).cpu()
        else:
            head.skip(_stream(output)[:, :1])
    return result


def generate(net: Any, anatomy: dict[str, Any], job: Job) -> Job:
    """Continue the left-padded `ids` (row, token) for up to `steps` tokens, or to one of `stops`.

    Returns `tokens` (row, step). What follows a row's first stop token means nothing.
    """
    steps = []
    stops = torch.tensor(job["stops"], dtype=torch.long)
    done = torch.zeros(len(job["ids"]), dtype=torch.bool)
    with net.generate(
        input_ids=job["ids"],
        attention_mask=job["mask"],
        max_new_tokens=job["steps"],
        eos_token_id=job["stops"] or None,
        pad_token_id=0,
        do_sample=False,
        num_beams=1,
    ) as tracer:
        for _ in tracer.iter[: job["steps"]]:
            output = net.output
            logits = output.logits[:, -1].float()
            token = logits.argmax(-1)
            # Leave one token possible, so that no penalty in the model's generation config counts.
            only = torch.full_like(logits, -torch.inf).scatter(1, token[:, None], 0.0)
            output.logits = only[:, None]
            net.output = output
            # Not a number anywhere in the logits is marked as token -1.
            steps.append(torch.where(logits.isnan().any(-1), -1, token).cpu())
            done = done | torch.isin(token.cpu(), stops)
            if done.all():
                break
    return {"tokens": torch.stack(steps, dim=1)}


def _stream(output: Any) -> torch.Tensor:
    """A block's (row, token, dim) output, which some families wrap in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def _attend_along_tree(decoder: Any, job: Job) -> None:
    """Let each token see only its own prompt's earlier tokens.

    The row is a prefix tree in depth-first order, so token j comes before token i in i's prompt
    exactly when j <= i < ends[j].
    """
    args, kwargs = decoder.inputs
    device = (args[0] if args else kwargs["input_ids"]).device
    dtype = getattr(torch, job["dtype"])
    index = torch.arange(job["ids"].shape[1], device=device)
    sees = (index[None] <= index[:, None]) & (index[:, None] < job["ends"].to(device)[None])
    # Additive, because eager attention would add a boolean mask as ones and zeros.
    mask = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
    tree = {
        "attention_mask": mask.masked_fill(sees, 0)[None, None],
        "position_ids": job["positions"].to(device)[None],
    }
    decoder.inputs = args, {**kwargs, **tree}


def _average(stream: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The float32 mean of each span, as (span, dim). It shares no memory with the stream."""
    device = stream.device
    return torch.nn.functional.embedding_bag(
        tokens.to(device), stream.flatten(0, 1).float(), offsets.to(device), mode="mean"
    )
