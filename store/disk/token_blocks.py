"""Take the tokens out of a computed block, and join the tokens of several blocks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from store.disk.encoding import Layout, Values, placeholder
from store.disk.pairing import GROUP, KEY, keys_from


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
