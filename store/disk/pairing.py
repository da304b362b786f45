"""Tie each prompt of a cube to its tokens, in a way that survives any selection of prompts.

Prompt labels will not do, since they can be reassigned and every cube numbers them from 0. So a
cube with tokens has the coordinate `tokens_key`, a digest that stays with its prompt, and that
coordinate's encoding holds a `Link` to the group. xarray leaves the link out of what it exports.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from store.errors import InputError

GROUP = "tokens"
KEY = "tokens_key"


@dataclass(frozen=True, eq=False)
class Link:
    """A whole `tokens` group, and the cube as it was when the two were put together.

    Attributes:
        group: The tokens of every prompt.
        keys: Each prompt's `tokens_key`.
        labels: The value of each prompt in the group's `prompt`.
        layers: The cube's layers, by which a later selection of layers is recognised.
        width: The size of the cube's `dim`, if it has one.
        check: Raises an InputError if the group's files are no longer those that were opened.
    """

    group: xr.Dataset
    keys: pd.Index
    labels: pd.Index
    layers: list[Any]
    width: int | None
    check: Callable[[], None] | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Link":
        return self  # xarray copies encodings freely, and the group may be large.

    def __repr__(self) -> str:
        return f"<link to {self.group.sizes.get('token', 0)} tokens>"


def keys_from(contents: Iterable[str]) -> np.ndarray:
    """Digest each text into 52 bits, which stay exact if xarray turns them into floats."""
    digests = (hashlib.sha256(text.encode("utf-8", "surrogatepass")) for text in contents)
    return np.array([int(digest.hexdigest()[:13], 16) for digest in digests], np.int64)


def layers_in(cube: xr.Dataset) -> list[Any]:
    return np.atleast_1d(cube["layer"]).tolist() if "layer" in cube.coords else []


def linked(
    cube: xr.Dataset,
    group: xr.Dataset,
    *,
    salt: str | None = None,
    check: Callable[[], None] | None = None,
) -> xr.Dataset:
    """Return the cube linked to its group. With `salt` it gets new keys in place of any it has."""
    if "prompt" not in cube.dims:
        raise InputError("A cube needs a `prompt` dimension to have tokens.")
    if salt is None:
        keys = cube[KEY].to_numpy()
    else:
        keys = keys_from(f"{salt} {row}" for row in range(cube.sizes["prompt"]))
    labels = pd.Index(cube["prompt"].to_numpy().tolist())
    link = Link(group, pd.Index(keys), labels, layers_in(cube), cube.sizes.get("dim"), check)
    return cube.assign_coords({KEY: xr.Variable("prompt", keys, encoding={GROUP: link})})


def link_of(cube: xr.Dataset) -> Link | None:
    return cube.variables[KEY].encoding.get(GROUP) if KEY in cube.variables else None
