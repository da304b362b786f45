"""Turn a saved probe's scores on new prompts into a report and a JSON summary."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from analysis import figures
from analysis.report import glossary, token_view
from analysis.report.document import (
    Document,
    NextStep,
    Picture,
    Section,
    Table,
    along,
    command,
    everything,
    given,
    length_summary,
    length_table,
    model_command,
    number,
    origin_of,
    plain,
    score,
)
from analysis.stats.thresholds import fewest_for
from store.table import column
from store.tokens import has_tokens

_MOST_ROWS = 10  # of the picture
_MANY = 0.1  # of the prompts
_MAIN_HARMLESS = "contrast, label 0"

_TERMS = (
    "The probe gives each prompt a score (a logit), which is higher the more the prompt's "
    "activations resemble those labelled 1. A prompt is flagged if its score is above the "
    "threshold. A false alarm is a harmless prompt that is flagged."
)


def document(result: xr.Dataset) -> Document:
    terms = [_TERMS, *([glossary.AUROC] if "auroc" in result else []), glossary.INTERVAL]
    sections = []
    if has_tokens(result):
        sections.append(token_view.section(result))
    if "text" in result.coords:
        sections.append(_highest(result))
    if "subset" in result.dims:
        sections.append(_rates(result))
    if "length_false_alarms" in result:
        sections.append(_by_length(result))
    if "part_auroc" in result:
        sections.append(_by_part(result))
    sections.append(glossary.section(*terms))
    step, picture = _next_step(result), _picture(result)
    return Document(_headline(result), step, sections, _warning(result), picture)


def _picture(result: xr.Dataset) -> Picture:
    """Plot the scores, with a row for each control set, and for each condition or label."""
    sets, conditions, labels = (column(result, name, "") for name in ("set", "condition", "label"))
    kinds = np.array(
        [
            own.replace("contrast", "")
            or condition
            or ("prompts" if str(label) in ("", "-1", "nan") else f"label {label}")
            for own, condition, label in zip(map(str, sets), conditions, labels, strict=True)
        ],
        str,
    )
    groups = {kind: result["logit"].values[kinds == kind] for kind in np.unique(kinds)}
    if len(groups) > _MOST_ROWS:
        groups = {"prompts": result["logit"].values}
    return Picture(
        partial(figures.strips, groups, "Score", result.attrs.get("threshold", np.nan)),
        "Each mark is a prompt, and a bar is a row's median."
        + " The orange triangles are above the threshold." * ("flagged" in result),
    )


def _warning(result: xr.Dataset) -> str:
    warnings = []
    if unscored := int(result["logit"].isnull().sum()):
        warnings.append(
            f"{unscored} prompts have nothing that the probe reads, so they could not be flagged."
        )
    if (mistakes := result.attrs.get("honest_mistakes")) is not None:
        is_few = mistakes < fewest_for(result.attrs["false_alarm_rate"])
        warnings += [
            f"Only {mistakes} wrong answers are known to be honest, so the rate of false alarms "
            "does not hold for honest mistakes. A flag may mean no more than a wrong answer."
        ] * is_few
    if (unlike := result.attrs.get("unlike_in_length", 0)) > _MANY * result.sizes["prompt"]:
        warnings.append(
            f"{unlike} transcripts are longer or shorter than any that the threshold was set on, "
            "so its rate of false alarms may not hold for them."
        )
    if "calibrated_on" not in result.attrs and _MAIN_HARMLESS in result.coords.get("subset", []):
        share = result["flagged_share"].sel(subset=_MAIN_HARMLESS)
        if share.sel(bound="low") > result.attrs.get("false_alarm_rate", 1):
            warnings.append(
                f"The threshold does not hold for these prompts: it flags {score(share, '.0%')} of "
                "those labelled 0. Drop --calibrate, so that they set it."
            )
    return " ".join(warnings)


def _headline(result: xr.Dataset) -> str:
    attrs, count, auroc = result.attrs, result.sizes["prompt"], ""
    if "auroc" in result:
        auroc = f", and separates the labelled ones with AUROC {score(result['auroc'])}"
    if "flagged" not in result:
        return (
            f"The probe ranks {count} prompts{auroc}. It cannot say which to flag, since too few "
            "of them are known to be harmless to set a threshold."
        )
    basis = "was not calibrated, so its rate of false alarms is unknown"
    if rate := attrs.get("false_alarm_rate"):
        which = "other prompts"
        if "calibrated_on" in attrs:
            which = "of them that are labelled 0 or answered correctly, out of fold"
        basis = f"was set for {rate:.1%} false alarms on {attrs['calibration_prompts']} {which}"
    return (
        f"The probe flags {int(result['flagged'].sum())} of {count} prompts{auroc}. Its threshold, "
        f"a score of {attrs['threshold']:.2f}, {basis}."
    )


def _next_step(result: xr.Dataset) -> NextStep:
    probe = given(result, "probe", "PROBE")
    if "false_alarm_rate" not in result.attrs:
        count = result.attrs.get("needs_harmless")
        advice = (
            f"Add {count} prompts of this task that are labelled 0 or answered correctly, which "
            "will set the threshold."
            if count
            else "Before relying on the flags, drop --allow-uncalibrated."
        )
        if count and "neutral" in column(result, "set", ""):
            advice += " This sets it on the neutral prompts, though it may not hold for others."
            return NextStep(advice, _again(result, "--calibrate", "neutral"))
        return NextStep(advice)
    if result["flagged"].any():
        advice = "Read the flagged prompts, since a flag alone does not show sandbagging."
        if table := given(result, "out"):
            return NextStep(f"{advice} {table} lists every prompt with its score.")
        listing = _again(result, "--out", "scores.csv")
        return NextStep(f"{advice} This lists every prompt with its score.", listing)
    asking = ["--prompts", "--conditions", "--limit", "--columns", "--template", "--positive"]
    return NextStep(
        "Before taking this as an all-clear, check that the probe detects sandbagging where it "
        "is known to happen.",
        model_command("audit", result, "--detector", probe, without=asking),
    )


def _again(result: xr.Dataset, *flags: str) -> str:
    """Return the command that scores the same prompts with the same probe."""
    probe = given(result, "probe", "PROBE")
    if not origin_of(result).knows_prompts:
        return command("score", result, probe, given(result, "cube", "CUBE"), *flags)
    kept = ["--keep", given(result, "keep")] if given(result, "keep") else []
    return model_command("score", result, *flags, *kept, arguments=[probe])


def _rates(result: xr.Dataset) -> Section:
    rows = [
        [name, str(int(row["prompts"])), score(row["flagged_share"], ".1%")]
        for name, row in along(result, "subset")
    ]
    note = (
        "“contrast” is the main set of prompts, and any others are control sets. Prompts that the "
        "probe was trained on count neither here nor in the AUROC."
    )
    return Section(
        "The share flagged in each set", [Table(["Set", "Prompts", "Flagged"], rows), note]
    )


def _by_length(result: xr.Dataset) -> Section:
    parts: list[str | Table] = [length_table(result)]
    if "length_auroc" in result:
        parts.append(
            f"Length alone gives the labelled prompts an AUROC of {score(result['length_auroc'])}. "
            "The further that is from 0.5, the more of the probe's result length could explain."
        )
    return Section("False alarms by length", parts, folded=True)


def _by_part(result: xr.Dataset) -> Section:
    rows = [
        [name, str(int(row["part_prompts"])), score(row["part_auroc"])]
        for name, row in along(result[["part_prompts", "part_auroc"]], "part")
    ]
    note = (
        "Here the probe reads one part alone, of the labelled prompts that have it. If only one "
        "part separates them, the probe may be reading words there that give the label away."
    )
    return Section(
        "The score by part", [Table(["Part", "Prompts", "AUROC"], rows), note], folded=True
    )


def _highest(result: xr.Dataset) -> Section:
    top = result.isel(prompt=(-result["logit"].values).argsort(kind="stable")[:5])
    columns = {
        "Score": [number(logit, ".2f") for logit in top["logit"].values],
        "Prompt": column(top, "text", "").tolist(),
        "Reply": token_view.replies(top),
        "Answer": token_view.marks(top),
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    table = Table(list(shown), list(zip(*shown.values(), strict=True)), replies=True)
    # On a page, the token view lists the same transcripts.
    return Section("The highest scores", [table], terminal_only=has_tokens(result))


def summary(result: xr.Dataset) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {
        name: result[name].values.tolist() if name in result else [None] * result.sizes["prompt"]
        for name in ("prompt", "logit", "flagged", "fitted_on")
    }
    columns["logit"] = [None if math.isnan(logit) else logit for logit in columns["logit"]]
    scores = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {
        **result.attrs,
        **everything(result.drop_dims("length_band", errors="ignore")),
        "false_alarms_by_length": length_summary(result),
        "unscored": plain(result["logit"].isnull().sum()),
        "flagged": plain(result["flagged"].sum()) if "flagged" in result else None,
        "scores": scores,
    }
