"""A comparison of two cubes, told."""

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
    cosine = result["cosine"].sel(bound="estimate")
    headline = (
        f"Over {result.attrs['prompts']} prompts, the lowest mean cosine of any layer is "
        f"{number(cosine.min(), '.4f')}, "
        f"and the worst error {number(result['worst_error'].max(), '.2g')}."
    )
    if "same_answer" in result:
        headline += f" The answer is the same for {score(result['same_answer'], '.1%')}."
    header = ["Layer", "Cosine", "Centred cosine", "Mean error", "Worst error"]
    sections = []
    for position, part in along(result, "position"):
        rows = [
            [
                str(layer),
                number(row["cosine"][0], ".4f"),
                number(row["centred_cosine"][0], ".4f"),
                number(row["error"][0], ".2g"),
                number(row["worst_error"], ".2g"),
            ]
            for layer, row in along(part, "layer")
        ]
        sections.append(Section(f"At position {position}", [Table(header, rows)]))
    first, second = result.attrs["reference"], result.attrs["other"]
    changed = [
        [key, str(first.get(key)), str(second.get(key))]
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    if changed:
        sections.append(
            Section("Settings that differ", [Table(["", "Reference", "Other"], changed, True)])
        )
    return Document(headline, sections)


def summary(result: xr.Dataset) -> dict[str, Any]:
    values = result.drop_vars("same_answer", errors="ignore")
    layers = [
        {"position": position, "layer": layer, **everything(row)}
        for position, part in along(values, "position")
        for layer, row in along(part, "layer")
    ]
    same = plain(result["same_answer"]) if "same_answer" in result else None
    return {**result.attrs, "layers": layers, "same_answer": same}
