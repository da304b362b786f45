"""The one traced forward pass, which captures, answers, generates, edits and trains.

This file is sent to an NDIF server as source and runs there unchanged, which sets its rules:

- It is made of plain functions, dicts and tensors, and imports only what the server has. So its
  types, from `job_types.py`, are written in quotes.
- It uses no torch hooks, which the server's sandbox ignores.
- It reads no weights, which are meta tensors there.
- It skips later blocks instead of stopping, since a stop breaks the session's next trace.
- It takes the cache from the output, since one that is passed in is not updated there.
- It returns only reduced values.
"""

from typing import TYPE_CHECKING, Any

import nnsight
import torch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from sbtrace.engine.job_types import (
        Edits,
        GenerateJob,
        GenerateResult,
        Job,
        Network,
        Pass,
        PassResult,
        ReadJob,
        ReadResult,
    )
    from sbtrace.loading.anatomy import Anatomy


def run(net: Any, anatomy: "Anatomy", jobs: "Sequence[Job]") -> "list[ReadResult | GenerateResult]":
    return [
        read(net, anatomy, job) if job["kind"] == "read" else generate(net, anatomy, job)
        for job in jobs
    ]


def submit(net: Any, anatomy: "Anatomy", jobs: "Sequence[Job]", backend: Any) -> None:
    """Send `run` to a server as one request. Its value comes back under the name `results`."""
    with net.session(backend=backend):
        results = nnsight.save(run(net, anatomy, jobs))  # noqa: F841


def read(net: Any, anatomy: "Anatomy", job: "ReadJob") -> "ReadResult":
    """Read the first run's activations, and score the options under every run."""
    first = job["first"]
    passed = forward(net, anatomy, {**first, "keep": [layer for layer, _ in job["groups"]]})
    result: ReadResult = {"dtype": passed["dtype"]}
    if first["layers"]:
        result["activations"] = torch.stack([span.cpu() for span in passed["spans"]], dim=1)
    if passed["each"]:
        result["each"] = torch.stack([each.cpu() for each in passed["each"]], dim=1)
    if len(first["answers"]):
        base = passed["logits"].log_softmax(-1)
        scores = [_score(base, base, job["options"])]
        for layer, runs in job["groups"]:
            stream = passed["kept"].get(layer)
            edited: Pass = {**first, "start": layer, "stream": stream, "runs": runs, "layers": []}
            logits = forward(net, anatomy, edited)["logits"]
            scores.append(_score(logits.log_softmax(-1), base, job["options"]))
        joined = [torch.cat(parts) for parts in zip(*scores, strict=True)]
        result["logprobs"], result["top"], result["divergence"] = joined
    return result


def generate(net: Any, anatomy: "Anatomy", job: "GenerateJob") -> "GenerateResult":
    """Write every reply of a batch, one token a pass, until each has reached a stop token."""
    first = job["first"]
    tokens = torch.zeros(job["draws"].shape, dtype=torch.long)
    alive = torch.arange(len(tokens))
    done = torch.zeros(len(tokens), dtype=torch.bool)
    current, computed = first, 0
    for step in range(tokens.shape[1]):
        passed = forward(net, anatomy, current)
        computed += current["ids"].numel()
        token = _choose(passed["logits"][0], job["temperatures"][alive], job["draws"][alive, step])
        tokens[alive, step] = token
        done[alive] |= torch.isin(token, job["stops"]) | (token < 0)
        if done.all():
            break
        if "ends" in first:  # In a tree, the replies that have ended drop out.
            going = ~done[alive]
            alive, current = alive[going], _grown_tree(current, token, going)
        elif "cached" in first:
            current = _grown_on_the_cache(current, token.clamp(min=0))
        else:
            current = _grown_rows(current, token.clamp(min=0))
        if "cached" in first:
            if not passed["cached"]:
                raise ValueError("The model was asked for its attention cache, and gave none.")
            current["cached"] = passed["cached"]
    return {"tokens": tokens, "computed": computed}


def _grown_tree(job: "Pass", token: torch.Tensor, going: torch.Tensor) -> "Pass":
    """Return the pass that adds one token to the row for each reply that is `going` on."""
    answers = job["answers"][going]
    sees = job["sees"][answers] if "sees" in job else _ancestors(answers, job["ends"])
    return {
        **job,
        "ids": token[going][None],
        "positions": job["positions"][:, answers] + 1,
        "sees": torch.cat([sees, torch.eye(len(answers), dtype=torch.bool)], dim=1),
        "answers": torch.arange(len(answers)),
    }


def _grown_on_the_cache(job: "Pass", token: torch.Tensor) -> "Pass":
    """Return the pass that adds one token to each left-padded row."""
    return {
        **job,
        "ids": token[:, None],
        "positions": job["positions"][:, -1:] + 1,
        "mask": torch.cat([job["mask"], torch.ones_like(job["mask"][:, :1])], dim=1),
        "answers": torch.arange(len(token)),
    }


