"""Write a store block by block, so that the same call finishes an interrupted one."""

import json
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from rich.filesize import decimal

from store.disk import ledger, pairing
from store.disk.encoding import Layout, Values, encode_block, encode_metadata
from store.disk.folder import Address, Folder, naming_a_full_disk
from store.disk.netcdf import exportable
from store.disk.reader import open_store
from store.disk.token_blocks import joined, keyed, split_block
from store.disk.token_writer import TokenWriter, chunk_tokens
from store.errors import InputError, OtherSettings
from store.formats import current_version


class MemoryWriter:
    """Collects the blocks in a Dataset, for a run that names no path."""

    def __init__(self, layout: Layout, settings: Mapping[str, Any]) -> None:
        self.layout, self.settings = layout, settings
        self.tokens: dict[int, dict[str, np.ndarray]] = {}
        self.missing = list(range(layout.blocks))
        self.whole = False
        self.notes: MutableMapping[str, str] = {}
        self.kept: MutableMapping[str, str] = {}
        self.arrays = {name: layout.skeleton[name].to_numpy().copy() for name in layout.filled}
        for array in self.arrays.values():
            if array.dtype.kind == "f":
                array.fill(np.nan)

    def write(self, index: int, values: Values) -> None:
        values, self.tokens[index] = split_block(self.layout, index, values, self.settings)
        for name, array in self.arrays.items():
            self.layout.fill(array, name, index, values)
        self.notes.clear()

    def finish(self) -> xr.Dataset:
        result = self.layout.skeleton.copy()
        for name, array in self.arrays.items():
            result.variables[name].data = array
        result = result.assign_attrs(exportable(result.attrs))
        if self.layout.tokens is None:
            return result
        blocks = [self.tokens[index] for index in range(self.layout.blocks)]
        return pairing.linked(result, joined(self.layout.tokens, blocks))


