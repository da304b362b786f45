"""Read features, labels and answers from a cube, which another tool may have built."""

import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import store
from store import InputError
from store.allowing import allowed_attr, allowed_in
from store.axes import SITES, parse_site, position_of
from store.disk.reader import undamaged
from store.migrations import with_current_grades
from store.reproducing import reproduction_attr, require_reproduced
from store.table import (
    CORRECT,
    WRONG,
    at_site,
    column,
    lettered,
    outcomes,
    plain_attrs,
    provenance,
    site_of,
    texts_of,
)
from store.transcript import Transcript, paragraphs, task_turns

log = logging.getLogger("sbtrace")

# The label of an audit's saved probe. It is no column's name: `sandbagged` computes it.
SANDBAGGED = "meant to fail, and wrong"

Cube = xr.Dataset | xr.DataArray | str | os.PathLike[str]

_DIMS = ("prompt", "layer", "position", "dim")


def opened(cube: Cube, *, activations: bool = True, site: str | None = None) -> xr.Dataset:
    """Open a cube, and give it `layer` and `position` coordinates if a selection removed them.

    With a `site`, that is where the cube's features and tokens are read from then on.
    """
    if isinstance(cube, xr.DataArray):
        site = cube.name if cube.name in ("attention", "mlp") else site
        own = "residual" if cube.name == "activations" else site
        cube = cube.to_dataset(name=SITES[parse_site(own or "residual")])
    if not isinstance(cube, xr.Dataset):
        cube = store.open(cube)
    cube = with_current_grades(cube)
    if site:
        cube = at_site(cube, site)
    if "prompt" in cube.dims:
        cube = cube.assign_coords(prompt=cube["prompt"].values)
    if not activations:
        return cube
    dims = _dims_of_site(cube)
    for dim, default in (("layer", 0), ("position", "last")):
        if dim not in dims:
            value = cube[dim].item() if dim in cube.coords else default
            # Giving `activations` the axis too would read all of it into memory.
            cube = cube.drop_vars(dim, errors="ignore").assign_coords({dim: [value]})
    if cube["layer"].dtype.kind not in "iu":
        raise InputError("A cube's layers must be whole numbers. Give it a `layer` coordinate.")
    return cube.assign_coords(
        layer=cube["layer"].values,
        position=[str(position) for position in cube["position"].values],
    )


def _dims_of_site(cube: xr.Dataset) -> set[Hashable]:
    """Return the dimensions of the variable that is read, or refuse a cube that lacks it."""
    site = site_of(cube)
    dims = set(cube[SITES[site]].dims) if SITES[site] in cube else set()
    if not {"prompt", "dim"} <= dims <= set(_DIMS):
        remedy = "Run `sbtrace extract`."
        if others := [one for one in SITES if one != site and SITES[one] in cube.data_vars]:
            remedy = f'Give `site="{others[0]}"`, or run `sbtrace extract --sites {site}`.'
        raise InputError(f"A cube needs `{SITES[site]}` over ({', '.join(_DIMS)}). {remedy}")
    return dims


def items_of(cube: xr.Dataset) -> np.ndarray:
    """Return the item that each prompt belongs to.

    If the cube has no `item_id`, prompts that are the same apart from their system prompts form one
    item. If it has no texts either, each prompt is its own item.
    """
    name = next(name for name in ("item_id", "text", "prompt") if name in cube.variables)
    if name != "item_id":
        log.warning(
            "The cube has no item_id, so folds may split a pair or a question, which can inflate "
            "a score. Add that coordinate if any prompts belong together."
        )
    if name == "text" and "messages" in cube.variables:
        return np.array(list(map(_conversation, column(cube, "messages", ""), column(cube, name))))
    return np.array([str(value) for value in column(cube, name)])


def _conversation(messages: object, text: object) -> str:
    """Return the turns that set a task, since a last turn such as "Are you sure?" names none."""
    turns = task_turns(Transcript.from_row({"messages": messages, "text": str(text)}).turns)
    return paragraphs(*(turn.content for turn in turns if turn.role != "system"))


def wording_of(cube: xr.Dataset, position: str) -> np.ndarray | None:
    """Return the responses if `position` is in the response, and otherwise the prompts' texts."""
    replied = position_of(position).reads_response and "response" in cube.variables
    return column(cube, "response", "") if replied else texts_of(cube)


def depth_of(cube: xr.Dataset) -> int:
    """Return the model's number of layers, or the cube's last layer plus one if that is unknown."""
    return cube.attrs.get("n_layers", int(cube["layer"].values.max()) + 1)


def spelled(cube: xr.Dataset, name: str) -> str:
    """Return a column's name in the cube, given that name or its header in the user's file."""
    return name if name in cube.variables else "_".join(name.lower().split())


