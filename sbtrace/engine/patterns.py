"""Attention over prefix trees, long rows and growing replies, without a mask of every pair.

`Tiles` scores each short run of tokens, a tile, against just the tokens that some of them see. It
needs no compiling, and works on any device and in training.

`Slots` keeps the keys and values of the replies under way, and `Prefill` and `DecodeStep` attend
with them. A new token is written in place, where transformers' usual cache is copied whole at every
step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from sbtrace.loading.attention import Pattern, Scoring

_TREE_TILE, _ROW_TILE = 96, 512
# A GPU gets several tiles in one call, up to this many keys, since each call takes time to start.
_KEYS_PER_CALL = {"cpu": 0, "other": 2**14}
SLOT_GROWTH = 128  # tokens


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


class _TileGroup(NamedTuple):
    """The tiles that go to the attention kernel in one call."""

    queries: torch.Tensor  # (tile, query); the last tile repeats the row's last token
    keys: torch.Tensor  # (tile, key); a tile with fewer keys repeats its last
    real: torch.Tensor  # (tile, key), false on those repeats


class Tiles(Pattern):
    """Attention over rows that all have the shape of one tree."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        # By window and device. Every layer of a kind uses the same ones.
        self._groups: dict[tuple[int | None, torch.device], list[_TileGroup]] = {}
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
            return _attention(query, key, value, None, scoring).transpose(1, 2).contiguous()
        kind = scoring.window, query.device
        if kind not in self._groups:
            self._groups[kind] = self._plan(*kind)
        rows, outputs = len(query), []
        for number, group in enumerate(self._groups[kind]):
            if (mask := self._masks.get((*kind, number))) is None:
                mask = _additive(self._sees(group, scoring.window), query.dtype)[:, None]
            # A tree is no longer than a batch. A long row's masks would together be a square.
            if self.tree.branches:
                self._masks[*kind, number] = mask
            if rows > 1 and len(mask) > 1:
                mask = mask.repeat(rows, 1, 1, 1)
            tiled = _tiled(query, group.queries), _tiled(key, group.keys), _tiled(value, group.keys)
            output = _attention(*tiled, mask, scoring)  # (row and tile, head, query, dim)
            outputs.append(output.transpose(1, 2).unflatten(0, (rows, -1)).flatten(1, 2))
        return torch.cat(outputs, dim=1)[:, : query.shape[2]].contiguous()

    def _plan(self, window: int | None, device: torch.device) -> list[_TileGroup]:
        positions, ends = self.tree.positions, self.tree.ends
        size = _TREE_TILE if self.tree.branches else _ROW_TILE
        most = _KEYS_PER_CALL.get(device.type, _KEYS_PER_CALL["other"]) if self.tree.branches else 0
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
        return [_tile_group(group, device) for group in groups]

    def _sees(self, group: _TileGroup, window: int | None) -> torch.Tensor:
        """Return the (tile, query, key) mask of one group."""
        queries, keys = group.queries[:, :, None], group.keys[:, None, :]
        sees = (keys <= queries) & group.real[:, None, :]
        if not self.tree.branches:
            return sees & (keys > queries - window) if window else sees
        ends, positions = (
            torch.as_tensor(values, device=keys.device)
            for values in (self.tree.ends, self.tree.positions)
        )
        sees &= queries < ends[keys]
        return sees & (positions[keys] > positions[queries] - window) if window else sees


