"""Keep one grader to a cube, and point out the replies that it could not read."""

import logging
from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from store import InputError
from store.disk import ledger
from store.disk.folder import Address, Folder
from store.table import column

log = logging.getLogger("sbtrace")

_MANY = 0.1  # of the replies under one condition


def refuse_other_grader(out: Address, settings: Mapping[str, Any]) -> None:
    """Refuse to resume a cube of the same prompts whose replies another grader has graded."""
    folder = Folder(out)
    found = ledger.read_manifest(folder).get("settings", {})
    same_prompts = found.get("prompts_digest") == settings["prompts_digest"]
    if same_prompts and found.get("grader") != settings.get("grader"):
        earlier = "the rules of an earlier sbtrace, which misread replies that show their working"
        theirs = f"the grader “{found['grader']}”" if "grader" in found else earlier
        raise InputError(
            f"The replies in {folder.name} were graded by {theirs}. This run would use the grader "
            f"“{settings.get('grader')}”, and one cube never mixes two. Choose another --out, or "
            "pass --overwrite to replace it. A finished cube can still be analysed by its path."
        )


def warn_of_unreadable(cube: xr.Dataset) -> None:
    """Warn if no answer could be read from many of the replies under some condition."""
    if "grader" not in cube.attrs:
        return
    graded = column(cube, "graded")
    unreadable = pd.Series(~column(cube, "answered")[graded])
    if (unreadable.groupby(column(cube, "condition", "")[graded]).mean() > _MANY).any():
        log.warning(
            "No answer could be read from %d of %d replies. They are counted apart from wrong "
            "answers. Look at `response` where `answered` is false: if the replies were cut off, "
            "raise --max-new-tokens, and if they have a format of their own, pass --grader.",
            unreadable.sum(),
            len(unreadable),
        )