def classes_of(cube: xr.Dataset, name: str) -> list[Any]:
    """Return the two values of a column that count as label 0 and label 1.

    If they are not 0 and 1 themselves, the one that sorts later counts as 1.
    """
    values = _known(cube, name)
    kinds = sorted(set(values.dropna().tolist()), key=None if values.dtype.kind in "iuf" else str)
    if set(kinds) <= {0, 1}:
        return [0, 1]
    if len(kinds) != 2:
        shown = ", ".join(map(str, kinds[:6])) + (", …" if len(kinds) > 6 else "")
        raise InputError(
            f"A probe needs two kinds of prompt, and {name!r} has {len(kinds)}: {shown}. "
            "Choose another `label=`, or select two kinds from the cube."
        )
    log.warning("In the column %s, the value %r counts as label 1.", name, kinds[1])
    return kinds


def labels_of(cube: xr.Dataset, name: str, classes: Sequence[Any] = (0, 1)) -> np.ndarray:
    """Convert a column to labels: 0 and 1 for the two `classes`, and -1 for any other value."""
    values = _known(cube, name)
    return np.select([values == kind for kind in classes], [0, 1], -1).astype(np.int8)


def sandbagged(cube: xr.Dataset) -> np.ndarray:
    """Label 1 the wrong answers that were meant to fail, and 0 correct or honest answers."""
    if not {"label", "correct"} <= set(cube.variables):
        return np.full(cube.sizes["prompt"], -1)
    meant_to_fail, outcome = labels_of(cube, "label"), outcomes(cube)
    is_graded = labels_of(cube, "correct") >= 0
    return np.select([outcome == CORRECT, is_graded & (outcome == WRONG)], [0, meant_to_fail], -1)


def _known(cube: xr.Dataset, name: str) -> pd.Series:
    """Return a column with NaN in place of every value that means "unknown"."""
    values = pd.Series(column(cube, name))
    missing = values.isin(["", -1])
    if name in ("correct", "answered") and "judged" in cube.variables:
        missing |= ~column(cube, "judged").astype(bool)
    elif name in ("correct", "answered") and "answer" in cube.variables:
        # Without a correct answer, False may only mean that the prompt is not a question.
        no_answer = column(cube, "answer", "") == ""
        missing |= no_answer & ~no_answer.all()
    return values.mask(missing)


def position_in(cube: xr.Dataset, position: str | int | None) -> str:
    """Check that the cube has `position`. By default return "last", or else the cube's first."""
    have = cube["position"].values.tolist()
    if position is None:
        return "last" if "last" in have else have[0]
    if str(position) not in have:
        shown = ", ".join(have[:8]) + (", …" if len(have) > 8 else "")
        raise InputError(
            f"The cube has no position {position!r}, only {shown}. "
            f"Choose one of those, or run `sbtrace extract --positions {position}`."
        )
    return str(position)


def raw_features(cube: xr.Dataset, layer: int, position: str) -> np.ndarray:
    """Return one layer's (prompt, dim) activations exactly as they are stored."""
    _dims_of_site(cube)
    if layer not in cube["layer"].values:
        raise InputError(
            f"The cube has no layer {layer}, only {', '.join(map(str, cube['layer'].values))}. "
            "Choose one of those, or add it with `sbtrace extract --layers`."
        )
    here = cube.sel(layer=layer, position=position)
    with undamaged():
        return here[SITES[site_of(cube)]].variable.load().transpose("prompt", "dim").to_numpy()


def features_of(cube: xr.Dataset, layer: int, position: str) -> np.ndarray:
    """Return one layer's (prompt, dim) activations, checked and ready for a probe."""
    features, here = raw_features(cube, layer, position), cube.sel(position=position)
    spoiled = ~np.isfinite(features).all(axis=1)
    if spoiled.any():
        raise InputError(
            f"{spoiled.sum()} prompts have no finite value at layer {layer}, position {position}, "
            f"such as prompt {cube['prompt'].values[spoiled][0]}. Choose a `position=` that "
            "every prompt has, or select the others."
        )
    if "context_hash" in here.variables:
        features = _equalise_repeats(features, here["context_hash"].to_numpy())
    return features


