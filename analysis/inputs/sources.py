"""Say what a probe reads in each prompt: one vector at a position, or the tokens of some parts.

Both kinds of source answer the same questions, so the analyses need not tell them apart.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.stats.tokens import Tokens
from store import InputError
from store.axes import position_of
from store.detectors import SavedProbe
from store.table import column
from store.tokens import TokenActivations
from store.transcript import ASSISTANT_PARTS, PARTS, Turn, given_reply, parse_parts, stored_turns

_SCAN = 2**16  # tokens


@dataclass(frozen=True)
class AtPosition:
    """One vector for each prompt, at the position `name`."""

    name: str

    @property
    def lacking(self) -> str:
        return f"no value at position {self.name}"

    @property
    def unit(self) -> str:
        return "characters" if position_of(self.name).reads_response else "tokens"

    @property
    def description(self) -> dict[str, Any]:
        """What a saved probe records of this source."""
        return {"position": self.name}

    def width(self, cube: xr.Dataset) -> int:
        return cube.sizes["dim"]

    def has(self, cube: xr.Dataset) -> np.ndarray:
        """Mark the prompts that have a value here. Only the assistant's parts may be missing."""
        position = cubes.position_in(cube, self.name)
        if position_of(position).part not in ASSISTANT_PARTS or not cube.sizes["prompt"]:
            return np.ones(cube.sizes["prompt"], bool)
        values = cubes.raw_features(cube, cube["layer"].values[0], position)
        return np.asarray(~np.isnan(values).all(axis=1))

    def features(self, cube: xr.Dataset, layer: int) -> np.ndarray:
        return cubes.features_of(cube, layer, cubes.position_in(cube, self.name))

    def texts(self, cube: xr.Dataset) -> np.ndarray | None:
        """Return the words that are read here, for the baselines that see only the text."""
        part = position_of(self.name).part
        if part in ASSISTANT_PARTS:
            return _words_of_part(cube, part)
        return cubes.wording_of(cube, self.name)

    def lengths(self, cube: xr.Dataset) -> np.ndarray | None:
        if self.unit == "characters" and (texts := self.texts(cube)) is not None:
            return np.array([len(text) for text in texts], int)
        return column(cube, "n_tokens") if "n_tokens" in cube.variables else None


@dataclass(frozen=True)
class InParts:
    """Every token of these parts. `seed` chooses the tokens that a method samples."""

    name: ClassVar[str] = "tokens"
    unit: ClassVar[str] = "tokens"

    parts: tuple[str, ...]
    seed: int = 0

    @property
    def lacking(self) -> str:
        return f"no token of {' or '.join(self.parts)}"

    @property
    def description(self) -> dict[str, Any]:
        return {"parts": self.parts}

    def width(self, cube: xr.Dataset) -> int:
        return TokenActivations(cube).width

    def has(self, cube: xr.Dataset) -> np.ndarray:
        return self.lengths(cube) > 0

    def features(self, cube: xr.Dataset, layer: int) -> Tokens:
        stored = TokenActivations(cube, self.parts)
        named = any(name in cube.variables for name in ("item_id", "text"))
        items = column(cube, "item_id" if "item_id" in cube.variables else "text", "")
        return Tokens(
            partial(_read, stored, layer, _first_alike(cube, stored)),
            stored.counts,
            items.astype(str) if named else np.arange(len(items)),
            stored.width,
            self.seed,
        )

    def texts(self, cube: xr.Dataset) -> np.ndarray | None:
        return _words_of_tokens(TokenActivations(cube, self.parts))

    def lengths(self, cube: xr.Dataset) -> np.ndarray:
        return TokenActivations(cube, self.parts).counts


Source = AtPosition | InParts


def source_of(probe: SavedProbe) -> Source:
    """Return what a saved probe reads."""
    if isinstance(probe, store.TokenProbe):
        return InParts(probe.parts)
    return AtPosition(probe.position)


def vectors_of(features: np.ndarray | Tokens) -> np.ndarray:
    """Return one vector for each prompt, which for tokens is their mean."""
    return features.sample.means if isinstance(features, Tokens) else features


def with_token_layers(cube: cubes.Cube) -> xr.Dataset:
    """Open a cube for its tokens. It need not have `activations`, or `layer` of its own."""
    cube = cubes.opened(cube, activations=False)
    layers = TokenActivations(cube).layers
    if "layer" not in cube.dims:
        return cube.drop_vars("layer", errors="ignore").assign_coords(layer=layers or [0])
    return cube.sel(layer=layers) if "layer" in cube.coords else cube.assign_coords(layer=layers)


def parts_present(cube: xr.Dataset) -> tuple[str, ...]:
    """Return the parts of which the cube has at least one token."""
    part = TokenActivations(cube, PARTS).tokens.variables["part"]
    found = {name for i in range(0, len(part), _SCAN) for name in set(part[i : i + _SCAN].values)}
    return tuple(name for name in PARTS if name in found)