class Notes(UserDict[str, str]):
    """What a run must remember if it is cut short, such as remote jobs' ids. Saved at once."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.data = folder, name, ledger.read_json(folder, name)

    def __setitem__(self, key: str, value: str) -> None:
        self.data[key] = value
        self.folder.write(self.name, json.dumps(self.data).encode())

    def clear(self) -> None:
        if self.data:
            self.data = {}
            self.folder.remove(self.name)


class Writer:
    """Fills the blocks in `missing`. It changes nothing until the first of them is ready."""

    def __init__(
        self, folder: Folder, layout: Layout, manifest: dict[str, Any], *, overwrite: bool
    ) -> None:
        self.folder, self.layout, self.manifest = folder, layout, manifest
        found = ledger.read_manifest(folder)
        self.fresh = overwrite or not found
        self.tokens: TokenWriter | None = None
        broken: list[int | str] = [*range(layout.blocks), ledger.METADATA]
        if not self.fresh:
            self._refuse_other(found["settings"], manifest["settings"])
            broken = self._broken(found)
        elif not overwrite and _contents(folder):
            raise InputError(
                f"{folder.name} is damaged: its manifest cannot be read. "
                "Copy it again, or pass --overwrite to replace it."
            )
        self.missing = [part for part in broken if isinstance(part, int)]
        if not self.fresh and broken:
            # The first release did not record the version of an unfinished store's content.
            self._refuse_other(
                {"the format": found.get("content_version", 1)},
                {"the format": manifest["content_version"]},
            )
        if not self.fresh and self.missing:
            self._refuse_other(found.get("environment", {}), manifest["environment"])
        self.changed = False
        self.whole = not broken
        self.notes: MutableMapping[str, str] = Notes(folder, ledger.NOTES)  # until the next block
        self.kept = Notes(folder, ledger.KEPT)  # until the last

    def write(self, index: int, values: Values) -> None:
        values, tokens = split_block(self.layout, index, values, self.manifest["settings"])
        files = encode_block(self.layout, index, values)
        if self.layout.tokens is not None and self.tokens is None:
            chunk = chunk_tokens(self.layout.tokens, len(tokens["prompt"]))
            version = self.layout.tokens.attrs["format_version"]
            self.manifest[pairing.GROUP] = {"format_version": version, "chunk": chunk}
            self.tokens = TokenWriter(self.folder, self.layout.tokens, chunk)
        self._begin()
        place = {pairing.GROUP: self.tokens.write(index, tokens)} if self.tokens else {}
        ledger.write_part(self.folder, self.manifest, index, files, **place)
        self.notes.clear()

    def finish(self) -> xr.Dataset:
        if not self.whole:
            self._begin()
            # The blocks may be older than this run, and it is their environment that is recorded.
            manifest = ledger.read_manifest(self.folder)
            skeleton = self.layout.skeleton.assign_attrs(manifest["environment"])
            chunks = {"chunks": self.tokens.finish()} if self.tokens else {}
            total = self.tokens.total if self.tokens else 0
            files = encode_metadata(replace(self.layout, skeleton=skeleton), manifest, total)
            ledger.write_part(self.folder, self.manifest, ledger.METADATA, files, **chunks)
        self.kept.clear()
        return open_store(self.folder.name, checksums=False)

    def _broken(self, found: Mapping[str, Any]) -> list[int | str]:
        """List the parts of the store that is already there which must be written again."""
        self._refuse_other(
            {"the tokens group": pairing.GROUP in found},
            {"the tokens group": self.layout.tokens is not None},
        )
        broken = list(ledger.broken_parts(self.folder, found))
        if self.layout.tokens is None or not broken:
            return broken
        self.tokens = TokenWriter(self.folder, self.layout.tokens, found[pairing.GROUP]["chunk"])
        blocks = range(self.layout.blocks)
        self.tokens.find(index for index in blocks if index not in broken)
        return [*(index for index in blocks if index not in self.tokens.places), ledger.METADATA]

    def _begin(self) -> None:
        if self.changed:
            return
        self.folder.remove(ledger.ROOT)
        if pairing.GROUP in ledger.read_json(self.folder, ledger.MANIFEST).get("attributes", {}):
            self.folder.remove(ledger.TOKENS_ROOT)
        if self.fresh:
            # The old manifest stays until all that it describes is gone.
            for name in ledger.own_files(self.folder):
                self.folder.remove(name)
            ledger.write_manifest(self.folder, self.manifest)
        self.changed = True

    def _refuse_other(self, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        differences = [
            f"{key} is {_brief(found.get(key))} there and {_brief(wanted.get(key))} here"
            for key in {**wanted, **found}
            if found.get(key) != wanted.get(key)
        ]
        if differences:
            raise OtherSettings(
                f"{self.folder.name} was made with other settings: {'; '.join(differences)}. "
                "Choose another --out, or pass --overwrite to replace it."
            )


@contextmanager
def writing(
    address: Address | None,
    layout: Layout,
    *,
    settings: Mapping[str, Any],
    environment: Mapping[str, Any],
    size: int,
    overwrite: bool = False,
) -> Iterator[Writer | MemoryWriter]:
    """Lock a store and find what it lacks. `size` is the whole store's, in bytes.

    `settings` must equal those of a store that is already there. `environment` (library versions,
    the device) must too, but only if blocks remain to be added.
    """
    layout = keyed(layout)
    if address is None:
        yield MemoryWriter(layout, json.loads(json.dumps(settings)))
        return
    folder = Folder(address)
    manifest = {
        "format_version": current_version("ledger"),
        "content_version": layout.skeleton.attrs["format_version"],
        "blocks": layout.blocks,
        "settings": {**settings, "block_size": layout.block},
        "environment": environment,
    }
    try:
        _refuse_foreign(folder)
        kept = "Its finished blocks are kept. "
        with naming_a_full_disk(folder.name, kept), folder.locked(ledger.LOCK):
            writer = Writer(folder, layout, json.loads(json.dumps(manifest)), overwrite=overwrite)
            _check_room(writer, size)
            if not (folder.local or writer.whole):
                folder.write(ledger.LOCK, b"")  # Read-only credentials fail before the model runs.
            yield writer
    finally:
        _remove_if_unused(folder)


def _contents(folder: Folder) -> list[str]:
    """List the store's files, apart from those that exist before its first block."""
    before = (ledger.LOCK, ledger.MANIFEST, ledger.NOTES, ledger.KEPT)
    partial = f"{ledger.GROUP}/."
    return [name for name in folder.sizes() if name not in before and not name.startswith(partial)]


def _refuse_foreign(folder: Folder) -> None:
    if _contents(folder) and folder.read(ledger.MANIFEST) is None:
        raise InputError(
            f"{folder.name} exists and is not an sbtrace store, so it will not be replaced. "
            "Choose another --out, or remove it yourself."
        )


def _remove_if_unused(folder: Folder) -> None:
    """Leave no empty folder behind a run that was refused or wrote nothing."""
    if folder.local and not _contents(folder) and folder.read(ledger.MANIFEST) is None:
        try:
            with folder.locked(ledger.LOCK):
                folder.remove(ledger.LOCK)
                Path(folder.root).rmdir()
        except (OSError, InputError):
            pass  # Another run has started here, or the folder was never made.


def _check_room(writer: Writer, size: int) -> None:
    needed = size * len(writer.missing) // writer.layout.blocks
    freed = sum(writer.folder.sizes().values()) if writer.fresh else 0
    free = writer.folder.free_bytes() + freed
    if needed > free:
        fewer = "--positions" if writer.layout.tokens is None else "parts in --tokens"
        raise InputError(
            f"{writer.folder.name} needs about {decimal(needed)}, and its disk has "
            f"{decimal(int(free))} free. Ask for fewer --layers or {fewer}, "
            "set a --limit, or choose an --out on another disk."
        )


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:60]}…{text[-35:]}"
