"""Choose the position that an audit reads, and tell which sources show what the model wrote."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.sources import InParts, Source
from store import InputError
from store.axes import NAMED_POSITIONS, position_of
from store.table import column

# What `elicit` and `audit` record when the model reasons, so that one set of replies serves all.
WHEN_THINKING = ("last", "reasoning_mean", "answer_mean")


def audited_position(cube: xr.Dataset, position: str | None) -> str:
    """Check that the cube has `position`, or choose one.

    A model that reasons has not yet worked out its answer at the prompt's last token. So its
    reasoning is read by default, if that was recorded. Nor do sampled variants or forced rows
    differ from others there, so with those the reply is read.
    """
    have = cube["position"].values
    is_sampled = "variants sampled" in cube.attrs.get("decoding", "")
    if position is None and cube.attrs.get("think") and "reasoning_mean" in have:
        return "reasoning_mean"
    if (
        position is None
        and "response_mean" in have
        and (is_sampled or cubes.forced_rows(cube).any())
    ):
        return "response_mean"
    return cubes.position_in(cube, position)


def with_values(cube: xr.Dataset, sources: list[Source]) -> np.ndarray:
    """Mark the prompts in which every source has something to read. A reply may lack reasoning."""
    found = np.ones(cube.sizes["prompt"], bool)
    for source in sources:
        found &= source.has(cube)
        if not found.any():
            raise InputError(
                f"Every reply has {source.lacking}. Choose another --position or other --parts, or "
                "if the replies were cut short, raise --max-new-tokens."
            )
    return found


def reads_reply(source: Source) -> bool:
    """Return whether a source may show the reply's words. Another tool's own position may."""
    if isinstance(source, InParts):
        return not set(source.parts) <= {"system", "user"}
    meaning = position_of(source.name)
    return meaning.reads_response or (meaning.index is None and source.name not in NAMED_POSITIONS)


def earlier_turns_differ(cube: xr.Dataset) -> bool:
    """Return whether one prompt's runs differ before their last reply, as an agent's do.

    Every position then follows words of the model's own, and a forced row does not repeat them.
    """
    messages = pd.Series(column(cube, "messages", ""))
    prompt = [column(cube, name, "") for name in ("item_id", "condition", "options")]
    answered = messages.where(messages.str.contains('"assistant"', regex=False))
    return bool((answered.groupby(prompt).nunique() > 1).any())
