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
    limits,
    model_command,
    number,
    p_value,
    score,
)
from analysis.report.elicit import drop_parts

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
    sections = [
        glossary.section(_PATCH, _RECOVERY, glossary.INTERVAL),
        _maps(result),
        *(_table(site, part) for site, part in along(result, "site")),
        limits(_LIMITS),
    ]
    return Document(_headline(result), _next_step(result), sections, _warning(result))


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
    if attrs["finding"] == "none":
        return (
            f"{opening} Apart from the last layer's output, no patch is shown to win any of that "
            f"back: at most, {_patch(cells.isel(cell=recovery.values.argmax()))}."
        )
    # This is the lowest patch that does half as much as the best.
    large = cells["recovers"] & (recovery >= recovery.where(cells["recovers"]).max() / 2)
    lowest, specific = large.values.argmax(), cells["holds"].values.argmax()
    opening += f" Recovery rises here: {_patch(cells.isel(cell=lowest))}."
    if attrs["finding"] == "like the control":
        return f"{opening} No patch is shown to beat its control, so none need carry the answer."
    if specific == lowest:
        return f"{opening} That is also the lowest patch that beats its control."
    return f"{opening} The lowest to beat its control is this: {_patch(cells.isel(cell=specific))}."


def _patch(cell: xr.Dataset) -> str:
    return (
        f"{cell['site'].item()} at layer {cell['layer'].item()} recovers "
        f"{score(cell['recovery'], '.2f')} of the drop, and its control "
        f"{score(cell['control_recovery'], '.2f')}"
    )


def _next_step(result: xr.Dataset) -> NextStep:
    attrs = result.attrs
    if attrs["finding"] == "no drop":
        elicit = model_command("elicit", attrs, "--prompts", "QUESTIONS")
        return NextStep("Find a condition under which the model fails.", elicit)
    again = "Repeat your command with a new --out,"
    if attrs["finding"] == "runs on":
        return NextStep(f"{again} and a higher --max-new-tokens.")
    if attrs["finding"] == "underpowered":
        return NextStep(f"{again} and more questions.")
    return NextStep(
        f"Test whether a single direction does the same. {again} --edits add,ablate,graft, one "
        "--site, and the --layers at which recovery rises."
    )


def _warning(result: xr.Dataset) -> str:
    if "garbled" not in result or not result["garbled"].any():
        return ""
    return (
        f"{result['garbled'].sum().item()} patches left many replies without an answer. They have "
        "no recovery, and cannot pass."
    )


def _maps(result: xr.Dataset) -> Section:
    captions = {
        "recovery": "The share of the lost accuracy that is won back. Dots mark patches that pass.",
        "odds_recovery": "The same for the log-odds of the correct option against the others, "
        "which also move where the answer does not change.",
    }
    pictures = [
        Picture(partial(figures.patching_map, result, name), caption)
        for name, caption in captions.items()
        if name in result and result[name].notnull().any()
    ]
    title = f"The map, of {result.attrs['questions']} questions patched at {result.attrs['at']}"
    patched = [f"That is {result.attrs['patched']}."] if "patched" in result.attrs else []
    return Section(title, [*patched, *pictures])


def _table(site: str, part: xr.Dataset) -> Section:
    odds = ["odds_recovery", "control_odds_recovery"] if "odds_recovery" in part else []
    rows = [
        [
            str(layer),
            *(score(row[name], ".2f") for name in ("recovery", "control_recovery")),
            p_value(row["p_value"]),
            "yes" if row["holds"] else "no",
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
