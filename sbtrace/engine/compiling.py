"""Compile the blocks and attention, for a user who asks for that.

Attention then goes through FlexAttention, whose one kernel skips the blocks of tokens that a mask
hides. It also applies a window and a cap without holding any scores in memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from sbtrace import _compat
from sbtrace.engine.backend import Backend
from sbtrace.engine.job_types import Pass
from sbtrace.engine.patterns import Tiles, Tree
from sbtrace.loading.attention import Scoring

BLOCK = 128  # tokens
_ROOMY = {(8, 0), (9, 0), (10, 0)}  # the compute capabilities of the A100, H100 and B200


def compiled(backend: Backend, job: Pass) -> Pass:
    """Return the same pass, run by FlexAttention and any compiled blocks."""
    job = job.copy()
    if backend.compiled_blocks:
        job["fused"] = backend.compiled_blocks
    if isinstance(job["pattern"], Tiles):
        job["pattern"] = Flex(job["pattern"].tree)
    return job


class Flex(Tiles):
    """Attention over rows that all have the shape of one tree. Tiles do what is too short."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self._blocks: dict[tuple[int | None, torch.device], BlockMask] = {}

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        # A row of one block would be compiled as a case of its own.
        if self.tree.is_causal(scoring) or query.shape[2] <= BLOCK:
            return super().attend(module, query, key, value, scoring)
        kind = scoring.window, query.device
        if kind not in self._blocks:
            self._blocks[kind] = block_mask(self.tree, *kind)
        kernel = _kernel(scoring.scale, scoring.cap, _smaller_tile(query))
        return kernel(query, key, value, self._blocks[kind]).transpose(1, 2).contiguous()


def _smaller_tile(query: torch.Tensor) -> int:
    """Return the tokens in a tile of the kernel, or 0 where torch's own choice fits.

    torch gives every GPU since Ampere an A100's settings, though many have only 99 KB of shared
    memory (pytorch#133254, #180278). With two stages the kernel holds five tiles, here 80 KB.
    """
    if query.device.type != "cuda" or torch.cuda.get_device_capability(query.device) in _ROOMY:
        return 0
    padded = 1 << (query.shape[-1] - 1).bit_length()
    return int(np.clip(2**14 // (padded * query.element_size()), 16, 64))


@cache
def _kernel(scale: float, cap: float | None, tile: int) -> Callable[..., torch.Tensor]:
    options: Any = {"BLOCK_M": tile, "BLOCK_N": tile, "num_stages": 2} if tile else None

    def capped(score: torch.Tensor, *_indices: torch.Tensor) -> torch.Tensor:
        return torch.tanh(score / cap) * cap if cap else score

    def attend(query: Any, key: Any, value: Any, blocks: BlockMask) -> Any:
        return flex_attention(
            query, key, value, capped, blocks, scale=scale, enable_gqa=True, kernel_options=options
        )

    # Without `fullgraph`, a failure to compile would fall back on a dense square of scores.
    return _compat.compiled(attend, fullgraph=True)


def block_mask(tree: Tree, window: int | None, device: torch.device) -> BlockMask:
    """Describe a tree to FlexAttention, without ever making its mask of every pair of tokens."""
    length = len(tree.ends)
    # Nothing sees the padding of the last block.
    ends = np.pad(tree.ends, (0, -length % BLOCK))
    positions = np.pad(tree.positions, (0, -length % BLOCK), "edge")
    horizons = positions + (window or length)  # the first position that no longer sees a token

    # Each of these is (query block, key block), or broadcasts to that.
    starts = np.arange(0, length, BLOCK)[:, None]
    end, position, horizon = (values.reshape(-1, BLOCK) for values in (ends, positions, horizons))
    some = (starts >= starts.T) & (end.max(1) > starts)
    some &= horizon.max(1) > position.min(1, keepdims=True)
    every = (starts > starts.T) & (end.min(1) >= starts + BLOCK)
    every &= horizon.min(1) > position.max(1, keepdims=True)

    def listed(chosen: np.ndarray) -> list[torch.Tensor]:
        counts, indices = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return [on_device(values)[None, None] for values in (counts, indices)]

    def on_device(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    end_of, position_of, horizon_of = map(on_device, (ends, positions, horizons))

    def sees(_row: Any, _head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < end_of[key]) & (position_of[query] < horizon_of[key])

    partial_counts, partial_indices = listed(some & ~every)
    full_counts, full_indices = listed(every)
    return BlockMask.from_kv_blocks(
        partial_counts,
        partial_indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        seq_lengths=(length, length),
    )
