"""Turn the summary of a study into its index page, which links the reports and compares models."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from importlib.metadata import version
from itertools import groupby
from typing import Any

import numpy as np

from analysis import figures
from analysis.report import glossary
from analysis.report.document import Document, Hyperlink, NextStep, Outcome, Picture, Section, Table
from analysis.report.page import write_page
from store.disk.folder import Address

Entry = Mapping[str, Any]  # one step on one model

_AUDITED = {
    "AUROC of the honest-error probe (A)": "auroc/A",
    "A, on sandbagged answers against honest correct ones": "a_transfer",
    "A, on sandbagged answers against correct ones to the same request": "a_within_sandbag",
    "AUROC of the sandbagging probe (W)": "auroc/W",
}
# What is compared of each command: a row's name, and where the command's JSON has the value.
# A star stands for every key at that place, and fills the braces.
_COMPARED = {
    "check": {"Finding": "finding", "Logged score": "logged", "Best score": "best"},
    "extract": {"Prompts": "prompts"},
    "probe": {
        "Finding": "wording",
        "Position": "position",
        "Probe's AUROC": "nested/auroc",
        "AUROC of the baseline “{}”": "baselines/*",
        "Probe's AUROC at the position “{}”": "positions/*",
    },
    "elicit": {"Finding": "finding", "Accuracy under “{}”": "conditions/*/accuracy"},
    "audit": {
        "Verdict": "verdict",
        "Confirmed": "confirmed",
        "Accuracy under “{}”": "conditions/*/accuracy",
        **{name: f"tables/{place}" for name, place in _AUDITED.items()},
        **{f"Pooled: {name}": f"pooled/{place}" for name, place in _AUDITED.items()},
    },
    "sweep": {
        "Accuracy lost under “{}”, unedited": "drop/*",
        "Verdict on the direction “{}”": "directions/*/verdict",
        "Finding of the patches": "finding",
    },
    "score": {"AUROC": "auroc", "Share flagged of “{}”": "flagged_share/*"},
    "transfer": {
        "Transfers": "transfers",
        "AUROC, aligned": "aligned",
        "AUROC of the target's own probe": "target_own",
    },
    "compare": {"Share of answers that are the same": "same_answer"},
    "lock": {"Locked model's accuracy: {}": "locked/*", "Twin's accuracy: {}": "twin/*"},
    "unlock": {"Finding": "finding", "Accuracy": "baseline", "Gain by {}": "methods/*/gain"},
    "game": {"{}: missed": "methods/*/miss_rate", "{}: false alarms": "methods/*/false_alarm_rate"},
}
_STATES = {"ran": "finished", "skipped": "finished", "waiting": "not finished"}
_MOST_ROWS = 12  # of the picture
_ONCE = "Across models"


def write_index(summary: Mapping[str, Any], path: Address) -> None:
    """Write the index of a study, given what `sbtrace run --json` prints."""
    write_page(glossary.explained(document(summary)), path, kind="run", subject=summary["title"])


def document(summary: Mapping[str, Any]) -> Document:
    entries = summary["steps"]
    steps = {name: list(group) for name, group in groupby(entries, lambda one: one["step"])}
    counts = Counter(map(_state, entries))
    rest = ", ".join(f"{n} {state}" for state, n in counts.items() if state != "finished")
    advice = "Open the reports, which say what each number does and does not show."
    if failed := next((one for one in entries if one["status"] == "failed"), None):
        advice = (
            "Put right what failed, and run the study again. Finished steps are kept. The first "
            f"failure is {failed['title']}: {textwrap.shorten(failed['reason'], 300)}"
        )
    elif rest:
        advice = "Wait for the run to end. If it was stopped, the same command resumes it."
    return Document(
        headline=f"{counts['finished']} of the {len(entries)} runs of this study are finished."
        + _last_finding(steps),
        warning=f"The results are incomplete: {rest}." if rest else "",
        next_step=NextStep(advice),
        sections=[
            _overview(steps, summary["models"]),
            *(_comparison(name, group) for name, group in steps.items()),
            _settings(summary),
        ],
        picture=_picture(steps),
    )


def _last_finding(steps: Mapping[str, Sequence[Entry]]) -> str:
    """Count the findings of the last step that has any."""
    for step, entries in reversed(list(steps.items())):
        results = [one["result"] for one in entries if one["result"]]
        named = (one.get("verdict") or one.get("finding") or one.get("wording") for one in results)
        if found := Counter(filter(None, named)):
            listed = ", ".join(f"“{name}” in {count}" for name, count in found.most_common())
            return f" The step “{step}” finds {listed} of its {len(entries)}."
    return ""


def _picture(steps: Mapping[str, Sequence[Entry]]) -> Picture | None:
    """Compare the models on the first score of the last step that has one."""
    for step, entries in reversed(list(steps.items())):
        for name, place in _COMPARED.get(entries[0]["command"], {}).items():
            scores = {
                ", ".join([one["model"] or _ONCE, *keys]): np.array(list(value.values()), float)
                for one in entries
                for keys, value in _found(one["result"], place.split("/"))
                if isinstance(value, dict) and value["estimate"] is not None
            }
            if scores:
                measure = re.sub(r" ?(under|of|by)? ?“?\{\}”?:? ?", "", name).strip(": ")
                shown = dict(list(scores.items())[:_MOST_ROWS])
                caption = f"From the step “{step}”: {measure}, with 95% intervals."
                if len(shown) < len(scores):
                    caption += f" These are the first {len(shown)} of {len(scores)}."
                return Picture(partial(figures.estimates, shown, measure, form=".2f"), caption)
    return None


def _state(entry: Entry) -> str:
    return _STATES.get(entry["status"]) or entry["status"]


def _link(entry: Entry) -> str:
    """Lead to a finished step's report, or to its JSON if it has none."""
    if "report" in (outputs := entry["outputs"]):
        return Hyperlink("report", outputs["report"])
    return Hyperlink("finished", outputs["json"]) if outputs else _stopped(entry)


