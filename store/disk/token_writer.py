"""Write blocks of any number of tokens end to end, into the regular chunks of a Zarr group.

A chunk holds one layer of a fixed number of tokens, so neighbouring blocks share a chunk, and
the later one to be written replaces that file. A block's receipt therefore lists no token files.
It has a `Place`: where the block's tokens lie, and a digest of their values, which stays true
when a neighbour is added. The files are listed once they are final, in the metadata's receipt.

Blocks lie in order and never overlap. If a block that was lost comes back with another number of
tokens, as generated replies can, the later blocks are moved.
"""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableSet, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.core.buffer import Buffer, cpu
from zarr.storage import MemoryStore, StorePath

from store.disk import ledger
from store.disk.encoding import Layout, Values, create_token_array, placeholder
from store.disk.folder import Folder
from store.disk.pairing import GROUP, KEY, keys_from
from store.errors import InputError

_CHUNK_VALUES, _MOST_VALUES = 2**19, 2**21
_THREADS = 16  # Chunks that are written at once. An object store takes long to answer each.
_FEWEST_TOKENS = 64  # Smaller chunks are slow to read.
_ENDLESS = 2**40  # The arrays' length until the last block has come.


@dataclass(frozen=True)
class Place:
    start: int
    stop: int
    digest: str


class _Files(MemoryStore):
    """The chunks in a folder, as a MemoryStore and its dict. It notes each one's checksum.

    Zarr calls a store from a single thread, so the reading, hashing and writing go to others.
    """

    def __init__(self, folder: Folder) -> None:
        super().__init__(self)  # type: ignore[arg-type]
        self.folder = folder
        self.entries: dict[str, list[Any]] = {}
        self.damaged: MutableSet[str] = set()  # These count as absent until they are written.
        # SFTP and its like have one connection, which threads cannot share.
        self._turn = nullcontext() if folder.local or folder.fs.async_impl else threading.Lock()

    async def get(self, key: str, *_range: Any, **_named: Any) -> Buffer | None:
        with suppress(KeyError):
            return await asyncio.to_thread(self.__getitem__, key)
        return None

    async def set(self, key: str, value: Buffer, *_range: Any, **_named: Any) -> None:
        await asyncio.to_thread(self.__setitem__, key, value)

    def __getitem__(self, name: str) -> Buffer:
        if name in self.damaged:
            raise KeyError(name)
        with self._turn:
            content = self.folder.read(name)
        entry = None if content is None else ledger.entry(content)
        if self.entries.get(name, entry) != entry:
            raise InputError(
                f"{self.folder.name}/{name} changed during this run. Make sure that no other run "
                "is writing there, and run the same command again."
            )
        if content is None or entry is None:
            raise KeyError(name)
        self.entries[name] = entry
        return cpu.Buffer.from_bytes(content)

    def __setitem__(self, name: str, buffer: Buffer) -> None:
        content = buffer.to_bytes()
        with self._turn:
            self.folder.write(name, content)
        self.entries[name] = ledger.entry(content)
        self.damaged.discard(name)


