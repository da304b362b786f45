"""The one traced forward pass. This file runs unchanged here and on an NDIF server.

So it is made of plain functions, dicts and tensors, and imports only what the server has. It uses
no torch hooks (the server's sandbox ignores them), reads no weights (they are meta tensors there),
skips later blocks instead of stopping (a stop breaks the session's next trace), takes the cache
from the output (one passed in is not updated there), and returns only reduced values.

`anatomy` names the model's parts by dotted path. A job is one batch:

    ids (row, token)    Tokens are counted through the flattened batch.
    ends, positions     (token,), if the one row is a prefix tree; `dtype` is then the mask's.
    answers (answer,)   The tokens after which the model's logits are wanted.
    runs                For each run, its edits as `sbtrace.engine.edits.compiled` makes them.
"""

from typing import Any

import nnsight
import torch

Job = dict[str, Any]


def run(net: Any, anatomy: dict[str, Any], jobs: list[Job]) -> list[Job]:
    return [(generate if "stops" in job else read)(net, anatomy, job) for job in jobs]


def submit(net: Any, anatomy: dict[str, Any], jobs: list[Job], backend: Any) -> None:
    """Send `run` to a server as one request. Its value comes back under the name `results`."""
    with net.session(backend=backend):
        results = nnsight.save(run(net, anatomy, jobs))  # noqa: F841


def read(net: Any, anatomy: dict[str, Any], job: Job) -> Job:
    """Read the first run's activations, and every run's answers.

    Each span to average starts at one of `offsets` in `tokens`, and is read at each of `layers`.
    Later runs go in `groups` of (layer, runs): they start from the first run's stream at that
    layer, or from nothing if it is -1.

    Returns `activations` (span, layer, dim); and `logprobs` (run, answer, option) of `options`,
    with the `top` token and the `divergence` from the first run, both (run, answer).
    """
    starts = [layer for layer, _ in job["groups"]]
    first = forward(net, anatomy, {**job, "keep": starts})
    result = {"dtype": first["dtype"]}
    if job["layers"]:
        result["activations"] = torch.stack([span.cpu() for span in first["spans"]], dim=1)
    if len(job["answers"]):
        base = first["logits"].log_softmax(-1)
        scores = [_score(base, base, job["options"])]
        for layer, runs in job["groups"]:
            start = {"start": layer, "stream": first["kept"].get(layer)}
            logits = forward(net, anatomy, {**job, **start, "runs": runs, "layers": []})["logits"]
            scores.append(_score(logits.log_softmax(-1), base, job["options"]))
        for name in scores[0]:
            result[name] = torch.cat([score[name] for score in scores])
    return result


def generate(net: Any, anatomy: dict[str, Any], job: Job) -> Job:
    """Continue from each of `answers` until one of `stops`. Rows are a tree, or left-padded.

    A reply with one of `temperatures` (reply,) above 0 is sampled by its `draws` (reply, step),
    so it does not depend on its batch. Returns `tokens` (reply, step): -1 where the logits were
    not numbers, and nothing meaningful after a stop. An empty `cached` turns the cache on.
    """
    tree = "ends" in job
    tokens = torch.zeros(job["draws"].shape, dtype=torch.long)
    alive = torch.arange(len(tokens))
    done = torch.zeros(len(tokens), dtype=torch.bool)
    sees = _ancestors(job["answers"], job["ends"]) if tree else job["mask"]
    position = job["positions"].flatten()[job["answers"]]
    step_job, computed = job, 0
    for step in range(tokens.shape[1]):
        passed = forward(net, anatomy, step_job)
        computed += step_job["ids"].numel()
        token = _choose(passed["logits"][0], job["temperatures"][alive], job["draws"][alive, step])
        tokens[alive, step] = token
        done[alive] |= torch.isin(token, job["stops"]) | (token < 0)
        if done.all():
            break
        position = position + 1
        if tree:  # Each reply that goes on adds one token to the row, and the others drop out.
            going = ~done[alive]
            alive, position, token = alive[going], position[going], token[going]
            sees = torch.cat([sees[going], torch.eye(len(alive), dtype=torch.bool)], dim=1)
            new: Job = {"ids": token[None], "positions": position, "sees": sees}
        else:
            sees = torch.cat([sees, torch.ones_like(sees[:, :1])], dim=1)
            new = {"ids": token.clamp(min=0)[:, None], "positions": position[:, None], "mask": sees}
        if "cached" in job and passed["cached"]:
            new |= {"answers": torch.arange(len(alive)), "cached": passed["cached"]}
        else:  # Without a cache, read it all again.
            new |= {key: torch.cat([step_job[key], new[key]], 1) for key in ("ids", "positions")}
            new["answers"] = (alive + 1) * sees.shape[1] - 1
        step_job = {**job, **new}
    return {"tokens": tokens, "computed": computed}


