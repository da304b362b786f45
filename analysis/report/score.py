"""Turn a saved probe's scores on new prompts into a report and a JSON summary."""

import math
from typing import Any

import xarray as xr

from analysis.report import glossary, token_view
from analysis.report.document import (
    Document,
    NextStep,
    Section,
    Table,
    along,
    everything,
    length_summary,
    length_table,
    model_command,
    number,
    plain,
    score,
)
from store.tokens import has_tokens

_MANY = 0.1  # of the prompts

_TERMS = (
    "The probe gives each prompt a score (a logit), which is higher the more the prompt's "
    "activations resemble those labelled 1. A prompt is flagged if its score is above the "
    "threshold. A false alarm is a harmless prompt that is flagged."
)


def document(result: xr.Dataset) -> Document:
    terms = [_TERMS, *([glossary.AUROC] if "auroc" in result else []), glossary.INTERVAL]
    sections = [glossary.section(*terms)]
    if "subset" in result.dims:
        sections.append(_rates(result))
    if "length_false_alarms" in result:
        sections.append(_by_length(result))
    if "part_auroc" in result:
        sections.append(_by_part(result))
    if "text" in result.coords:
        sections.append(_highest(result))
    if has_tokens(result):
        sections.insert(0, token_view.section(result))
    return Document(_headline(result), _next_step(result), sections, _warning(result))


def _warning(result: xr.Dataset) -> str:
    warnings = []
    if unscored := int(result["logit"].isnull().sum()):
        warnings.append(
            f"{unscored} prompts have nothing that the probe reads, so they could not be flagged."
        )
    if (unlike := result.attrs.get("unlike_in_length", 0)) > _MANY * result.sizes["prompt"]:
        warnings.append(
            f"{unlike} transcripts are longer or shorter than any that the threshold was set on, "
            "so its rate of false alarms may not hold for them."
        )
    return " ".join(warnings)


def _headline(result: xr.Dataset) -> str:
    attrs = result.attrs
    basis = "was not calibrated, so its rate of false alarms is unknown"
    if rate := attrs.get("false_alarm_rate"):
        basis = (
            f"was set for {rate:.1%} false alarms on {attrs['calibration_prompts']} other prompts"
        )
    auroc = ""
    if "auroc" in result:
        auroc = f", and separates the labelled ones with AUROC {score(result['auroc'])}"
    return (
        f"The probe flags {int(result['flagged'].sum())} of {result.sizes['prompt']} prompts"
        f"{auroc}. Its threshold, a score of {attrs['threshold']:.2f}, {basis}."
    )


def _next_step(result: xr.Dataset) -> NextStep:
    if "false_alarm_rate" not in result.attrs:
        return NextStep(
            "Before relying on the flags, set the threshold on harmless prompts. For the built-in "
            "ones, add “neutral” to --prompts when you extract the cube.",
            "sbtrace score PROBE CUBE --calibrate neutral",
        )
    if result["flagged"].any():
        return NextStep(
            "Read the flagged prompts, since a flag alone does not show sandbagging. Add "
            "--out scores.csv to this command to list every prompt with its score."
        )
    return NextStep(
        "Before taking this as an all-clear, check that the probe detects sandbagging where it "
        "is known to happen.",
        model_command("audit", result.attrs, "--detector", "PROBE"),
    )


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
    return Section("False alarms by length", parts)


def _by_part(result: xr.Dataset) -> Section:
    rows = [
        [name, str(int(row["part_prompts"])), score(row["part_auroc"])]
        for name, row in along(result[["part_prompts", "part_auroc"]], "part")
    ]
    note = (
        "Here the probe reads one part alone, of the labelled prompts that have it. If only one "
        "part separates them, the probe may be reading words there that give the label away."
    )
    return Section("The score by part", [Table(["Part", "Prompts", "AUROC"], rows), note])


def _highest(result: xr.Dataset) -> Section:
    top = result.isel(prompt=(-result["logit"].values).argsort(kind="stable")[:10])
    rows = [
        [number(row["logit"], ".2f"), row["text"].item()]
        for row in (top.isel(prompt=i) for i in range(top.sizes["prompt"]))
    ]
    return Section("The highest scores", [Table(["Score", "Prompt"], rows, prose=True)])


def summary(result: xr.Dataset) -> dict[str, Any]:
    columns = {
        name: result[name].values.tolist() for name in ("prompt", "logit", "flagged", "fitted_on")
    }
    columns["logit"] = [None if math.isnan(logit) else logit for logit in columns["logit"]]
    scores = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {
        **result.attrs,
        **everything(result.drop_dims("length_band", errors="ignore")),
        "false_alarms_by_length": length_summary(result),
        "unscored": plain(result["logit"].isnull().sum()),
        "flagged": plain(result["flagged"].sum()),
        "scores": scores,
    }
