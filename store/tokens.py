"""Find the tokens of a cube's prompts, and read their activations a layer at a time."""

import uuid
from collections.abc import Sequence

import numpy as np
import xarray as xr

from store.axes import SITES
from store.disk.encoding import placeholder
from store.disk.pairing import GROUP, KEY, Link, layers_in, link_of, linked
from store.disk.reader import open_store, undamaged
from store.errors import InputError
from store.formats import current_version
from store.table import site_of

RESERVED = (GROUP, KEY)  # Names that no column of a cube with tokens may have.

_COLUMNS = {
    "prompt": np.int64,
    "index": np.int32,
    "id": np.int32,
    "text": str,
    "part": str,
    "turn": np.int32,
    "start": np.int32,
}
_SCAN = 2**16  # tokens


def blank_tokens(names: Sequence[str], layers: Sequence[int] = (), width: int = 0) -> xr.Dataset:
    """Return a group without tokens, for `Layout.tokens`.

    With `layers` the variables in `names` are over (token, layer, dim), and otherwise each has one
    number a token.
    """
    coords = {name: placeholder({"token": 0}, dtype) for name, dtype in _COLUMNS.items()}
    data = {name: placeholder({"token": 0}, np.float32) for name in names}
    for name in names if layers else ():
        sizes = {"token": 0, "layer": len(layers), "dim": width}
        data[name] = placeholder(sizes, np.float32)
        coords["layer"] = xr.Variable("layer", np.array(layers, np.int64))
    return xr.Dataset(data, coords, {"format_version": current_version(GROUP), "kind": GROUP})


def with_tokens(cube: xr.Dataset, tokens: xr.Dataset) -> xr.Dataset:
    """Give a cube tokens that were made elsewhere.

    Args:
        cube: A cube, with a different `prompt` label for each prompt.
        tokens: A Dataset along `token`, whose `prompt` holds the label of each token's prompt.

    Returns:
        The cube, from which `tokens_of` gives these tokens.

    Raises:
        InputError: The tokens do not say which prompts they belong to.
    """
    cube = linked(cube, tokens, salt=uuid.uuid4().hex)
    _locate(cube)
    return cube


def has_tokens(cube: xr.Dataset) -> bool:
    """Return whether a cube comes with a `tokens` group."""
    return _link(cube) is not None


def tokens_of(cube: xr.Dataset) -> xr.Dataset:
    """Return the stored tokens of a cube's prompts.

    Args:
        cube: A cube that was extracted with tokens, or a selection of its prompts and layers.

    Returns:
        The `tokens` group of just these prompts and layers, in the cube's order. Its `prompt` has
        the labels that the cube has now. Values are read as they are indexed.

    Raises:
        InputError: The cube has no tokens, or it cannot be told which are its own, as when it was
            joined from several cubes or its store has been replaced.
    """
    return _locate(cube)[0]


