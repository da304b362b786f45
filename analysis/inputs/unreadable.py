"""Find the replies that were cut short or cannot be read, which would pass for wrong answers."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from store.table import column, cut_short, graded_replies

log = logging.getLogger("sbtrace")

# A larger share of one condition's replies than this gets a warning.
MANY = 0.1
# So does a larger difference than this between two conditions' shares of cut replies.
_UNEVEN = 0.05


def unreadable(cube: xr.Dataset) -> np.ndarray:
    """Mark the replies from which no answer can be read, including those that were cut short."""
    unanswered = graded_replies(cube) & ~column(cube, "answered", True).astype(bool)
    return np.asarray(unanswered | cut_short(cube))


def limit_warning(shares: Mapping[str, float], where: str = "") -> str:
    """Say if the limit cut many replies, or cut them unevenly. `shares` is by condition."""
    most, uneven = max(shares.values()), np.ptp(list(shares.values())) > _UNEVEN + 1e-12
    if most <= MANY and not uneven:
        return ""
    listed = ", ".join(f"{share:.0%} under “{name}”" for name, share in shares.items())
    bias = " It cut more under one condition than another, which can bias a drop." if uneven else ""
    return (
        f"The token limit cut replies short{where} ({listed}).{bias} They are left out, and not "
        "counted as wrong, so the result holds only for questions with shorter replies."
    )


def warn_of_grading(cube: xr.Dataset) -> None:
    """Warn if many replies were cut short, or gave no answer that could be read."""
    cut = cut_short(cube)
    flags = pd.DataFrame({"cut": cut, "unreadable": unreadable(cube) & ~cut})
    shares = flags.groupby(column(cube, "condition", ""), sort=False).mean()
    if cut.any() and (warning := limit_warning(shares["cut"].to_dict())):
        log.warning("%s Raise `max_new_tokens=`, with a new `out=`.", warning)
    many = shares["unreadable"][shares["unreadable"] > MANY]
    if len(many):
        log.warning(
            "No answer could be read from %s. Those replies are left out, and not counted as "
            "wrong. If they %shave a format of their own, pass `grader=`.",
            " and ".join(
                f"{share:.0%} of the replies under {name!r}" for name, share in many.items()
            ),
            ""
            if "finished" in cube.variables
            else "were cut off, raise `max_new_tokens=`, and if they ",
        )
