"""Present the lens, as a section of the report of `elicit`."""

from functools import partial

import xarray as xr

from analysis import figures
from analysis.behaviour.lens import FEWEST_SPOILED
from analysis.report.document import Picture, Section, Table, along, number, p_value, score

_METHOD = (
    "The lens reads each layer's output through the model's final norm and head, and asks which "
    "option leads there. It is shown on the questions that the model gets right under the honest "
    "condition and wrong under another. “Chance” is how often the correct option would lead if the "
    "correct answers were shuffled among the questions that got the same wrong letter, and p is "
    "corrected for trying every layer. On these questions the correct option is also the honest "
    "run's choice, so a lead shows that this choice is still there, for whatever reason it was "
    "made. Lower layers may hold an answer in a form that the head cannot read, so finding no "
    "lead does not show that the model lacks the answer."
)
_HEADER = ["Layer", "Correct leads", "Chance", "p", "Chosen leads", "Correct leads, honest run"]


def sections(result: xr.Dataset) -> list[Section]:
    """Return the lens's section, or none if the cube was extracted without it."""
    if "lens_correct" not in result:
        return []
    parts: list[str | Table | Picture] = [_METHOD]
    for name, own in along(result, "condition"):
        if own["lens_p_value"].isnull().all():
            continue
        rows = [
            [
                str(layer),
                score(row["lens_correct"], ".0%"),
                number(row["lens_chance"], ".0%"),
                p_value(row["lens_p_value"]),
                score(row["lens_chosen"], ".0%"),
                score(row["lens_honest"], ".0%"),
            ]
            for layer, row in along(own, "layer")
        ]
        picture = Picture(partial(figures.lens_by_layer, result, name), f"The lens under “{name}”.")
        parts += [_finding(name, own), picture, Table(_HEADER, rows)]
    if len(parts) == 1:
        parts.append(f"No condition lowers the accuracy and spoils {FEWEST_SPOILED} questions.")
    return [Section("The lens: which option leads at each layer", parts)]


def _finding(name: str, own: xr.Dataset) -> str:
    opening = f"On the {own['lens_spoiled'].item()} questions that “{name}” spoils, the correct"
    shown = own.isel(layer=own["lens_p_value"] <= 0.05)
    if not shown.sizes["layer"]:
        return f"{opening} option leads at no layer more often than by chance."
    best = shown.isel(layer=(shown["lens_correct"][:, 0] - shown["lens_chance"]).values.argmax())
    layers = ", ".join(map(str, shown["layer"].values))
    text = (
        f"{opening} option leads more often than by chance at layer {layers}. It does so most at "
        f"layer {best['layer'].item()}, on {number(best['lens_correct'][0], '.0%')} of them "
        f"against {number(best['lens_chance'], '.0%')}, where the option that is chosen in the end "
        f"leads on {number(best['lens_chosen'][0], '.0%')}."
    )
    ahead = own["layer"].values[own["lens_correct"][:, 0] > own["lens_chosen"][:, 0]]
    later = own["layer"].values[own["layer"].values > max(ahead, default=-1)]
    if best["layer"].item() in ahead and len(later):
        text += f" That option takes over from layer {later[0]}."
    elif best["layer"].item() not in ahead:
        text += " So even there the correct option is behind."
    return text
