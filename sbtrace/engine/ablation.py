"""Find out how a direction can be fully ablated in a model, and refuse it if it cannot."""

import numpy as np
import torch

from sbtrace.engine import checks, trials
from sbtrace.engine.backend import Backend
from sbtrace.engine.edits import cannot_ablate
from sbtrace.engine.job_types import Edits
from store import InputError


def check_ablation(backend: Backend) -> None:
    """Refuse full ablation unless it leaves nothing along a direction, at any layer or token."""
    checks.tree_limit(backend)
    if backend.ablates:
        return
    spec, unit = backend.spec, _unit(backend.spec.width)
    try:
        stream = _ablated(backend, unit, spec.depth)
    except (trials.TraceError, InputError) as error:
        if needs_inputs(backend, error):
            backend.by_inputs = True
            stream = _ablated(backend, unit, spec.depth)
        elif isinstance(error, InputError):
            raise
        else:
            raise cannot_ablate(spec, f"its branches cannot be edited ({error})") from error
    # Each layer adds rounding errors in proportion to the stream's size there, and they stay.
    size = stream.square().mean(-1).sqrt().cummax(dim=1).values
    left = ((stream * unit).sum(-1) / size).square().mean(0).sqrt()
    # Under a server's autocast, the branches write 16-bit values even into a float32 stream.
    dtype = "bfloat16" if spec.options.remote and trials.is_exact(backend) else backend.dtype
    rounding = max(2 * torch.finfo(getattr(torch, dtype)).eps, 1e-4)
    leaks = (left > rounding * torch.arange(1, spec.depth + 1).sqrt()).nonzero()
    if len(leaks):
        raise cannot_ablate(spec, f"the direction is back in the stream at layer {int(leaks[0])}")
    backend.ablates = True


def needs_inputs(backend: Backend, error: Exception) -> bool:
    """Tell whether a trace of the branches failed in a way that going by their inputs avoids.

    A sandbox puts each write that it hands back on the first card, whichever it came from. The two
    ways are compared on the first block, which is on that card and like the others.
    """
    writes, between = backend.spec.anatomy["writes"], backend.spec.anatomy["between"]
    alike = all(one == writes[0] for one in writes) and len(set(between)) == 1
    if not ("same device" in str(error) and alike and len(writes[0]) == 2 and between[0]):
        return False
    unit = _unit(backend.spec.width)
    found, expected = (_ablated(backend, unit, 1, by_inputs=way) for way in (True, False))
    return bool(trials.relative_errors(found, expected).max() < 0.02)


def _unit(width: int) -> torch.Tensor:
    """No entry is large, so that rounding one huge activation cannot pass for a leak."""
    rng = np.random.default_rng(0)
    entries = rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width)
    return torch.tensor(entries / np.linalg.norm(entries)).float()


def _ablated(
    backend: Backend, unit: torch.Tensor, depth: int, *, by_inputs: bool = False
) -> torch.Tensor:
    """Return the (token, layer, dim) stream of a short sequence, in the first `depth` blocks."""
    edits: Edits = [{"site": "writes", "layers": list(range(depth)), "vector": unit, "level": 0.0}]
    job = trials.padded_job(backend, trials.draw_queries(backend)[:1], list(range(depth)), edits)
    job["first"]["answers"] = torch.zeros(0, dtype=torch.long)
    job["first"]["by_inputs"] = by_inputs or backend.by_inputs
    return trials.attempt(backend, [job])[0]["activations"]
