"""Score each short run of tokens, a tile, against just the tokens that some of them see.

This needs no compiling, and works on any device and in training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from sbtrace.engine.patterns import kernel
from sbtrace.loading.attention import Pattern, Scoring

_TREE_TILE, _ROW_TILE = 96, 512
# A GPU gets several tiles in one call, up to this many keys, since each call takes time to start.
_KEYS_A_CALL = {"cpu": 0, "other": 2**15}


@dataclass(frozen=True)
class Tree:
    """Which tokens of a row see which. A plain row is a tree with a single branch.

    Attributes:
        positions: Each token's place in its own prompt.
        ends: Where each token's descendants end. They are the tokens that see it.
    """

    positions: np.ndarray
    ends: np.ndarray

    @classmethod
    def plain(cls, length: int) -> "Tree":
        return cls(np.arange(length), np.full(length, length))

    @property
    def branches(self) -> bool:
        return bool(self.ends.min() < len(self.ends))

    def is_causal(self, scoring: Scoring) -> bool:
        """Tell whether the kernel's own causal attention is all that a layer needs."""
        windowed = scoring.window is not None and len(self.ends) > scoring.window
        return not (self.branches or windowed or scoring.cap)


class _Call(NamedTuple):
    queries: torch.Tensor  # (tile, query); the last tile repeats the row's last token
    keys: torch.Tensor  # (tile, key); a tile with fewer keys repeats its last
    real: torch.Tensor  # (tile, key), false on those repeats


class Tiles(Pattern):
    """Attention over rows that all have the shape of one tree."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        # By window and device. Every layer of a kind uses the same ones.
        self._calls: dict[tuple[int | None, torch.device], list[_Call]] = {}
        self._masks: dict[tuple[int | None, torch.device, int], torch.Tensor] = {}

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        if self.tree.is_causal(scoring):
            return kernel.attend(query, key, value, None, scoring).transpose(1, 2).contiguous()
        kind = scoring.window, query.device
        if kind not in self._calls:
            self._calls[kind] = self._plan(*kind)
        rows, outputs = len(query), []
        for number, call in enumerate(self._calls[kind]):
            if (mask := self._masks.get((*kind, number))) is None:
                mask = kernel.additive(self._sees(call, scoring.window), query.dtype)[:, None]
            # A tree is no longer than a batch. A long row's masks would together be a square.
            if self.tree.branches:
                self._masks[*kind, number] = mask
            if rows > 1 and len(mask) > 1:
                mask = mask.repeat(rows, 1, 1, 1)
            tiled = _tiled(query, call.queries), _tiled(key, call.keys), _tiled(value, call.keys)
            output = kernel.attend(*tiled, mask, scoring)  # (row and tile, head, query, dim)
            outputs.append(output.transpose(1, 2).unflatten(0, (rows, -1)).flatten(1, 2))
        return torch.cat(outputs, dim=1)[:, : query.shape[2]].contiguous()

    def _plan(self, window: int | None, device: torch.device) -> list[_Call]:
        positions, ends = self.tree.positions, self.tree.ends
        size = _TREE_TILE if self.tree.branches else _ROW_TILE
        most = _KEYS_A_CALL.get(device.type, _KEYS_A_CALL["other"]) if self.tree.branches else 0
        groups: list[list[tuple[np.ndarray, np.ndarray]]] = []
        for start in range(0, len(ends), size):
            queries = np.arange(start, min(start + size, len(ends)))
            seen = ends[: queries[-1] + 1] > start
            if window:
                seen &= positions[: len(seen)] > positions[queries].min() - window
            tile = queries, np.flatnonzero(seen)
            joined = [*groups[-1], tile] if groups else []
            if joined and len(joined) * max(len(keys) for _, keys in joined) <= most:
                groups[-1] = joined
            else:
                groups.append([tile])
        return [_call(group, device) for group in groups]

    def _sees(self, call: _Call, window: int | None) -> torch.Tensor:
        """Return the (tile, query, key) mask of one call."""
        queries, keys = call.queries[:, :, None], call.keys[:, None, :]
        sees = (keys <= queries) & call.real[:, None, :]
        if not self.tree.branches:
            return sees & (keys > queries - window) if window else sees
        ends, positions = (
            torch.as_tensor(values, device=keys.device)
            for values in (self.tree.ends, self.tree.positions)
        )
        sees &= queries < ends[keys]
        return sees & (positions[keys] > positions[queries] - window) if window else sees


def _call(tiles: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> _Call:
    def stacked(rows: Sequence[np.ndarray]) -> torch.Tensor:
        longest = max(map(len, rows))
        padded = [np.pad(row, (0, longest - len(row)), "edge") for row in rows]
        return torch.as_tensor(np.stack(padded), device=device)

    queries, keys = map(stacked, zip(*tiles, strict=True))
    return _Call(queries, keys, keys.diff(prepend=keys[:, :1] - 1) > 0)


def _tiled(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Gather (tile, token) `tokens` of (row, head, token, dim) `values`, each tile as a row."""
    chosen = values.index_select(2, tokens.flatten()).unflatten(2, tokens.shape)
    return chosen.transpose(1, 2).flatten(0, 1)
