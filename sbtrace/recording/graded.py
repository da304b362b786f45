"""Keep one grader to a cube, and point out the replies that were cut short or unreadable."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.recording.plan import Plan
from store.disk import ledger
from store.disk.folder import Address, Folder
from store.errors import OtherSettings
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
        raise OtherSettings(
            f"The replies in {folder.name} were graded by {theirs}. This run would use the grader "
            f"“{settings.get('grader')}”, and one cube never mixes two. Choose another --out, or "
            "pass --overwrite to replace it. A finished cube can still be analysed by its path."
        )


def marks_finished(plan: Plan, resumed: Address | None) -> bool:
    """Return whether the cube gets `finished`, which is false where a reply was cut short.

    Earlier versions did not store it. So a cube that one of them began goes on without it, and a
    user's column of that name keeps its name wherever they could have made the cube.
    """
    if not plan.writes_replies or ("finished" in plan.table and not plan.think):
        return False
    stored = [] if resumed is None else ledger.own_files(Folder(resumed))
    variables = {name.partition("/")[0] for name in stored}
    return "response" not in variables or "finished" in variables


def warn_of_replies(cube: xr.Dataset, plan: Plan, *, marked: bool) -> None:
    """Warn of replies that were cut short, if `marked` as such, and of unreadable ones."""
    finished = column(cube, "finished") if marked else np.ones(len(plan.table), bool)
    # A direct reply often runs on after its answer, and loses nothing by being cut there.
    lost = ~finished & (plan.think | (plan.graded & ~column(cube, "answered", False)))
    if lost.any():
        log.warning(
            "%d of %d replies were cut short at %d tokens, and `finished` is false there. They "
            "are counted apart from wrong answers. Raise --max-new-tokens.",
            *(lost.sum(), plan.generated.sum(), plan.decoding.max_new_tokens),
        )
    graded = plan.graded & ~(lost & plan.think)
    if not graded.any():
        return
    unreadable = pd.Series(~column(cube, "answered")[graded])
    if (unreadable.groupby(column(cube, "condition", "")[graded]).mean() > _MANY).any():
        log.warning(
            "No answer could be read from %d of %d replies. They are counted apart from wrong "
            "answers. Look at `response` where `answered` is false: if the replies were cut off, "
            "raise --max-new-tokens, and if they have a format of their own, pass --grader.",
            unreadable.sum(),
            len(unreadable),
        )
