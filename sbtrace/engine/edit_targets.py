"""Apply edits at chosen tokens, and patch one sequence from another in the same batch.

Two sequences share a prefix only as far as they are edited alike. So the patches of one prompt
become branches of one tree, and everything before the patched tokens is computed once.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from sbtrace.engine.job_types import Edits
from sbtrace.engine.packing import Batch

MARK = 2**32  # A token that is edited is packed as its id plus a multiple of this.
# The context hashes that cubes store are made from this text, with each `Selection`'s repr in it.
_SOURCE_TEXT = "Source(ids={}, aim=Aim(selections={}, copies=()))"


@dataclass(frozen=True)
class Selection:
    """The tokens of one sequence that the edits with `tokens=name` change."""

    name: str
    tokens: tuple[int, ...]
    replies_from: int | None = None  # where generated tokens start, if those are changed too

    def within(self, length: int) -> list[int]:
        later = () if self.replies_from is None else range(self.replies_from, length)
        return [*(token for token in self.tokens if token < length), *later]


@dataclass(frozen=True)
class PatchSource:
    """A sequence that is run only so that its activations can be copied."""

    ids: tuple[int, ...]
    targets: "EditTargets"  # It has selections only: a source is never patched itself.

    @cached_property
    def digest(self) -> str:
        text = _SOURCE_TEXT.format(self.ids, self.targets.selections)
        return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class PatchSpec:
    """A patch of one site: each pair holds a token of this sequence, and one of `source`."""

    site: str
    layer: int
    pairs: tuple[tuple[int, int], ...]
    source: PatchSource


@dataclass(frozen=True)
class EditTargets:
    """What is done to particular tokens of one sequence."""

    selections: tuple[Selection, ...] = ()
    patches: tuple[PatchSpec, ...] = ()

    def changes(self, length: int) -> Iterator[tuple[int, Hashable]]:
        """Yield each of the first `length` tokens that is changed, with what changes it."""
        for selection in self.selections:
            yield from ((token, selection.name) for token in selection.within(length))
        for patch in self.patches:
            for token, origin in patch.pairs:
                if token < length:
                    yield token, (patch.site, patch.layer, patch.source.digest, origin)

    def marked(self, ids: Sequence[int], codes: dict[Hashable, int]) -> list[int]:
        """Return ids that equal another sequence's only where both are edited alike.

        `codes` numbers the changes, and is shared by all the sequences that are compared.
        """
        marked = list(ids)
        for token, change in self.changes(len(ids)):
            code = codes.setdefault((marked[token], change), len(codes) + 1)
            marked[token] = ids[token] + code * MARK
        return marked


def placed_edits(edits: Edits, batch: Batch, edit_targets: Sequence[EditTargets]) -> Edits:
    """Return the batch's patches and then the edits, each with the places that it changes.

    `edit_targets` has one for each member of the batch.
    """
    members = list(zip(edit_targets, batch.paths, strict=True))
    copied: dict[tuple[str, int], dict[int, int]] = {}
    for targets, path in members:
        for patch in targets.patches:
            origins = batch.sources[patch.source]
            pairs = {int(path[to]): int(origins[origin]) for to, origin in patch.pairs}
            copied.setdefault((patch.site, patch.layer), {}).update(pairs)
    result: Edits = [
        {"site": site, "layers": [layer], "at": _places(pairs), "source": _places(pairs.values())}
        for (site, layer), pairs in copied.items()
    ]
    sequences = members + [(source.targets, path) for source, path in batch.sources.items()]
    for edit in edits:
        if "tokens" in edit:
            chosen = [
                path[selection.within(len(path))]
                for targets, path in sequences
                for selection in targets.selections
                if selection.name == edit["tokens"]
            ]
            edit = {**edit, "at": _places(np.unique(np.concatenate(chosen)))}
        result.append(edit)
    return result


def _places(places: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(places), dtype=torch.long)
