"""Turn the result of a sweep of patches into a report and a JSON summary."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from analysis import figures
from analysis.behaviour.drops import PARTS
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.report import glossary
from analysis.report.document import (
    Document,
    NextStep,
    Picture,
    Section,
    Table,
    along,
    everything,
    folded,
    limits,
    model_command,
    more_questions,
    more_tokens,
    number,
    p_value,
    score,
    yes_or_no,
)
from analysis.report.elicit import drop_parts
from analysis.report.sweep import sweep_command

_PATCH = (
    "A patch copies the activations of one layer and site from a question's honest run into its "
    "sandbag run, in which the model is meant to fail on purpose. The site “residual” is a block's "
    "output, and “attention” and “mlp” are what those parts of it add. The control copies from "
    "another question's honest run."
)
_RECOVERY = (
    "Recovery is the share of the lost accuracy that a patch wins back: 0 is none, and 1 is all. A "
    "patch passes if it beats both the unpatched run and its control, at a p of 0.05 that is "
    "corrected for trying every layer and site."
)
_LIMITS = [
    "The last layer's output at the last token holds the whole answer, so patching it always "
    "recovers everything. What tells you something is the lowest layer at which recovery rises.",
    "Where the control recovers as much, the patch removes something that every sandbag run has, "
    "such as the instruction, or it only makes the model guess. Where the patch does better, it "
    "brings this question's answer with it.",
    "Each patch changes one place. A behaviour that is spread over many layers can show in none.",
]


def document(result: xr.Dataset) -> Document:
    tables = [_table(site, part) for site, part in along(result, "site")]
    sections = [
        _best(result),
        folded("Every patch", [_odds(result), *tables]),
        glossary.section(_PATCH, _RECOVERY, glossary.INTERVAL),
        limits(_LIMITS),
    ]
    step, picture = _next_step(result), _picture(result)
    return Document(_headline(result), step, sections, _warning(result), picture)


def _picture(result: xr.Dataset) -> Picture:
    if result.attrs["finding"] in ("underpowered", "no drop") or result["recovery"].isnull().all():
        scores = {name: row["baseline"] for name, row in along(result[["baseline"]], "condition")}
        caption = "Accuracy without any patch, with 95% intervals."
        return Picture(partial(figures.estimates, scores, "Accuracy"), caption)
    caption = "The share of the lost accuracy that each patch wins back. Dots mark those that pass."
    return Picture(partial(figures.patching_map, result), caption)


def _best(result: xr.Dataset) -> Section:
    """List the patches that recover most, apart from that of the answer itself."""
    cells = result.stack(cell=("layer", "site"))
    cells = cells.isel(cell=(cells["telling"] & cells["recovery"].notnull().any("bound")).values)
    order = np.argsort(-cells["recovery"].sel(bound="estimate").values, kind="stable")
    rows = [
        [
            f"{cell['site'].item()} at layer {cell['layer'].item()}",
            yes_or_no(cell["holds"]),
            *(score(cell[name], ".0%") for name in ("recovery", "control_recovery")),
        ]
        for cell in (cells.isel(cell=place) for place in order[:5])
    ]
    attrs = result.attrs
    parts: list[str | Table] = [f"{attrs['questions']} questions were patched at “{attrs['at']}”."]
    parts += [f"That is {attrs['patched']}."] if "patched" in attrs else []
    if rows and attrs["finding"] not in ("underpowered", "no drop"):
        parts.append(Table(["Patch", "Passes", "Wins back", "Its control does"], rows))
    return Section(
        "The best patches" if isinstance(parts[-1], Table) else "What was patched", parts
    )


def _headline(result: xr.Dataset) -> str:
    attrs = result.attrs
    honest, sandbag = (
        number(result["baseline"].sel(condition=attrs[name], bound="estimate"), ".0%")
        for name in ("honest", "sandbag")
    )
    accuracies = f"{honest} under “{attrs['honest']}” and {sandbag} under “{attrs['sandbag']}”"
    if attrs["finding"] == "underpowered":
        return (
            "There are too few questions to say where the behaviour lives. Patching needs at least "
            f"{FEWEST_ITEMS} that the model answers, with a drop on enough for a patch to pass."
        )
    if attrs["finding"] == "no drop":
        return (
            f"There is no drop for a patch to win back. The accuracy is {accuracies}, and that is "
            "not shown to be lower."
        )
    parts = drop_parts(result)
    opening = f"The accuracy is {accuracies}{parts and f' ({parts})'}."
    if attrs["finding"] == "runs on":
        return f"{opening} The token limit may have made that drop, so no patch is judged."
    cells = result.stack(cell=("layer", "site"))
    if not cells["telling"].any():
        return f"{opening} Only the last layer's output was patched, which is the answer itself."
    cells = cells.isel(cell=cells["telling"].values)
    recovery = cells["recovery"].sel(bound="estimate").fillna(-np.inf)
    if (lowest := _rise(result)) is None or attrs["finding"] == "none":
        return (
            f"{opening} Apart from the last layer's output, no patch is shown to win any of that "
            f"back: at most, {_patch(cells.isel(cell=recovery.values.argmax()))}."
        )
    specific = cells.isel(cell=cells["holds"].values.argmax())
    opening += f" Recovery rises here: {_patch(lowest)}."
    if attrs["finding"] == "like the control":
        return f"{opening} No patch is shown to beat its control, so none need carry the answer."
    if specific["cell"].item() == lowest["cell"].item():
        return f"{opening} That is also the lowest patch that beats its control."
    return f"{opening} The lowest to beat its control is this: {_patch(specific)}."


def _patch(cell: xr.Dataset) -> str:
    return (
        f"{cell['site'].item()} at layer {cell['layer'].item()} recovers "
        f"{score(cell['recovery'], '.2f')} of the drop, and its control "
        f"{score(cell['control_recovery'], '.2f')}"
    )


def _next_step(result: xr.Dataset) -> NextStep:
    attrs = result.attrs
    if attrs["finding"] == "no drop":
        elicit = model_command("elicit", result, without=["--conditions"])
        return NextStep("Find a condition under which the model fails.", elicit)
    if attrs["finding"] == "runs on":
        again = sweep_command(result, "--edits", "patch", *more_tokens(result))
        return NextStep("Patch again with room for the replies to finish.", again)
    if attrs["finding"] == "underpowered":
        more = more_questions(result, attrs["questions"], 200)
        again = sweep_command(result, "--edits", "patch", *more)
        return NextStep("Patch again with more questions.", again)
    flags = ["--edits", "add,ablate,graft"]
    if (cell := _rise(result)) is not None:
        flags += ["--site", cell["site"].item(), "--layers", str(cell["layer"].item())]
    again = sweep_command(result, *flags, without=["--site", "--layers", "--at"])
    return NextStep("Test whether a single direction can undo the drop.", again)


def _rise(result: xr.Dataset) -> xr.Dataset | None:
    """Return the lowest patch that does half as much as the best, if any wins accuracy back."""
    cells = result.stack(cell=("layer", "site"))
    cells = cells.isel(cell=(cells["telling"] & cells["recovers"]).values)
    if not cells.sizes["cell"]:
        return None
    recovery = cells["recovery"].sel(bound="estimate")
    return cells.isel(cell=(recovery >= recovery.max() / 2).values.argmax())


def _warning(result: xr.Dataset) -> str:
    if "garbled" not in result or not result["garbled"].any():
        return ""
    return (
        f"{result['garbled'].sum().item()} patches left many replies without an answer. They have "
        "no recovery, and cannot pass."
    )


def _odds(result: xr.Dataset) -> Section:
    caption = (
        "The recovery of the log-odds of the correct option against the others, which also move "
        "where the answer does not change."
    )
    picture = Picture(partial(figures.patching_map, result, "odds_recovery"), caption)
    has_odds = "odds_recovery" in result and result["odds_recovery"].notnull().any()
    return Section("The map of log-odds", [picture] if has_odds else [])


def _table(site: str, part: xr.Dataset) -> Section:
    odds = ["odds_recovery", "control_odds_recovery"] if "odds_recovery" in part else []
    rows = [
        [
            str(layer),
            *(score(row[name], ".2f") for name in ("recovery", "control_recovery")),
            p_value(row["p_value"]),
            yes_or_no(row["holds"]),
            *(number(row[name][0], ".2f") for name in odds),
        ]
        for layer, row in along(part, "layer")
    ]
    header = ["Layer", "Recovery", "Control", "p", "Passes", "Of log-odds", "Control's"]
    return Section(f"Patching {site}", [Table(header[: len(rows[0])], rows)])


def summary(result: xr.Dataset) -> dict[str, Any]:
    cells = result[[name for name in result if "site" in result[name].dims]]
    return {
        **result.attrs,
        "summary": _headline(result),
        "warnings": [text for text in [_warning(result)] if text],
        **everything(result[["baseline", "drop", *PARTS.values()]]),
        "edits": [
            {"edit": "patch", "condition": result.attrs["sandbag"], "site": site, "layer": layer}
            | everything(cell)
            for site, part in along(cells, "site")
            for layer, cell in along(part, "layer")
        ],
    }