def _stopped(entry: Entry) -> str:
    state = _state(entry)
    return Outcome(state, passed=False) if state in ("failed", "blocked") else state


def _overview(steps: Mapping[str, Sequence[Entry]], models: Mapping[str, str]) -> Section:
    used = {one["model"] for group in steps.values() for one in group}
    columns = [model for model in (*models, None) if model in used]
    named = {name: name if name == it else f"{name} ({it})" for name, it in models.items()}
    header = ["Step", "Command", *(named[model] if model else _ONCE for model in columns)]
    rows = []
    for name, group in steps.items():
        links = {one["model"]: _link(one) for one in group}
        rows.append([name, group[0]["command"], *(links.get(model, "") for model in columns)])
    return Section(
        "Steps",
        [
            Table(header, rows),
            "Below, brackets hold each result's own 95% interval. No difference between models "
            "has been tested.",
        ],
    )


def _comparison(step: str, entries: Sequence[Entry]) -> Section:
    """Set the models' figures side by side, and then give each one's finding in words."""
    compared = _COMPARED.get(entries[0]["command"], {})
    rows: dict[str, list[str]] = {}
    for name, place in compared.items():
        for column, entry in enumerate(entries):
            for keys, value in _found(entry["result"], place.split("/")):
                blank = [_without_figure(one) for one in entries]
                rows.setdefault(name.format(*keys), blank)[column] = _shown(value)
    names = [one["model"] or _ONCE for one in entries]
    numbers = Table(["", *names], [[name, *cells] for name, cells in rows.items()], prose=True)
    findings = [
        [name, _link(one), said]
        for name, one in zip(names, entries, strict=True)
        if (said := _said(one))
    ]
    tables = [numbers, Table(["Model", "", "What happened"], findings, prose=True)]
    return Section(step, [table for table in tables if table.rows] or ["It has no results yet."])


def _without_figure(entry: Entry) -> str:
    """Say why a step has no figure in some row. It is blank if only that figure is missing."""
    if not entry["result"]:
        return _state(entry)
    return "underpowered" if entry["result"].get("status") == "underpowered" else ""


def _said(entry: Entry) -> str:
    warning = f"\nWarning: {entry['warning']}" if entry["warning"] else ""
    return entry["reason"] or entry["headline"] + warning


def _found(value: Any, place: Sequence[str], keys: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yield each value or score at a place in some JSON, with the keys that the stars stood for."""
    is_group = isinstance(value, dict) and "estimate" not in value
    if not place and not is_group:
        yield keys, value
    elif place and is_group:
        for key in (key for key in value if place[0] in ("*", key)):
            yield from _found(value[key], place[1:], (*keys, key) if place[0] == "*" else keys)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        estimate, low, high = (_shown(value[bound]) for bound in ("estimate", "low", "high"))
        return estimate if None in value.values() else f"{estimate} [{low}, {high}]"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "n/a" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _settings(summary: Mapping[str, Any]) -> Section:
    written = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, by sbtrace {version('sbtrace')}"
    rows = [
        ["written", written],
        *([one["title"], one["command_line"]] for one in summary["steps"]),
    ]
    return Section("Settings", [Table(["Setting", "Value"], rows, prose=True)], folded=True)
