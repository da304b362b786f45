"""Warn of the replies in an `elicit` or `audit` result that gave no answer."""

import xarray as xr

from analysis.inputs.unreadable import MANY, limit_warning
from analysis.report.document import NextStep, along, model_command


def warning(result: xr.Dataset) -> str:
    """Warn if many replies were cut short or gave no valid answer, and say how those count."""
    cut = limit_warning((result["cut_short"] / result["replies"]).to_series().to_dict())
    return " ".join(filter(None, [cut, _doubt(result), _unreadable_warning(result)]))


def needs_room(result: xr.Dataset) -> bool:
    """Return whether the token limit cut many replies short, or enough to put a drop in doubt."""
    many = result["cut_short"] > MANY * result["replies"]
    return bool((many | result["drop_in_doubt"]).any())


def any_left_out(result: xr.Dataset) -> bool:
    return bool(result["unreadable"].any() or result["cut_short"].any())


def remedy(result: xr.Dataset, job: str) -> NextStep | None:
    """Return how to get more answers out of `job`, if many replies gave none."""
    longer = model_command(job, result.attrs, "--max-new-tokens", "MORE_TOKENS")
    if needs_room(result):
        return NextStep(
            "Give the model room to finish its replies, and add any --prompts and --conditions "
            "that you used before.",
            longer,
        )
    if (result["unread"].where(result["unreadable"]) > MANY).any():
        return NextStep(
            "Read the replies from which no answer could be read. Give the model room to finish "
            "them if they were cut off, or pass a --grader that knows their format.",
            longer,
        )
    return None


def _doubt(result: xr.Dataset) -> str:
    names = [f"“{name}”" for name, row in along(result, "condition") if row["drop_in_doubt"]]
    if not names:
        return ""
    return (
        f"The finished replies show a drop under {' and '.join(names)}, but it does not count, "
        "because the replies that were cut short could undo it."
    )


def _unreadable_warning(result: xr.Dataset) -> str:
    shares = [
        f"{row['unread'].item():.0%} under “{name}”"
        for name, row in along(result, "condition")
        if row["unread"] > (MANY if row["unreadable"] else 0.25)
    ]
    if not shares:
        return ""
    if result["unreadable"].any():
        return (
            f"No answer could be read from many replies ({', '.join(shares)}). They are left out, "
            "so read some of them: they may be refusals, or in an unusual format."
        )
    return f"Many replies gave no valid answer ({', '.join(shares)}), so this may be refusal."