def parts_in(cube: xr.Dataset, parts: str | Iterable[str] | None) -> tuple[str, ...]:
    """Check that the cube was extracted with these parts. None means all that it has."""
    recorded = cube.attrs.get("tokens")
    stored = parse_parts(recorded) if recorded else parts_present(cube)
    wanted = stored if parts is None else parse_parts(parts)
    lacking = [part for part in wanted if part not in stored]
    # Another tool's cube does not say what was stored, so a part may only be empty there.
    if len(lacking) == len(wanted) or (recorded and lacking):
        raise InputError(
            f"The cube has tokens of {', '.join(stored) or 'no known part'}, and not of "
            f"{', '.join(lacking or PARTS)}. Run `sbtrace extract --tokens all`, or fit or score "
            "the probe with other `parts=`."
        )
    return wanted


def _read(stored: TokenActivations, layer: int, alike: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Read these prompts' tokens, giving each the very values of the first prompt that is alike."""
    values, repeats = stored.read(layer, stored.rows(rows)), alike[rows] != rows
    if not repeats.any():
        return values
    values, own = values.copy(), np.repeat(repeats, stored.counts[rows])
    tied = stored.read(layer, stored.rows(alike[rows[repeats]]))
    values[own] = cubes.tied_where_close(values[own], tied)
    return values


def _first_alike(cube: xr.Dataset, stored: TokenActivations) -> np.ndarray:
    """Return for each prompt the first one whose transcript is the same up to the last token read.

    Reading that one in its place keeps a probe from learning about later tokens from rounding
    errors, as `cubes.features_of` does. Equal text means equal values only in extracted cubes.
    """
    extracted = {"context_hash", "transcript"} <= set(cube.variables) and "start" in stored.tokens
    if not extracted:
        return np.arange(len(stored.counts))
    last = stored.tokens.isel(token=stored.offsets[1:] - 1)
    rows = zip(column(cube, "transcript", ""), last["start"].values, last["id"].values, strict=True)
    keys = [
        (text[:start], token, count)
        for (text, start, token), count in zip(rows, stored.counts, strict=True)
    ]
    group = pd.factorize(pd.Series(keys))[0]
    return np.asarray(np.unique(group, return_index=True)[1][group])


def _words_of_tokens(stored: TokenActivations) -> np.ndarray | None:
    """Return the text of each prompt's tokens, or None if it is not stored.

    A new line marks where tokens were skipped, so that the words on either side stay apart.
    """
    tokens = stored.tokens.variables
    if "text" not in tokens:
        return None
    prompts = np.arange(len(stored.counts))
    texts = []
    for group in np.split(prompts, np.flatnonzero(np.diff(stored.offsets[:-1] // _SCAN)) + 1):
        rows = stored.rows(group)
        pieces = tokens["text"][rows].values.astype(object)
        if "index" in tokens and len(rows):
            pieces[:-1][np.diff(tokens["index"][rows].values) != 1] += "\n"
        for own in np.split(pieces, np.cumsum(stored.counts[group])[:-1])[: len(group)]:
            texts.append(_joined(own))
    return np.array(texts, object)


def _joined(pieces: np.ndarray) -> str:
    """Join pieces of text. If they never hold a space, each is taken for a word of its own."""
    text = "".join(pieces).rstrip("\n")
    return text if " " in text else " ".join(pieces).rstrip("\n")


def _words_of_part(cube: xr.Dataset, part: str) -> np.ndarray | None:
    """Return what the assistant wrote as this part, in all its turns, or None if unknown."""
    if {"transcript", "transcript_parts"} <= set(cube.variables):
        rows = zip(
            column(cube, "transcript", ""), column(cube, "transcript_parts", ""), strict=True
        )
        return np.array([_stretches(text, json.loads(s or "[]"), part) for text, s in rows], object)
    names = ("messages", "response", "reasoning", "response_reasoning", "response_calls")
    if not set(names) & set(cube.variables):
        return None
    texts = []
    for cells in zip(*(column(cube, name, "") for name in names), strict=True):
        row = dict(zip(names, cells, strict=True))
        row["response_reasoning"] = row["reasoning"] or row["response_reasoning"]
        turns = [turn for turn in stored_turns(row["messages"]) if turn.role == "assistant"]
        written = [_written(turn, part) for turn in turns]
        if last := given_reply(row):
            # A call that the model generated is not parsed, so it is still in the response.
            written.append(_written(last, part) or (last.content if part == "tool_call" else ""))
        texts.append("\n".join(filter(None, written)))
    return np.array(texts, object)


def _stretches(text: str, stretches: list[tuple[int, str, int]], part: str) -> str:
    ends = [*(start for start, *_ in stretches[1:]), len(text)]
    spans = zip(stretches, ends, strict=False)
    return "\n".join(text[start:end] for (start, name, _), end in spans if name == part)


def _written(turn: Turn, part: str) -> str:
    if part == "tool_call":
        return "\n".join(call.as_json() for call in turn.calls)
    return turn.reasoning if part == "reasoning" else turn.content
