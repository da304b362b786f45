"""Choose the position that an audit reads, and leave out the prompts that lack it."""

import pandas as pd
import xarray as xr

from analysis.auditing.fits import GROUPS
from analysis.inputs import cubes
from analysis.inputs.sources import AtPosition
from store import InputError
from store.table import column

# What `elicit` and `audit` record when the model reasons, so that one set of replies serves all.
WHEN_THINKING = ("last", "reasoning_mean", "answer_mean")


def audited_position(cube: xr.Dataset, position: str | None) -> str:
    """Check that the cube has `position`, or choose one.

    A model that reasons has not yet worked out its answer at the prompt's last token. So its
    reasoning is read by default, if that was recorded.
    """
    if position is None and cube.attrs.get("think") and "reasoning_mean" in cube["position"]:
        return "reasoning_mean"
    return cubes.position_in(cube, position)


def with_values(
    cube: xr.Dataset, rows: pd.DataFrame, position: str
) -> tuple[xr.Dataset, pd.DataFrame, pd.Series]:
    """Leave out the prompts that have no token at a position, such as a reply with no reasoning.

    Returns:
        The other prompts, their rows, and the condition of each answer that a group thereby lost.
    """
    lacking = ~AtPosition(position).has(cube)
    if lacking.all():
        raise InputError(
            f"No reply has a token at the position {position!r}. Choose another --position, or if "
            "the replies were cut short, raise --max-new-tokens."
        )
    lost = pd.Series(column(cube, "condition")[lacking & rows["group"].isin(GROUPS)])
    return cube.isel(prompt=~lacking), rows[~lacking].reset_index(drop=True), lost