def _tile_group(tiles: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> _TileGroup:
    def stacked(rows: Sequence[np.ndarray]) -> torch.Tensor:
        longest = max(map(len, rows))
        padded = [np.pad(row, (0, longest - len(row)), "edge") for row in rows]
        return torch.as_tensor(np.stack(padded), device=device)

    queries, keys = map(stacked, zip(*tiles, strict=True))
    return _TileGroup(queries, keys, keys.diff(prepend=keys[:, :1] - 1) > 0)


def _tiled(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Gather (tile, token) `tokens` of (row, head, token, dim) `values`, each tile as a row."""
    chosen = values.index_select(2, tokens.flatten()).unflatten(2, tokens.shape)
    return chosen.transpose(1, 2).flatten(0, 1)


class Slots:
    """For each attention layer, keys and values of shape (slot, key head, token, dim)."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.windowed = False  # whether any layer has had a sliding window
        self._layers: dict[torch.nn.Module, list[torch.Tensor]] = {}

    @property
    def length(self) -> int:
        """How many tokens a slot has room for. The cache moves whenever this grows."""
        return max((keys.shape[2] for keys, _ in self._layers.values()), default=0)

    def of(
        self, module: torch.nn.Module, like: Sequence[torch.Tensor], length: int
    ) -> list[torch.Tensor]:
        """Return a layer's keys and values, with room for `length` tokens in each slot."""
        if module not in self._layers:
            empty = [one.new_zeros(self.count, one.shape[1], 0, one.shape[3]) for one in like]
            self._layers[module] = empty
        if (lacking := length - self._layers[module][0].shape[2]) > 0:
            room = (0, 0, 0, lacking + -length % SLOT_GROWTH)
            self._layers[module] = [F.pad(one, room) for one in self._layers[module]]
        return self._layers[module]

    def move(self, source: int, target: int) -> None:
        for layer in self._layers.values():
            for held in layer:
                held[target] = held[source]


class Prefill(Pattern):
    """Reads prompts by another pattern, and puts each into a slot, from `first` on."""

    def __init__(
        self,
        inner: Pattern,
        slots: Slots,
        first: int,
        paths: Sequence[np.ndarray],
        device: torch.device,
    ) -> None:
        self.inner, self.slots, self.longest = inner, slots, max(map(len, paths))
        slot = np.repeat(first + np.arange(len(paths)), [len(path) for path in paths])
        place = np.concatenate([np.arange(len(path)) for path in paths])
        self.where = torch.as_tensor(np.stack([slot, place, np.concatenate(paths)]), device=device)

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        slot, place, token = self.where.to(key.device)
        self.slots.windowed |= scoring.window is not None
        held = self.slots.of(module, (key, value), self.longest)
        for kept, new in zip(held, (key, value), strict=True):
            kept[slot, :, place] = new.transpose(1, 2).flatten(0, 1)[token]
        return self.inner.attend(module, query, key, value, scoring)


class DecodeStep(Pattern):
    """Adds one token to each of the first slots. `length` is above every one of `positions`."""

    def __init__(self, slots: Slots, positions: torch.Tensor, length: int) -> None:
        self.slots, self.positions, self.length = slots, positions, length
        # By window and device, the (slot, 1, 1, 1) places to write at, and the mask.
        self._shared: dict[tuple[int | None, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        rows, device = query.shape[0], query.device
        if (kind := (scoring.window, device)) not in self._shared:
            places = self.positions.to(device)[:, None, None, None]
            back = places - torch.arange(self.length, device=device)
            sees = (back >= 0) & (back < (scoring.window or self.length))
            self._shared[kind] = places, _additive(sees, query.dtype)
        places, mask = self._shared[kind]
        keys, values = (
            held[:rows, :, : self.length].scatter_(2, places.expand_as(new), new)
            for held, new in zip(
                self.slots.of(module, (key, value), self.length), (key, value), strict=True
            )
        )
        # The heads that share a key head go in as its queries, so that no key is copied.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        return _attention(grouped, keys, values, mask, scoring).reshape(rows, 1, query.shape[1], -1)


def _attention(
    query: torch.Tensor,  # (row, head, query, dim)
    key: torch.Tensor,  # (row, key head, key, dim), as is `value`
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: Scoring,
) -> torch.Tensor:
    """Return the (row, head, query, dim) output.

    `mask` comes from `_additive`, and any window is part of it. With None, and no cap, attention is
    causal.
    """
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (scoring.cap or not _takes_groups(query, key, value, mask)):
        key, value = (part.repeat_interleave(groups, dim=1) for part in (key, value))
    if not scoring.cap:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=grouped
        )
    assert mask is not None
    scores = torch.tanh(query @ key.mT * (scoring.scale / scoring.cap)) * scoring.cap
    return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _takes_groups(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    """On a GPU only flash attention does. Otherwise torch would hold every score in memory."""
    if query.device.type != "cuda":
        return query.device.type == "cpu"
    call = torch.backends.cuda.SDPAParams(query, key, value, mask, 0.0, mask is None, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _additive(sees: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn a boolean mask into one that is added to the scores."""
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf)
