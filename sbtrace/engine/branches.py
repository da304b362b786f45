"""Find out how to reach what a model's attention and MLPs add to the stream, or refuse to."""

import torch

from sbtrace.engine import checks, trials
from sbtrace.engine.ablation import needs_inputs
from sbtrace.engine.backend import Backend
from sbtrace.engine.edits import no_branches
from store import InputError
from store.axes import SITES


def check_branches(backend: Backend) -> None:
    """Refuse the attention and MLP sites unless the two add up to each block's change."""
    checks.tree_limit(backend)
    if backend.branches:
        return
    spec = backend.spec
    if any(len(writes) != 2 for writes in spec.anatomy["writes"]):
        raise no_branches(spec, "its blocks do not each have one of both")
    try:
        stream, attention, mlp = _sites(backend, by_inputs=backend.by_inputs)
    except (trials.TraceError, InputError) as error:
        if needs_inputs(backend, error):
            stream, attention, mlp = _sites(backend, by_inputs=True)
            backend.by_inputs = True
        elif isinstance(error, InputError):
            raise
        else:
            raise no_branches(spec, f"they cannot be traced ({error})") from error
    before = stream.roll(1, dims=1)  # What the first block was given is not read.
    size = torch.stack([before, stream, attention, mlp]).norm(dim=-1).amax(0)
    missing = (stream - before - attention - mlp).norm(dim=-1) / size
    if (missing[:, 1:].median(0).values > (1e-2 if trials.is_exact(backend) else 3e-2)).any():
        if not _are_changes_of_the_stream(backend, before, attention, mlp):
            raise no_branches(spec, "they do not add up to what a block changes")
        backend.by_inputs, backend.ablates = True, False
    backend.branches = True


def _are_changes_of_the_stream(
    backend: Backend, before: torch.Tensor, attention: torch.Tensor, mlp: torch.Tensor
) -> bool:
    """Tell whether the stream changes by each module's output, scaled or less the stream itself.

    Granite scales a branch after its module, and BLOOM's modules add the stream themselves.
    """
    if not all(backend.spec.anatomy["between"]):
        return False
    _, first, second = _sites(backend, by_inputs=True)

    def parallel(one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool((torch.cosine_similarity(one, other, -1)[:, 1:].median(0).values > 0.99).all())

    scaled = parallel(attention, first) and parallel(mlp, second)
    return scaled or (parallel(attention - before, first) and parallel(mlp - attention, second))


def _sites(backend: Backend, *, by_inputs: bool) -> tuple[torch.Tensor, ...]:
    """Return each site's (token, layer, dim) values in a short sequence."""
    layers = list(range(backend.spec.depth))
    job = trials.padded_job(backend, trials.draw_queries(backend)[:1], layers)
    job["first"] |= {"sites": list(SITES), "by_inputs": by_inputs}
    return trials.attempt(backend, [job])[0]["activations"].chunk(len(SITES), dim=-1)
