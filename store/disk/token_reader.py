"""Open a store's `tokens` group, whose files are read, and hashed, only when they are needed."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from store.disk import ledger
from store.disk.folder import Folder
from store.disk.pairing import GROUP, linked
from store.errors import InputError
from store.formats import check_version

_WINDOW_VALUES = 2**22  # The most that is decoded at once, if chunks are no larger.


def with_stored_tokens(cube: xr.Dataset, folder: Folder, manifest: dict[str, Any]) -> xr.Dataset:
    """Link a cube to the `tokens` group beside it, if there is one."""
    header = _header(folder) if GROUP in manifest or not manifest else None
    if header is None or "prompt" not in cube.dims:
        return cube
    stamp = folder.fs.ukey(header)
    store: Store = (
        LocalStore(folder.root, read_only=True)
        if folder.local
        else FsspecStore.from_url(folder.name, read_only=True)
    )
    if manifest:
        chunks = ledger.read_receipt(folder, ledger.METADATA).get("chunks", {})
        store = _Checked(store, folder.name, chunks)
    group = xr.open_zarr(store, group=GROUP, chunks=None, consolidated=bool(manifest))
    if group.attrs.get("kind") == GROUP and "format_version" in group.attrs:
        check_version(GROUP, group.attrs["format_version"], f"{folder.name}/{GROUP}")
    for name, variable in list(group.variables.items()):
        if variable.dims[:1] == ("token",) and name != "token":
            lazy: Any = indexing.LazilyIndexedArray(_Windows(variable))
            group[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    check = partial(_refuse_replaced, folder.name, stamp)
    # Keys that a user saved were made for another group.
    return linked(cube, group.drop_encoding(), salt=None if manifest else stamp, check=check)


def _header(folder: Folder) -> str | None:
    """Return the path of the group's metadata, in either version of Zarr."""
    if ledger.read_json(folder, ledger.TOKENS_ROOT).get("node_type") == "group":
        return f"{folder.root}/{ledger.TOKENS_ROOT}"
    return f"{folder.root}/{GROUP}/.zgroup" if folder.read(f"{GROUP}/.zgroup") else None


def _refuse_replaced(address: str, stamp: str) -> None:
    folder = Folder(address)
    header = _header(folder)
    if header is None or folder.fs.ukey(header) != stamp:
        raise InputError(
            f"{address} has been replaced or removed since this cube was opened, so its tokens "
            "may be those of other prompts. Open it again."
        )


class _Checked(WrapperStore[Store]):
    """Refuses a file that does not match the receipt that the store had when it was opened."""

    def __init__(self, store: Store, name: str, files: dict[str, list[Any]]) -> None:
        super().__init__(store)
        self.name, self.files = name, files
        self.hashed: dict[str, bytes] = {}

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        buffer = await super().get(key, prototype, byte_range)
        if key not in self.files:
            return buffer
        content = memoryview(b"") if buffer is None else buffer.as_numpy_array().data
        # A chunk ends with a CRC that Zarr checks, so that is enough to recognise one again.
        crc = bytes(content[-4:])
        if self.hashed.get(key) != crc and ledger.entry(content) != self.files[key]:
            raise ledger.damaged_tokens(self.name, [key])
        self.hashed[key] = crc
        return buffer


class _Windows(BackendArray):
    """Reads chosen tokens a few whole chunks at a time, since Zarr looks up each one alone."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable, self.shape = variable, variable.shape
        # Neither pandas nor netCDF takes Zarr's StringDType.
        self.dtype = np.dtype(object) if variable.dtype.kind == "T" else variable.dtype
        self.chunk = (variable.encoding.get("chunks") or (1,))[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        outer = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, outer, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        tokens, others = key[0], self.variable[(slice(None), *key[1:])]
        if not isinstance(tokens, np.ndarray):
            return np.asarray(others[tokens].to_numpy(), self.dtype)
        values = np.empty((len(tokens), *others.shape[1:]), self.dtype)
        per_chunk = self.chunk * max(1, int(np.prod(others.shape[1:])))
        order = np.argsort(tokens, kind="stable")
        chunks = tokens[order] // self.chunk
        windows = chunks // max(1, _WINDOW_VALUES // per_chunk)
        cuts = np.flatnonzero((np.diff(chunks) > 1) | (np.diff(windows) > 0)) + 1
        for rows in np.split(order, cuts) if len(order) else ():
            first, last = tokens[rows[0]], tokens[rows[-1]]
            values[rows] = others[first : last + 1].to_numpy()[tokens[rows] - first]
        return values