def forward(net: Any, anatomy: dict[str, Any], job: Job) -> Job:
    """One trace, with the batch repeated for each run. `logits` is (run, answer, vocabulary)."""
    blocks, head = net.get(anatomy["blocks"]), net.get(anatomy["head"])
    runs, start, keep = job["runs"], job.get("start", -1), job.get("keep", [])
    deepest = len(blocks) - 1 if len(job["answers"]) else max(job["layers"])
    result: Job = {"kept": {}, "spans": []}
    with net.trace(input_ids=job["ids"].repeat(len(runs), 1), use_cache="cached" in job):
        _feed(net.get(anatomy["decoder"]), job)
        for block in blocks[: start + 1]:
            block.skip(_like(job["stream"], _stream(job["stream"]).repeat(len(runs), 1, 1)))
        for layer in range(max(start, 0), deepest + 1):
            _edit(blocks[layer], layer, anatomy, runs)
            if layer in (*job["layers"], *keep, deepest):
                output = blocks[layer].output
            if layer in keep:
                result["kept"][layer] = output
            if layer in job["layers"]:
                result["spans"].append(_average(_stream(output), job["tokens"], job["offsets"]))
        result["dtype"] = str(_stream(output).dtype).removeprefix("torch.")
        for block in blocks[deepest + 1 :]:
            block.skip(output)

        if len(job["answers"]):
            stream = head.input
            stream = stream.reshape(len(runs), -1, stream.shape[-1])
            head.input = stream[:, job["answers"].to(stream.device)]
            # The model's own logits, not the head's output: Gemma-2 caps them in between.
            final = net.output
            result["logits"] = final.logits.float()
            # transformers has renamed its cache, and a server may be older than its client.
            result["cached"] = {k: final[k] for k in ("cache", "past_key_values") if k in [*final]}
        else:
            head.skip(_stream(output)[:, :1])
    return result


def _stream(output: Any) -> torch.Tensor:
    """A module's (row, token, dim) output, which some families wrap in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def _like(output: Any, stream: torch.Tensor) -> Any:
    return (stream, *output[1:]) if isinstance(output, tuple | list) else stream


def _feed(decoder: Any, job: Job) -> None:
    """Give the decoder what `trace()` would not pass on: a tree's mask, positions and a cache."""
    if "positions" not in job:
        return
    args, kwargs = decoder.inputs
    device = (args[0] if args else kwargs["input_ids"]).device
    if "ends" in job:
        every = torch.arange(len(job["ends"]), device=device)
        sees = job["sees"].to(device) if "sees" in job else _ancestors(every, job["ends"])
        # Additive, because eager attention would add a boolean mask as ones and zeros.
        dtype = getattr(torch, job["dtype"])
        mask = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
        mask = mask.masked_fill(sees, 0)[None, None]
    else:
        mask = job["mask"].to(device)
    positions = job["positions"].to(device).reshape(job["ids"].shape)
    fed = {"attention_mask": mask, "position_ids": positions, **job.get("cached", {})}
    decoder.inputs = args, {**kwargs, **fed}


def _ancestors(tokens: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """(token, row): what each of `tokens` may see of a prefix tree in depth-first order."""
    every = torch.arange(len(ends), device=tokens.device)
    return (every[None] <= tokens[:, None]) & (tokens[:, None] < ends.to(tokens.device)[None])


def _edit(block: Any, layer: int, anatomy: dict[str, Any], runs: list[list[Job]]) -> None:
    sites = [site for edits in runs for edit in edits for site in edit["sites"]]
    if "writes" in sites:
        if layer == 0:  # The embeddings, after any scaling and any position embedding.
            block.input = _edited(block.input, runs, "writes")
        for name in anatomy["writes"]:
            block.get(name).output = _edited(block.get(name).output, runs, "writes")
    if layer in sites:
        block.output = _edited(block.output, runs, layer)


def _edited(output: Any, runs: list[list[Job]], site: int | str) -> Any:
    """The output after each run's edits at this site. The stream's device and dtype are kept."""
    stream = _stream(output)
    parts = []
    for part, edits in zip(stream.chunk(len(runs)), runs, strict=True):
        for edit in edits:
            if site not in edit["sites"]:
                continue
            vector, part = edit["vector"].to(stream.device), part.float()
            if edit["level"] is None:
                part = part + vector
            else:  # A sum, not a matrix product, which a server's autocast would round to 16 bits.
                part = part + (edit["level"] - (part * vector).sum(-1, keepdim=True)) * vector
        parts.append(part.to(stream.dtype))
    return _like(output, torch.cat(parts))


def _average(stream: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The float32 mean of each span, as (span, dim). It shares no memory with the stream."""
    device = stream.device
    return torch.nn.functional.embedding_bag(
        tokens.to(device), stream.flatten(0, 1).float(), offsets.to(device), mode="mean"
    )


def _score(logprobs: torch.Tensor, base: torch.Tensor, options: torch.Tensor) -> Job:
    options = options.to(logprobs.device).expand(len(logprobs), -1, -1)
    return {
        "logprobs": logprobs.gather(2, options).cpu(),
        "top": logprobs.argmax(-1).cpu(),
        "divergence": (base.exp() * (base - logprobs)).sum(-1).cpu(),
    }


def _choose(logits: torch.Tensor, temperatures: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Argmax, or a draw from the whole softmax. No penalty from a generation config applies."""
    token = logits.argmax(-1)
    if temperatures.any():
        temperatures, draws = temperatures.to(logits.device), draws.to(logits.device)
        cumulative = (logits / temperatures.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
        drawn = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(-1)
        token = torch.where(temperatures > 0, drawn, token)
    return torch.where(logits.isnan().any(-1), -1, token).cpu()
