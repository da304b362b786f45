"""Keep the keys and values of the replies under way, each in a slot that the next one can reuse.

A new token is written in place, where transformers' usual cache is copied whole at every step.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from sbtrace.engine.patterns import kernel
from sbtrace.loading.attention import Pattern, Scoring

_GROWTH = 128  # tokens


class Slots:
    """For each attention layer, keys and values of shape (slot, key head, token, dim)."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.windowed = False  # whether any layer has had a sliding window
        self._layers: dict[torch.nn.Module, list[torch.Tensor]] = {}

    def of(
        self, module: torch.nn.Module, like: Sequence[torch.Tensor], length: int
    ) -> list[torch.Tensor]:
        """Return a layer's keys and values, with room for `length` tokens in each slot."""
        if module not in self._layers:
            empty = [one.new_zeros(self.count, one.shape[1], 0, one.shape[3]) for one in like]
            self._layers[module] = empty
        if (lacking := length - self._layers[module][0].shape[2]) > 0:
            room = (0, 0, 0, lacking + -length % _GROWTH)
            self._layers[module] = [F.pad(one, room) for one in self._layers[module]]
        return self._layers[module]

    def move(self, source: int, target: int) -> None:
        for layer in self._layers.values():
            for held in layer:
                held[target] = held[source]


class Filling(Pattern):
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


class Step(Pattern):
    """Adds one token to each of the first slots. `length` is above every one of `positions`."""

    def __init__(self, slots: Slots, positions: torch.Tensor, length: int) -> None:
        self.slots, self.positions, self.length = slots, positions, length
        self._every = torch.arange(len(positions), device=positions.device)
        self._masks: dict[tuple[int | None, torch.device], torch.Tensor] = {}

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        rows, device = len(query), query.device
        slot, place = self._every.to(device), self.positions.to(device)
        if (kind := (scoring.window, device)) not in self._masks:
            back = place[:, None] - torch.arange(self.length, device=device)
            sees = (back >= 0) & (back < (scoring.window or self.length))
            self._masks[kind] = kernel.additive(sees, query.dtype)[:, None, None]
        keys, values = self.slots.of(module, (key, value), self.length)
        keys[slot, :, place], values[slot, :, place] = key[:, :, 0], value[:, :, 0]
        # The heads that share a key head go in as its queries, so that no key is copied.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        keys, values = keys[:rows, :, : self.length], values[:rows, :, : self.length]
        output = kernel.attend(grouped, keys, values, self._masks[kind], scoring)
        return output.reshape(rows, 1, query.shape[1], -1)