def chunk_tokens(skeleton: xr.Dataset, first_block: int) -> int:
    """Choose the tokens in a chunk of activations.

    Each block rewrites one chunk, so a chunk is no larger than a block. It is larger than usual
    only where a block has many.
    """
    usual, most = (size // skeleton.sizes.get("dim", 1) for size in (_CHUNK_VALUES, _MOST_VALUES))
    return max(_FEWEST_TOKENS, min(usual, first_block), min(most, first_block // 8))


class TokenWriter:
    """Keeps the places of the blocks that are whole, and puts other blocks among them."""

    def __init__(self, folder: Folder, skeleton: xr.Dataset, chunk: int) -> None:
        self.folder, self.chunk, self.files = folder, chunk, _Files(folder)
        self.places: dict[int, Place] = {}
        self.arrays: dict[str, zarr.Array] = {}
        for name, variable in skeleton.variables.items():
            if "token" in variable.dims:
                header = create_token_array({}, str(name), variable, _ENDLESS, chunk)
                array = zarr.Array.from_dict(
                    StorePath(self.files, header.path), header.metadata.to_dict()
                )
                self.arrays[str(name)] = array.with_config(header.config)

    @property
    def total(self) -> int:
        return self._end_before(max(self.places, default=0) + 1)

    def find(self, blocks: Iterable[int]) -> None:
        """Take over those of these blocks whose tokens are as their receipts say."""
        end = 0
        for index in blocks:
            try:
                place = Place(**ledger.read_receipt(self.folder, index)[GROUP])
                whole = place.start >= end and _digest(self._read(place)) == place.digest
            except (KeyError, TypeError, ValueError, RuntimeError):
                continue
            # Zarr reads a lost chunk as zeros, which may be the right values.
            if whole and self._names(place.start, place.stop) <= self.files.entries.keys():
                self.places[index], end = place, place.stop

    def write(self, index: int, values: Values) -> dict[str, Any]:
        """Write a block's tokens after those of the blocks before it, and return their place."""
        self.places.pop(index, None)
        start = self._end_before(index)
        stop = start + len(values["prompt"])
        later = sorted(other for other in self.places if other > index)
        if later and (overlap := stop - self.places[later[0]].start) > 0:
            for other in reversed(later):
                self._move(other, self.places[other].start + overlap)
        self.places[index] = Place(start, stop, self._write(start, values))
        return asdict(self.places[index])

    def finish(self) -> dict[str, list[Any]]:
        """Close any gaps, and return the size and checksum of each file that holds tokens."""
        end = 0
        for index in sorted(self.places):
            if self.places[index].start != end:
                self._move(index, end)
            end = self.places[index].stop
        used = self._names(0, end)
        for name in self.folder.sizes():
            if re.match(ledger.TOKEN_CHUNK, name) and name not in used:
                self.folder.remove(name)
        return {name: self.files.entries[name] for name in sorted(used)}

    def _names(self, start: int, stop: int) -> set[str]:
        return {key for array in self.arrays.values() for key, _, _ in _chunks(array, start, stop)}

    def _end_before(self, index: int) -> int:
        return next((self.places[i].stop for i in reversed(range(index)) if i in self.places), 0)

    def _move(self, index: int, start: int) -> None:
        old = self.places[index]
        values = self._read(old)
        self._write(start, values)
        self.places[index] = Place(start, start + old.stop - old.start, old.digest)
        receipt = {**ledger.read_receipt(self.folder, index), GROUP: asdict(self.places[index])}
        ledger.write_receipt(self.folder, index, receipt)

    def _read(self, place: Place) -> dict[str, np.ndarray]:
        rows = slice(place.start, place.stop)
        return {name: np.asarray(array[rows]) for name, array in self.arrays.items()}

    def _write(self, start: int, values: Values) -> str:
        """Write the chunks side by side, and return the digest of the values."""

        def write(name: str, key: str, rows: slice, layer: tuple[int, ...]) -> None:
            region: Any = (rows, *layer)
            source: Any = (slice(rows.start - start, rows.stop - start), *layer)
            try:
                self.arrays[name][region] = values[name][source]
            except InputError:
                raise
            except (ValueError, RuntimeError):
                # The chunk is damaged, so every block that shares it is being written again.
                self.files.damaged.add(key)
                self.arrays[name][region] = values[name][source]

        with ThreadPoolExecutor(_THREADS) as pool:
            digest = pool.submit(_digest, values)
            written = [
                pool.submit(write, name, *chunk)
                for name, array in self.arrays.items()
                for chunk in _chunks(array, start, start + len(values[name]))
            ]
        for one in written:
            one.result()
        return digest.result()


def _chunks(
    array: zarr.Array, start: int, stop: int
) -> Iterator[tuple[str, slice, tuple[int, ...]]]:
    """Yield the file, the tokens and the layer (if any) of each chunk that holds these tokens."""
    size = array.chunks[0]
    for number in range(start // size, -(-stop // size)) if stop > start else ():
        rows = slice(max(start, number * size), min(stop, (number + 1) * size))
        for layer in np.ndindex(array.shape[1:-1]):
            key = array.metadata.encode_chunk_key((number, *layer, 0)[: array.ndim])
            yield f"{array.path}/{key}", rows, layer


def _digest(values: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(values):
        array = values[name]
        if array.dtype.kind in "OUT":
            digest.update(json.dumps(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def keyed(layout: Layout) -> Layout:
    """Add the coordinate that ties each prompt to its tokens, if the layout has any."""
    if layout.tokens is None:
        return layout
    if taken := {GROUP, KEY} & set(layout.skeleton.variables):
        raise ValueError(f"A cube with tokens cannot have a variable named {taken.pop()}.")
    key = placeholder({"prompt": layout.skeleton.sizes["prompt"]}, np.int64)
    skeleton = layout.skeleton.assign_coords({KEY: key})
    return replace(layout, skeleton=skeleton, filled=(*layout.filled, KEY))


def split_block(
    layout: Layout, index: int, values: Values, settings: Mapping[str, Any]
) -> tuple[Values, dict[str, np.ndarray]]:
    """Return a block's values for the cube, with their keys, and its values for the group."""
    if layout.tokens is None:
        return values, {}
    rows = np.asarray(values[f"{GROUP}/prompt"], np.int64)
    tokens = {}
    for name, variable in layout.tokens.variables.items():
        if "token" in variable.dims:
            array = np.asarray(values[f"{GROUP}/{name}"], variable.dtype)
            tokens[str(name)] = array.reshape(len(rows), *variable.shape[1:])
    labels = layout.skeleton["prompt"].to_numpy()[layout.rows(index)]
    if (np.diff(rows, prepend=0, append=len(labels) - 1) < 0).any():
        raise ValueError("A block's tokens must be in the order of its prompts.")
    tokens["prompt"] = labels[rows]
    # A key leaves out the values and the size of blocks, so it is the same on every machine.
    run = json.dumps({**settings, "block_size": None}, sort_keys=True)
    bounds = pairwise(np.searchsorted(rows, np.arange(len(labels) + 1)))
    keys = keys_from(
        f"{run} {label} {tokens['id'][start:stop].tolist()}"
        for label, (start, stop) in zip(labels, bounds, strict=True)
    )
    return {**values, KEY: keys}, tokens


def joined(skeleton: xr.Dataset, blocks: Sequence[dict[str, np.ndarray]]) -> xr.Dataset:
    """Join the blocks' tokens into a group, emptying the blocks so that none is held twice."""
    ends = np.cumsum([0, *(len(block["prompt"]) for block in blocks)])
    variables = dict(skeleton.variables)
    for name in list(blocks[0]):
        blank = variables[name]
        values = np.empty((ends[-1], *blank.shape[1:]), blank.dtype)
        for block, (start, stop) in zip(blocks, pairwise(ends), strict=True):
            values[start:stop] = block.pop(name)
        variables[name] = xr.Variable(blank.dims, values)
    return xr.Dataset(variables, attrs=skeleton.attrs).set_coords(list(skeleton.coords))
