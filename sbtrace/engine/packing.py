"""Pack token sequences into batches that compute as few tokens as they can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

Tokens = Sequence[int]

# What starting one more pass costs, in tokens: it reads all the weights once more.
_PASS_COST = 64


@dataclass(frozen=True)
class Batch:
    """Sequences that go through the model together.

    `paths[i]` says where each token of sequence `members[i]` lies in the flattened `ids`.
    """

    members: list[int]
    paths: list[np.ndarray]
    ids: np.ndarray  # (row, token)
    positions: np.ndarray | None = None  # (token,), for a tree: each token's place in its prompt
    ends: np.ndarray | None = None  # (token,), for a tree: where each token's descendants end
    # The paths of other sequences, which are run only to patch the members from.
    sources: Mapping[Any, np.ndarray] = field(default_factory=dict)

    @property
    def rows(self) -> list[int]:
        """The row of each member."""
        return [int(path[0]) // self.ids.shape[1] for path in self.paths]

    @property
    def mask(self) -> np.ndarray:
        """The (row, token) mask that is 0 on padding."""
        mask = np.zeros(self.ids.shape, int)
        mask.flat[np.concatenate([*self.paths, *self.sources.values()])] = 1
        return mask


def trees(sequences: Mapping[int, Tokens], *, budget: int, even_at: float) -> list[Batch]:
    """Pack sequences as prefix trees: each batch is one row, in which a shared prefix stands once.

    A longer row shares more, but attention over it grows with its square. The cuts minimise the
    two together: in a row of `even_at` tokens, attention costs as much as the rest. Only a lone
    sequence may exceed `budget` tokens.
    """
    order = sorted(sequences, key=lambda member: tuple(sequences[member]))
    ordered = [tuple(sequences[member]) for member in order]
    shared = [0] + [_common(*pair) for pair in pairwise(ordered)]

    # best[stop] is the cost of the cheapest cut of the first `stop`, and its last row's start.
    best = [(0.0, 0)]
    for stop in range(1, len(order) + 1):
        candidates: list[tuple[float, int]] = []
        later = 0
        for start in reversed(range(stop)):
            tokens = len(ordered[start]) + later
            if tokens > budget and candidates:
                break
            cost = _PASS_COST + tokens + tokens**2 / even_at
            candidates.append((best[start][0] + cost, start))
            later = tokens - shared[start]
        best.append(min(candidates))

    batches, stop = [], len(order)
    while stop:
        start = best[stop][1]
        batches.append(
            _tree(order[start:stop], ordered[start:stop], [0, *shared[start + 1 : stop]])
        )
        stop = start
    return batches[::-1]


def unshared(sequences: Mapping[int, Tokens], *, longer_than: int) -> list[int]:
    """List the long sequences that have less than an eighth in common with any other long one."""
    order = [member for member, tokens in sequences.items() if len(tokens) > longer_than]
    order.sort(key=lambda member: tuple(sequences[member]))
    shared = [0, *(_common(sequences[a], sequences[b]) for a, b in pairwise(order)), 0]
    return [m for i, m in enumerate(order) if 8 * max(shared[i : i + 2]) < len(sequences[m])]


def as_row(batch: Batch) -> Batch:
    """Return a tree that has no branches as a plain row, and any other batch as it is."""
    unbranched = max(map(len, batch.paths)) == batch.ids.size
    return Batch(batch.members, batch.paths, batch.ids) if unbranched else batch


def _common(left: Tokens, right: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))


def _tree(members: list[int], ordered: Sequence[Tokens], shared: list[int]) -> Batch:
    ids: list[int] = []
    positions: list[int] = []
    paths = [np.zeros(0, int)]
    ends = np.zeros(sum(map(len, ordered)) - sum(shared), int)
    for tokens, common in zip(ordered, shared, strict=True):
        new = np.arange(len(tokens) - common) + len(ids)
        paths.append(np.concatenate([paths[-1][:common], new]))
        ids += tokens[common:]
        positions += range(common, len(tokens))
        ends[paths[-1]] = len(ids)
    return Batch(members, paths[1:], np.array([ids]), np.array(positions), ends)


def padded(
    sequences: Mapping[int, Tokens], *, budget: int, growth: int = 0, left: bool = False
) -> list[Batch]:
    """Give each sequence a row, sorted by length. `growth` is how many tokens each row will gain.

    Padding on the right needs neither a mask nor position ids, since no token looks ahead. Rows
    that grow from a cache must all end together, so those are padded on the `left`.
    """
    groups: list[list[int]] = []
    for member in sorted(sequences, key=lambda member: -len(sequences[member])):
        if groups and (len(groups[-1]) + 1) * (len(sequences[groups[-1][0]]) + growth) <= budget:
            groups[-1].append(member)
        else:
            groups.append([member])

    batches = []
    for members in groups:
        longest = len(sequences[members[0]])
        ids = np.zeros((len(members), longest), int)
        paths = []
        for row, member in enumerate(members):
            length = len(sequences[member])
            paths.append(row * longest + (longest - length if left else 0) + np.arange(length))
            ids.flat[paths[-1]] = sequences[member]
        batches.append(Batch(members, paths, ids))
    return batches