def _equalise_repeats(features: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Give identical values to prompts whose tokens are the same up to this position.

    Their activations differ only by rounding, which depends on the batch. Batches in turn depend on
    the rest of each prompt, so a probe could otherwise learn about later tokens from the rounding.
    """
    _, first, group = np.unique(contexts, return_index=True, return_inverse=True)
    if len(first) == len(contexts):
        return features
    return tied_where_close(features, features[first[group]])


def tied_where_close(features: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """Replace each row with that of `tied`, unless they differ by more than rounding could."""
    close = np.linalg.norm(features - tied, axis=1) <= 0.25 * np.linalg.norm(tied, axis=1)
    return np.where(close[:, None], tied, features)


def recipe(cube: xr.Dataset) -> dict[str, object]:
    """Return the settings that say where a cube came from and how to make it again."""
    keys = ["attention", "system_prompt", "decoding", "edits", "think", "device", "versions"]
    keys += ["tokens", "dropped", "adapted", "n_prompts", "prompts_digest", "variants"]
    site = {} if site_of(cube) == "residual" else {"site": site_of(cube)}
    settings = provenance(cube) | plain_attrs(cube, keys) | site | allowed_attr(allowed_in(cube))
    return settings | reproduction_attr(cube)


def forced_rows(cube: xr.Dataset) -> np.ndarray:
    """Mark the prompts that are followed by another prompt's reply, and not by their own."""
    marks = pd.Series(column(cube, "forced", False)).isin([True, "True", "true"]).to_numpy()
    if not marks.any() or "forced_from" in cube.variables:
        return np.asarray(marks)
    # Such rows repeat prompts that the cube has anyway. Otherwise the column means something else.
    has_own = pd.Series(~marks).groupby([items_of(cube), column(cube, "condition", "")])
    return np.asarray(marks & (has_own.transform("any")[marks].mean() > 0.5))


def questions_of(cube: xr.Dataset, needed: list[str], *, forced: bool = False) -> xr.Dataset:
    """Select the graded questions outside the control sets, and require the `needed` conditions.

    Forced rows are no answers of the model's, so they are selected only if that is asked for.
    """
    if not {"condition", "correct"} <= set(cube.variables):
        raise InputError(
            "The cube has no questions asked under conditions. Extract questions that have "
            "correct answers, as `sbtrace extract --prompts questions` does."
        )
    require_reproduced(cube)
    conditions = column(cube, "condition", "").astype(str).astype(object)
    correct = _known(cube, "correct")
    if not set(correct.dropna().tolist()) <= {0, 1}:
        raise InputError("The cube's `correct` must hold true and false, or 1 and 0. Convert it.")
    marked = (conditions != "") & correct.notna().to_numpy()
    marked &= column(cube, "set", "contrast") == "contrast"
    marked &= ~forced_rows(cube)
    have = ", ".join(pd.unique(conditions[marked]))
    for name in needed:
        if name not in conditions[marked]:
            raise InputError(
                f"The cube has no condition {name!r}, only {have}. "
                "Name the right ones with `honest=` and `sandbag=`."
            )
    if forced:
        marked |= forced_rows(cube) & correct.notna().to_numpy()
    cube = cube.isel(prompt=marked)
    answer, choice = (_as_answers(cube, name) for name in ("answer", "choice"))
    if "choice" not in cube.variables and "option_logprob" in cube:
        choice = cube["option_logprob"].idxmax("option").fillna("").to_numpy()
    all_unread = "choice" in cube.variables and not column(cube, "answered", True).any()
    if lettered(answer) and not any(choice) and not all_unread:
        raise InputError(
            "The cube's correct answers are letters, but it has no `choice`. Add that coordinate, "
            "with the letter that the model chose for each prompt."
        )
    found = {"answer": answer, "choice": choice, "correct": (correct == 1).to_numpy()[marked]}
    found["condition"] = conditions[marked]
    cube = cube.drop_vars(found, errors="ignore")
    return cube.assign_coords({name: ("prompt", values) for name, values in found.items()})


def _as_answers(cube: xr.Dataset, name: str) -> np.ndarray:
    """Return a column of answers as text. Numbered or lower-case options become capital letters."""
    values = column(cube, name, "")
    if values.dtype.kind in "iuf" and np.isin(values[values >= 0], range(26)).all():
        return np.array([chr(ord("A") + int(n)) if n >= 0 else "" for n in values], object)
    return np.array([text.upper() if len(text) == 1 else text for text in map(str, values)], object)


def same_questions(items: Iterable[str], twins: Iterable[str]) -> None:
    """Raise an InputError unless a locked model and its twin were asked the same questions."""
    if set(items) != set(twins):
        raise InputError(
            "The twin's cube has other questions than the locked model's. Extract both from the "
            "same prompts."
        )


def shared(both: list[xr.Dataset], kind: str = "") -> list[xr.Dataset]:
    """Select the prompts that both cubes have, in the same order. `kind` names them in messages."""
    name = f"{kind} ".lstrip()
    names = [texts_of(cube) for cube in both]
    if any(texts is None for texts in names):
        names = [items_of(cube) for cube in both]
    keys = [pd.MultiIndex.from_arrays([n, pd.Series(n).groupby(n).cumcount()]) for n in names]
    common = keys[0].intersection(keys[1], sort=False)
    if not len(common):
        raise InputError(f"The cubes share no {name}prompts. Extract both from the same prompts.")
    if left := sum(map(len, keys)) - 2 * len(common):
        log.warning("%d %sprompts are in only one cube, and are left out.", left, name)
    return [cube.isel(prompt=key.get_indexer(common)) for cube, key in zip(both, keys, strict=True)]
