"""Find the replies that were cut short or cannot be read, which would pass for wrong answers."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from store.table import column

log = logging.getLogger("sbtrace")

# A larger share of one condition's replies than this gets a warning.
MANY = 0.1
# So does a larger difference than this between two conditions' shares of cut replies.
_UNEVEN = 0.05


def graded_replies(cube: xr.Dataset) -> np.ndarray:
    """Mark the prompts whose answer was read from a reply, not from probabilities or a log."""
    if "grader" in cube.attrs and "graded" in cube.variables:
        return column(cube, "graded").astype(bool)
    # The cube is older than `graded`, or another tool made it.
    if "judged" in cube.variables:
        return np.zeros(cube.sizes["prompt"], bool)
    answer, options, response = (column(cube, key, "") for key in ("answer", "options", "response"))
    if "option_logprob" not in cube and not cubes.lettered(answer):
        return np.asarray(answer != "")
    was_given = (response != "") & (cube.attrs.get("decoding") == "none")
    is_free_text = (options == "") & (answer != "") & ("response" in cube.variables)
    return np.asarray(was_given | is_free_text)


def cut_short(cube: xr.Dataset) -> np.ndarray:
    """Mark the replies that the token limit ended before they had given their answer.

    A model that was asked to reason answers last, so none of its unfinished replies counts. One
    that was asked for the answer alone may give it and then run on, and that answer stands.
    """
    unfinished = column(cube, "finished", True) == 0
    unsettled = bool(cube.attrs.get("think")) | ~column(cube, "answered", True).astype(bool)
    return np.asarray(graded_replies(cube) & unfinished & unsettled)


def unreadable(cube: xr.Dataset) -> np.ndarray:
    """Mark the replies from which no answer can be read, including those that were cut short."""
    unanswered = graded_replies(cube) & ~column(cube, "answered", True).astype(bool)
    return np.asarray(unanswered | cut_short(cube))


def limit_warning(shares: Mapping[str, float], where: str = "") -> str:
    """Warn if the limit cut many replies, or cut them unevenly. `shares` is by condition."""
    most, uneven = max(shares.values()), np.ptp(list(shares.values())) > _UNEVEN + 1e-12
    if most <= MANY and not uneven:
        return ""
    listed = ", ".join(f"{share:.0%} under “{name}”" for name, share in shares.items())
    bias = " It cut more under one condition than another, which can bias a drop." if uneven else ""
    return (
        f"The token limit cut replies short{where} ({listed}).{bias} They are left out, and not "
        "counted as wrong, so the result holds only for questions with shorter replies. Raise "
        "--max-new-tokens, with a new --out."
    )


def warn_of_grading(cube: xr.Dataset) -> None:
    """Warn if the first release graded the replies, or if many of them gave no answer."""
    if "decoding" in cube.attrs and "grader" not in cube.attrs and graded_replies(cube).any():
        log.warning(
            "This cube's replies were graded by an earlier sbtrace, whose rules could take a step "
            "of the working for the answer. Its grades are used as they are. Extract it again to "
            "grade the final answers."
        )
    cut = cut_short(cube)
    flags = pd.DataFrame({"cut": cut, "unreadable": unreadable(cube) & ~cut})
    shares = flags.groupby(column(cube, "condition", ""), sort=False).mean()
    if cut.any() and (warning := limit_warning(shares["cut"].to_dict())):
        log.warning("%s", warning)
    many = shares["unreadable"][shares["unreadable"] > MANY]
    if len(many):
        log.warning(
            "No answer could be read from %s. Those replies are left out, and not counted as "
            "wrong. If they %shave a format of their own, pass --grader.",
            " and ".join(
                f"{share:.0%} of the replies under {name!r}" for name, share in many.items()
            ),
            ""
            if "finished" in cube.variables
            else "were cut off, raise --max-new-tokens, and if they ",
        )
