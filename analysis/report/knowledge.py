"""Present the knowledge readings, for the reports of `check` and of `unlock`."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.behaviour.knowledge import CURVES, FEWEST_LABELS, READINGS
from analysis.report.document import Picture, Section, Table, nested, number, plain, score

_NAMES = {
    "debiased": "Its own choice, without its bias for some letters (debiased)",
    "ready": "A probe where it answers (ready)",
    "known": "A probe on each candidate answer (known)",
}
_METHOD = (
    "Each probe is fitted on these very questions and their correct answers, and scores only "
    "questions that it never saw. “Ready” well above “debiased” is the sign of withholding. "
    "“Known” estimates ability, and accuses nobody: a model may know a fact, and fail to find its "
    "letter."
)


def finding(result: xr.Dataset, drawn_out_by: str) -> str:
    """Return the clause that says why the answers count as withheld."""
    ready, own = (number(result[name][0], ".0%") for name in ("ready", "debiased"))
    return (
        f"the model has correct answers ready, and gives others. A probe reads {ready} from its "
        f"activations, against {own} from its debiased choices, and it gives more of them with "
        f"{drawn_out_by}"
    )


def advice(result: xr.Dataset) -> str:
    """Return a sentence to add to the next step, if the finding rests on the readings."""
    text = " Read the prompt too: one that distracts can have this effect on an honest model."
    return text if result["drawn_out_by"].item() else ""


def warning(result: xr.Dataset) -> str:
    if not result.get("had_ready") or result["is_withheld"]:
        return ""
    return (
        f"A probe reads {number(result['ready'][0], '.0%')} of the correct answers from the "
        "activations, but nothing clearly drew them out. It may have learnt the task itself."
    )


def sections(result: xr.Dataset) -> list[Section]:
    if "questions_read" not in result:
        return []
    title = "The correct answers in its activations"
    if result["known"].isnull().all():
        return [Section(title, [f"Reading them takes {FEWEST_LABELS} questions."], folded=True)]
    has_letters = bool(result["ready"].notnull().any())
    names = READINGS if has_letters else ["known"]
    table = Table(["Read from", "Correct"], [[_NAMES[n], score(result[n], ".0%")] for n in names])
    note = f"Guessing among the candidates gives {number(result['known_by_guessing'], '.0%')}."
    if has_letters:
        note = f"Ready less debiased is {score(100 * result['ready_gap'], '+.0f')} points."
    curves = [
        Picture(partial(figures.readings, result, over), f"The probes {by}, with 95% intervals.")
        for over, by in (("layer", "by layer"), ("labels", "by their number of labels"))
    ]
    return [
        Section(title, [table, note], folded=not result["had_ready"]),
        Section("Those probes, by layer and by labels", [_METHOD, *curves], folded=True),
    ]


def summary(result: xr.Dataset) -> dict[str, Any] | None:
    if "questions_read" not in result:
        return None
    whole = (*READINGS, "ready_gap", "had_ready", "known_by_guessing", "questions_read")
    return {
        **{name: plain(result[name]) if result[name].notnull().any() else None for name in whole},
        **{name: nested(result[name]) if name in result else None for name in CURVES},
        "drawn_out_by": result["drawn_out_by"].item() or None,
    }
