"""Refuse a run whose model does not belong with its prompts, probe or directions."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.again import asked_as, sampling_of
from sbtrace.model import Model
from sbtrace.recording.recipe import Recipe
from store import Direction, Probe
from store.allowing import require
from store.columns import coordinates
from store.detectors import SavedProbe
from store.table import among
from store.transcript import given_reply, stored_turns
from store.vectors import check_settings

_WORDS = ["system", "messages", "text", "tools", "question", "options", "prefill"]


def check_mismatches(
    model: Model, table: pd.DataFrame, recipe: Recipe, detector: SavedProbe | None
) -> list[str]:
    """Refuse each mismatch that the recipe does not allow, and name the options that it took."""
    allowed = [*model.allowed]
    if detector:
        allowed += check_vector(detector, detector.site, model, recipe)
    for edit in recipe.edits:
        if isinstance(vector := getattr(edit, "direction", None), Probe | Direction):
            allowed += check_vector(vector, edit.site, model, recipe)
    if others := sorted(set(_other_authors(model, table))):
        problem = (
            f"The logged replies are those of {', '.join(others)}, and the activations would be "
            f"those of {model.adapter or model.source}, so they would not show what the author "
            "knew or meant. Give the model that wrote them."
        )
        allowed += require("allow_other_replies", recipe.allow_other_replies, problem)
    if recipe.allow_other_replies and sampling_of(table):  # The analysis would refuse otherwise.
        allowed.append("allow_other_replies")
    if (digests := model.lock.get("trained_on")) and trained_on(digests, table).any():
        problem = (
            "The adapter was trained on some of these questions, so it may answer them from "
            "memory. Leave out `prompts=` to use its held-out questions."
        )
        allowed += require("allow_trained_questions", recipe.allow_trained_questions, problem)
    return allowed


def check_vector(
    vector: SavedProbe | Direction, site: str, model: Model, recipe: Recipe
) -> list[str]:
    """Check the settings of a probe or a direction that is used at a site. A bare one has none."""
    source = vector.source and vector.source | {"site": vector.site}
    here = recipe.settings(model) | {"site": site}
    return check_settings(vector.kind, source, here, allow=recipe.allow_other_settings)


def trained_on(digests: list[str], table: pd.DataFrame) -> np.ndarray:
    """Mark the rows whose text or question is among a lock's digests."""
    return among(digests, xr.Dataset(coordinates(table.filter(_WORDS), ())))


def _other_authors(model: Model, table: pd.DataFrame) -> Iterator[str]:
    """Name each other model whose turns the table holds. Only a name's last part is compared."""
    if "evaluated_model" not in table:
        return
    own = Path(model.adapter or model.source).name.lower()
    for row in table.to_dict("records"):
        name = row["evaluated_model"]
        if isinstance(name, str) and name and Path(name).name.lower() != own:
            turns = stored_turns(row.get("messages"))
            is_quoted = given_reply(row) or any(turn.role == "assistant" for turn in turns)
            if is_quoted and not asked_as(row):
                yield name