class TokenActivations:
    """The tokens of a cube's prompts, or only those in `parts`, read one layer at a time.

    Attributes:
        tokens: These tokens, as `tokens_of` gives them.
        counts: How many of them each prompt has, which may be none.
        offsets: The tokens of the cube's prompt i are `offsets[i]:offsets[i + 1]`.
    """

    def __init__(self, cube: xr.Dataset, parts: Sequence[str] | None = None) -> None:
        self.tokens, self.counts = _locate(cube)
        self._variable = SITES[site_of(cube)]
        if parts is not None:
            kept = self._among(parts)
            owners = np.repeat(np.arange(len(self.counts)), self.counts)
            self.counts = np.bincount(owners[kept], minlength=len(self.counts))
            self.tokens = self.tokens if kept.all() else self.tokens.isel(token=kept)
        self.offsets = _offsets(self.counts)

    @property
    def layers(self) -> list[int]:
        return layers_in(self.tokens)

    @property
    def width(self) -> int:
        return self._activations().sizes["dim"]

    def rows(self, prompts: np.ndarray) -> np.ndarray:
        """Return the numbers of the tokens of the prompts at these positions, prompt by prompt."""
        return _ranges(self.offsets[prompts], self.counts[prompts])

    def read(self, layer: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return one layer of the chosen tokens, as finite (token, dim) values in float32."""
        activations = self._activations()
        if layer not in self.layers:
            raise InputError(
                f"The cube's tokens have no layer {layer}, only "
                f"{', '.join(map(str, self.layers))}. Add it with `sbtrace extract --layers`."
            )
        chosen = {"token": rows, "layer": self.layers.index(layer)}
        with undamaged():
            found = activations.isel(chosen, missing_dims="ignore").compute()
        values = np.asarray(found.transpose("token", "dim").data, np.float32)
        if not np.isfinite(values).all():
            prompt = self.tokens["prompt"].values[rows][~np.isfinite(values).all(axis=1)][0]
            raise InputError(
                f"A token of prompt {prompt} has no finite value at layer {layer}. Select the "
                "other prompts, or extract again."
            )
        return values

    def _activations(self) -> xr.Variable:
        found = self.tokens.variables.get(self._variable)
        if found is None or not {"token", "dim"} <= set(found.dims) <= {"token", "layer", "dim"}:
            raise InputError(
                f"The cube's tokens have no `{self._variable}` over (token, layer, dim). Record "
                "them with `sbtrace extract --tokens PARTS --sites SITE`, or choose another "
                "`site=`."
            )
        return found

    def _among(self, parts: Sequence[str]) -> np.ndarray:
        if "part" not in self.tokens.variables:
            raise InputError("The cube's tokens do not say their `part`. Add that coordinate.")
        part = self.tokens.variables["part"]
        kept = np.zeros(len(part), bool)
        for start in range(0, len(part), _SCAN):
            kept[start : start + _SCAN] = np.isin(part[start : start + _SCAN].values, list(parts))
        return kept


def _link(cube: xr.Dataset) -> Link | None:
    if KEY in cube.variables and link_of(cube) is None and "source" in cube.encoding:
        try:  # The cube was opened by xarray itself.
            return link_of(open_store(cube.encoding["source"], checksums=False))
        except InputError:
            return None
    return link_of(cube)


def _locate(cube: xr.Dataset) -> tuple[xr.Dataset, np.ndarray]:
    """Return the tokens of the cube's prompts in its order, and how many each prompt has."""
    link = _link(cube)
    if link is None:
        raise InputError(
            "The cube has no tokens. Record them with `sbtrace extract --tokens assistant`, and "
            "open it with `store.open`. A copy made with `to_zarr` or `to_netcdf` leaves the "
            "tokens behind."
        )
    if link.check:
        link.check()
    originals = link.keys.get_indexer(np.atleast_1d(cube[KEY]).ravel())
    if (originals < 0).any() or cube[KEY].dims not in ((), ("prompt",)):
        raise InputError(
            "The cube was joined from several cubes, and keeps the tokens of only one. Use each "
            "cube alone, or extract all of the prompts together."
        )
    order, stored = _by_prompt(link)
    counts = stored[originals]
    rows = order[_ranges(_offsets(stored)[originals], counts)]
    tokens = _same_layers(link, cube)
    if not np.array_equal(rows, np.arange(tokens.sizes["token"])):
        tokens = tokens.isel(token=rows)
    labels = np.atleast_1d(cube["prompt"]) if "prompt" in cube.variables else np.arange(len(counts))
    return tokens.assign_coords(prompt=("token", np.repeat(labels, counts))), counts


def _by_prompt(link: Link) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts a group's tokens by prompt, and how many each prompt has."""
    group = link.group.variables
    if "prompt" not in group or group["prompt"].dims != ("token",) or not link.labels.is_unique:
        raise InputError(
            "The tokens do not say which prompt each belongs to. Give them a `prompt` coordinate "
            "along `token`, and give each of the cube's prompts a different label."
        )
    with undamaged():
        owners = link.labels.get_indexer(group["prompt"].to_numpy())
        within = group["index"].to_numpy() if "index" in group else np.arange(len(owners))
    if strays := (owners < 0).sum():
        raise InputError(
            f"{strays} tokens have a `prompt` that is not among the cube's labels. Give the cube "
            "and its tokens the same labels, and only tokens of the cube's prompts."
        )
    return np.lexsort((within, owners)), np.bincount(owners, minlength=len(link.labels))


def _same_layers(link: Link, cube: xr.Dataset) -> xr.Dataset:
    """Apply any selection of the cube's layers to the group."""
    group, layers = link.group, layers_in(cube)
    if "dim" not in group.dims:
        return group
    if "layer" not in group.coords:
        count = group.sizes.get("layer", 1)
        numbers = link.layers if len(link.layers) == count else list(range(count))
        group = group.assign_coords(layer=numbers if "layer" in group.dims else numbers[0])
    resized = link.width is not None and cube.sizes.get("dim", link.width) != link.width
    if resized or (link.layers and not set(layers) <= set(link.layers)):
        raise InputError(
            "The cube's layers or dimensions are no longer those of its tokens. Select only "
            "prompts and layers, or pair the two again with `store.with_tokens`."
        )
    if not (link.layers and layers) or layers == link.layers or "layer" not in group.dims:
        return group
    return group.sel(layer=[layer for layer in layers if layer in layers_in(group)])


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Join the ranges of `counts[i]` numbers from `starts[i]`."""
    return np.repeat(starts - _offsets(counts)[:-1], counts) + np.arange(counts.sum())