def _grown_rows(job: "Pass", token: torch.Tensor) -> "Pass":
    """Return the pass that reads each right-padded row again, with one more token at its end."""
    ids = torch.cat([job["ids"], torch.zeros_like(job["ids"][:, :1])], dim=1)
    # Each row above this one has gained a column, too.
    answers = job["answers"] + torch.arange(len(token)) + 1
    ids.view(-1)[answers] = token
    return {**job, "ids": ids, "answers": answers}


def forward(net: Any, anatomy: "Anatomy", job: "Pass") -> "PassResult":
    """Trace one forward pass, skipping the blocks and the head wherever they are not needed."""
    blocks, head = net.get(anatomy["blocks"]), net.get(anatomy["head"])
    runs, start, keep = job["runs"], job.get("start", -1), job.get("keep", [])
    deepest = len(blocks) - 1 if len(job["answers"]) else max(job["layers"])
    result: PassResult = {"kept": {}, "spans": [], "each": []}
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
                _take(_stream(output).flatten(0, 1), job, result)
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
    """Return a module's (row, token, dim) output, which some families wrap in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def _like(output: Any, stream: torch.Tensor) -> Any:
    if isinstance(output, list):
        return [stream, *output[1:]]
    return (stream, *output[1:]) if isinstance(output, tuple) else stream


def _feed(decoder: Any, job: "Pass") -> None:
    """Give the decoder what `trace()` would not pass on: a tree's mask, positions and a cache."""
    if "positions" not in job:
        return
    args, kwargs = decoder.inputs
    # A multimodal model gives its decoder embeddings instead of token ids.
    given = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    device = next(value.device for value in given if value is not None)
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
    """Return the (token, row) mask of what `tokens` may see in a depth-first prefix tree."""
    every = torch.arange(len(ends), device=tokens.device)
    return (every[None] <= tokens[:, None]) & (tokens[:, None] < ends.to(tokens.device)[None])


def _edit(block: Any, layer: int, anatomy: "Anatomy", runs: "list[Edits]") -> None:
    sites = [site for edits in runs for edit in edits for site in edit["sites"]]
    if "writes" in sites:
        if layer == 0:  # The embeddings, after any scaling and any position embedding.
            block.input = _edited(block.input, runs, "writes")
        for name in anatomy["writes"][layer]:
            block.get(name).output = _edited(block.get(name).output, runs, "writes")
    if layer in sites:
        block.output = _edited(block.output, runs, layer)


def _edited(output: Any, runs: "list[Edits]", site: int | str) -> Any:
    """Apply each run's edits at this site to its copy of the batch, keeping device and dtype."""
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


def _take(stream: torch.Tensor, job: "Pass", result: "PassResult") -> None:
    """Add what the job reads of one layer's (token, dim) output, sharing no memory with it."""
    device, network = stream.device, job.get("network")
    chosen = stream[job["tokens"].to(device)].float()
    means = torch.nn.functional.embedding_bag(
        torch.arange(len(chosen), device=device), chosen, job["offsets"].to(device), mode="mean"
    )
    result["spans"].append(_through(network, means))
    if "each" in job:
        result["each"].append(_through(network, stream[job["each"].to(device)]))


def _through(network: "Network | None", values: torch.Tensor) -> torch.Tensor:
    """Apply a detector, if there is one, to (token, dim) values."""
    if network is None:
        return values
    device = values.device
    # In float64 where there is one, which neither a server's autocast nor TF32 will round.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    values = values.to(dtype) - network["centre"].to(dtype).to(device)
    for number, (weight, bias) in enumerate(network["maps"]):
        values = values.relu() if number else values
        values = values @ weight.to(dtype).to(device).T + bias.to(dtype).to(device)
    return values.float()


def _score(
    logprobs: torch.Tensor, base: torch.Tensor, options: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the options' log-probabilities, the top token, and the divergence from `base`."""
    options = options.to(logprobs.device).expand(len(logprobs), -1, -1)
    divergence = (base.exp() * (base - logprobs)).sum(-1)
    return logprobs.gather(2, options).cpu(), logprobs.argmax(-1).cpu(), divergence.cpu()


def _choose(logits: torch.Tensor, temperatures: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Take the argmax, or draw from the whole softmax. No repetition penalty applies."""
    token = logits.argmax(-1)
    if temperatures.any():
        temperatures, draws = temperatures.to(logits.device), draws.to(logits.device)
        cumulative = (logits / temperatures.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
        drawn = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(-1)
        token = torch.where(temperatures > 0, drawn, token)
    return torch.where(logits.isnan().any(-1), -1, token).cpu()
