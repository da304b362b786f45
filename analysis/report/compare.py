"""Turn the comparison of two cubes into a report and a JSON summary."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.report import glossary
from analysis.report.document import (
    Document,
    NextStep,
    Picture,
    Section,
    Table,
    along,
    command,
    everything,
    folded,
    given,
    number,
    plain,
    score,
)

_TERMS = (
    "Each prompt's activation vector in one cube is compared with its vector in the other. The "
    "cosine is 1 if they point the same way. The centred cosine first subtracts each cube's mean "
    "vector, so it compares the part that a probe can use. The error is the distance between the "
    "two vectors as a share of the reference's length, so 0 means that they are identical. The "
    "worst error is that of a single prompt, and the other numbers are means over prompts."
)


def document(result: xr.Dataset) -> Document:
    terms = [_TERMS, *([glossary.INTERVAL] if "same_answer" in result else [])]
    sections, tables = [], []
    header = ["Layer", "Cosine", "Centred cosine", "Mean error", "Worst error"]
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
        tables.append(Section(f"At token position “{position}”", [Table(header, rows)]))
    first, second = result.attrs["reference"], result.attrs["other"]
    changed = [
        [key, str(first.get(key)), str(second.get(key))]
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    if changed:
        sections.append(
            Section(
                "Settings that differ", [Table(["Setting", "Reference", "Other"], changed, True)]
            )
        )
    sections += [folded("The agreement at each layer", tables), glossary.section(*terms)]
    picture = Picture(
        partial(figures.error_by_layer, result),
        "How far apart a prompt's activations are in the two cubes, on average. 0 is identical.",
    )
    return Document(_headline(result), _next_step(result), sections, picture=picture)


def _headline(result: xr.Dataset) -> str:
    cosine = number(result["cosine"].sel(bound="estimate").min(), ".4f")
    answers = ""
    if "same_answer" in result:
        answers = f", and {score(result['same_answer'], '.1%')} of the answers are the same"
    return (
        f"On the {result.attrs['prompts']} prompts that the two cubes share, their activations "
        f"have a mean cosine of {cosine} at the layer where they agree least (1 is full "
        f"agreement). The largest difference for any prompt is "
        f"{number(result['worst_error'].max(), '.2g')} times the length of its vector{answers}."
    )


def _next_step(result: xr.Dataset) -> NextStep:
    if result["worst_error"].max() == 0:
        return NextStep("These activations are identical, so you can use either cube for them.")
    cubes = given(result, "reference", "CUBE"), given(result, "other", "OTHER_CUBE")
    job = "elicit" if "same_answer" in result else "probe"
    return NextStep(
        "To see whether the difference matters, run your analysis on each cube and compare the "
        "results, for example:",
        " && ".join(command(job, result, cube) for cube in cubes),
    )


def summary(result: xr.Dataset) -> dict[str, Any]:
    values = result.drop_vars("same_answer", errors="ignore")
    layers = [
        {"position": position, "layer": layer, **everything(row)}
        for position, part in along(values, "position")
        for layer, row in along(part, "layer")
    ]
    same = plain(result["same_answer"]) if "same_answer" in result else None
    return {**result.attrs, "layers": layers, "same_answer": same}
