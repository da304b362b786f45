"""A saved probe's scores, told."""

from typing import Any

import xarray as xr

from analysis.report.document import (
    Document,
    Section,
    Table,
    along,
    everything,
    number,
    plain,
    score,
)


def document(result: xr.Dataset) -> Document:
    attrs = result.attrs
    basis = "which was not calibrated"
    if rate := attrs.get("false_alarm_rate"):
        basis = f"set for {rate:.1%} false alarms on {attrs['calibration_prompts']} other prompts"
    headline = (
        f"{int(result['flagged'].sum())} of {result.sizes['prompt']} prompts score above "
        f"{attrs['threshold']:.2f}, {basis}."
    )
    if "auroc" in result:
        headline += f" AUROC on the labelled contrast prompts: {score(result['auroc'])}."
    sections = []
    if "subset" in result.dims:
        rows = [
            [name, str(int(row["prompts"])), score(row["flagged_share"], ".1%")]
            for name, row in along(result, "subset")
        ]
        sections.append(
            Section(
                "Prompts that it was not fitted on", [Table(["Set", "Prompts", "Flagged"], rows)]
            )
        )
    if "text" in result.coords:
        top = result.isel(prompt=(-result["logit"].values).argsort(kind="stable")[:10])
        rows = [
            [number(row["logit"], ".2f"), row["text"].item()]
            for row in (top.isel(prompt=i) for i in range(top.sizes["prompt"]))
        ]
        sections.append(
            Section("The highest scores", [Table(["Logit", "Prompt"], rows, prose=True)])
        )
    return Document(headline, sections)


def summary(result: xr.Dataset) -> dict[str, Any]:
    columns = {
        name: result[name].values.tolist() for name in ("prompt", "logit", "flagged", "fitted_on")
    }
    scores = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {
        **result.attrs,
        **everything(result),
        "flagged": plain(result["flagged"].sum()),
        "scores": scores,
    }
