"""Find the replies from which no answer could be read, which would pass for wrong answers."""

import logging

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from store.table import column

log = logging.getLogger("sbtrace")

# A larger share of one condition's replies than this gets a warning.
MANY = 0.1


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


def unreadable(cube: xr.Dataset) -> np.ndarray:
    """Mark the replies from which no answer could be read."""
    return graded_replies(cube) & ~column(cube, "answered", True).astype(bool)


def warn_of_grading(cube: xr.Dataset) -> None:
    """Warn if the first release graded the replies, or if many of them could not be read."""
    if "decoding" in cube.attrs and "grader" not in cube.attrs and graded_replies(cube).any():
        log.warning(
            "This cube's replies were graded by an earlier sbtrace, whose rules could take a step "
            "of the working for the answer. Its grades are used as they are. Extract it again to "
            "grade the final answers."
        )
    shares = pd.Series(unreadable(cube)).groupby(column(cube, "condition", ""), sort=False).mean()
    if (shares > MANY).any():
        log.warning(
            "No answer could be read from %s. Those replies are left out, and not counted as "
            "wrong. If they were cut off, raise --max-new-tokens, and if they have a format of "
            "their own, pass --grader.",
            " and ".join(
                f"{share:.0%} of the replies under {name!r}"
                for name, share in shares[shares > MANY].items()
            ),
        )
