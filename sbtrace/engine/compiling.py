"""Compile the blocks and attention, for a run that is long enough to repay that."""

from typing import Any

from sbtrace import _compat
from sbtrace.engine.backend import Backend
from sbtrace.engine.job_types import Pass
from sbtrace.engine.patterns.flex import Flex
from sbtrace.engine.patterns.tiles import Tiles
from sbtrace.loading.spec import ModelSpec

# An H100 needs some minutes for this many operations: 6 million tokens through 8 billion weights.
_WORTH_IT = 1e17


def is_wanted(spec: ModelSpec, tokens: int) -> bool:
    """Decide whether a run of this many tokens, in all, is compiled."""
    if spec.options.compile is not None:
        return spec.options.compile
    operations = 2 * spec.skeleton.num_parameters() * tokens
    return spec.options.device.startswith("cuda") and operations >= _WORTH_IT


def fused_blocks(backend: Backend) -> list[Any]:
    """Return a compiled copy of each block, or none if the weights are quantized or spread out.

    The copies share the weights, and lack nnsight's instrumentation, which would be compiled too.
    Nothing is compiled until they are called.
    """
    spec = backend.spec
    if spec.quantization != "none" or spec.options.sharded:
        return []
    blocks = _compat.module_of(backend.net.get(spec.anatomy["blocks"]))
    return [_compat.compiled(block, dynamic=True) for block in _compat.sharing_copy(blocks)]


def compiled(fused: list[Any], job: Pass) -> Pass:
    """Return the same pass, run by FlexAttention and any fused blocks."""
    job = job.copy()
    if fused:
        job["fused"] = fused
    if isinstance(job["pattern"], Tiles):
        job["pattern"] = Flex(job["pattern"].tree)
    return job
