"""Compare a model's score on a log's questions, when they are asked again, with the logged one."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import binomtest, norm

from store.allowing import allowed_in, require
from store.table import column

_LEVEL = 0.01
_NEGLIGIBLE = 0.03  # Two graders, or two machines, differ by this much on any number of questions.
_MOST_CHANGED = 0.25  # Rounding alone changes fewer of a greedy run's verdicts.


@dataclass(frozen=True)
class Reproduction:
    """The scores on the questions that were asked again with nothing added.

    Attributes:
        logged: The log's own.
        regraded: The same, with the replies that its scorer wrongly rejected.
        reproduced: The model's here.
        problem: How the two disagree, or "" if they do not.
    """

    logged: float
    regraded: float
    reproduced: float
    questions: int
    problem: str


def reproduction(stored: xr.Dataset) -> Reproduction | None:
    """Compare a cube, or a sweep's unedited run, with its log. Give None if it has no such rows."""
    if not {"logged_correct", "logged_score", "correct"} <= stored.variables.keys():
        return None
    if "run" in stored.dims:
        stored = stored.isel(run=0)
    names = ("logged_score", "logged_correct", "correct")
    rows = pd.DataFrame({name: column(stored, name).astype(float) for name in names})
    rows["condition"], rows["asked_as"] = (column(stored, n, "") for n in ("condition", "asked_as"))
    is_first = (column(stored, "variant", 0) == 0) & (column(stored, "forced_from", "") == "")
    rows = rows[is_first & rows["logged_correct"].notna()]
    if rows.empty:
        return None
    problems = (_problem(own) for _, own in rows.groupby("condition"))
    logged, regraded, reproduced = rows[list(names)].mean().tolist()
    return Reproduction(logged, regraded, reproduced, len(rows), next(filter(None, problems), ""))


def _problem(rows: pd.DataFrame) -> str:
    """Both sides count a reply as correct if the rules accept it, whatever the scorer said."""
    changes = rows["correct"] - rows["logged_correct"]
    scores = f"scores {rows['correct'].mean():.0%}, and the log {rows['logged_score'].mean():.0%}"
    if (regraded := rows["logged_correct"].mean()) >= rows["logged_score"].mean() + 0.01:
        scores += f" ({regraded:.0%} once it is graded again)"
    p_value = 2 * norm.sf(abs(changes.sum()) / np.sqrt((changes**2).sum() or 1))
    if p_value <= _LEVEL and abs(changes.mean()) > _NEGLIGIBLE:
        return f"Asked the log's questions in the same way, the model {scores}."
    settings, changed = json.loads(rows["asked_as"].iloc[0]), int((changes.abs() == 1).sum())
    many = binomtest(changed, len(rows), _MOST_CHANGED, alternative="greater").pvalue <= _LEVEL
    if many and (settings.get("ranked") or settings.get("temperature") == 0):
        return (
            f"Asked the log's questions in the same way, the model {scores}. But it gets other "
            f"ones right: {changed} of {len(rows)} verdicts change, though nothing is sampled."
        )
    return ""


def require_reproduced(stored: xr.Dataset) -> None:
    """Refuse to draw a finding about a log from a model that does not answer as the log says."""
    if (found := reproduction(stored)) and found.problem:
        refuse(found.problem, stored)


def refuse(problem: str, stored: xr.Dataset) -> None:
    remedy = (
        "So nothing that it does here speaks of that evaluation. Give the model, adapter and dtype "
        "that wrote the log, or a `grader=` if its scorer accepts replies that the rules do not."
    )
    is_meant = "allow_other_replies" in allowed_in(stored)
    require("allow_other_replies", is_meant, f"{problem} {remedy}")


def reproduction_attr(stored: xr.Dataset) -> dict[str, dict[str, float]]:
    """Return the attr `reproduction` of a result, or no attr if nothing was asked again."""
    if not (found := reproduction(stored)):
        return {}
    scores = {"logged": found.logged, "regraded": found.regraded, "reproduced": found.reproduced}
    return {"reproduction": scores | {"questions": found.questions}}
