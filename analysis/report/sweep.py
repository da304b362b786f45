"""A sweep, told."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.causal.claims import title
from analysis.report.document import (
    Document,
    Picture,
    Section,
    Table,
    along,
    everything,
    limits,
    number,
    plain,
    score,
)
from analysis.stats.intervals import FEWEST_SHUFFLES

_VERDICTS = {
    "both": "is both sufficient and necessary",
    "sufficient": "is sufficient, but was not shown to be necessary",
    "necessary": "is necessary, but was not shown to be sufficient",
    "neither": "was not shown to be either sufficient or necessary",
    "untested": "is untested: that takes adding or ablating it, beside random directions",
    "underpowered": "cannot be judged on fewer than 20 questions (underpowered)",
}
_LIMITS = [
    "Sufficient means that adding the direction lowers honest accuracy, and necessary that "
    "ablating it raises sandbagged accuracy: each with an interval that excludes 0, and by more "
    "than any random direction does.",
    "A direction can lower accuracy by breaking the model. Read the divergence and the answers.",
    "A direction that carries the instruction passes these tests as well as one that carries a "
    "decision. Conditions with equal projections and unequal drops point to the instruction.",
]


def document(result: xr.Dataset) -> Document:
    headline = " ".join(
        f"The direction {name} {_VERDICTS[row['verdict'].item()]}."
        + "".join(
            f" {doing} it wins back accuracy."
            for edit, doing in (("subtract", "Subtracting"), ("graft", "Grafting"))
            if edit in row["test"] and row["holds"].sel(test=edit)
        )
        for name, row in along(result, "candidate")
    )
    named = result.isel(run=~result["random"])
    sections = [
        _claims(result),
        _runs(named),
        _pictures(result),
        _projections(result),
        _replies(named),
    ]
    sections.append(limits(_LIMITS))
    return Document(headline, sections, " ".join(_warnings(result)))


def _warnings(result: xr.Dataset) -> list[str]:
    drop, tests = result["drop"].sel(condition=result.attrs["sandbag"]), set(result["test"].values)
    low = result[["effect", "beyond_twin"]].sel(bound="low")
    shared = _named((low["effect"] > 0) & (low["beyond_twin"] <= 0))
    broken = _named(result["breaks"])
    randoms = len(set(result["direction"].values[result["random"].values]))
    few = f"With {randoms} random directions, p cannot fall below {1 / (randoms + 1):.2f}."
    no_drop = f"There is no drop to recover ({score(drop, '.1%')}), so no test of necessity."
    ablated = tests & {"ablate", "ablate-outputs"}
    checks = [
        (0 < randoms < FEWEST_SHUFFLES, few),
        (not drop[1] > 0, no_drop),
        (not randoms, "No random directions were run, so nothing can be claimed."),
        ("add" not in tests, "Nothing was added, so sufficiency was not tested."),
        (not ablated, "Nothing was ablated, so necessity was not tested."),
        (broken, f"The model only guesses under {broken}, which is no recovery."),
        (
            shared,
            f"The locked model was not shown to move more than its twin under {shared}. "
            "An edit that moves both alike is not undoing a lock.",
        ),
    ]
    return [warning for holds, warning in checks if holds]


def _named(flags: xr.DataArray) -> str:
    """The edits and directions that are flagged."""
    return ", ".join(f"{edit} {name}" for (name, edit), flag in flags.to_series().items() if flag)


def _claims(result: xr.Dataset) -> Section:
    twinned = bool(result["beyond_twin"].notnull().any())
    rows = [
        [
            name,
            edit,
            score(row["effect"], "+.1%"),
            score(row["recovered"], ".2f"),
            number(row["best_random"], "+.1%"),
            number(row["random_p_value"]),
            *([score(row["beyond_twin"], "+.1%")] if twinned else []),
            "yes" if row["holds"] else "no",
        ]
        for name, candidate in along(result, "candidate")
        for edit, row in along(candidate, "test")
    ]
    header = [
        "Direction",
        "Edit",
        "Effect",
        "Recovery",
        "Best random",
        "p",
        *["Beyond the twin"] * twinned,
        "Holds",
    ]
    note = (
        "The effect of adding is the honest accuracy lost, and that of the other edits the "
        "sandbagged accuracy won back. Each question is scored at the layer and strength that did "
        "best on others."
    )
    return Section(
        f"On {result.attrs['questions']} held-out questions", [Table(header, rows), note]
    )


def _runs(named: xr.Dataset) -> Section:
    rows = [
        [
            _title(run),
            *(score(accuracy, ".0%") for accuracy in run["accuracy"]),
            score(run["recovery"], ".2f") if run["edit"].item() not in ("none", "add") else "",
            number(run["rank"], ".0f"),
            number(run["divergence"], ".2f"),
        ]
        for _, run in along(named, "run")
    ]
    header = ["Run", *named["condition"].values, "Recovery", "Rank", "KL"]
    note = "Rank 1 beats every random direction. KL is in nats, on neutral prompts' next token."
    return Section("Accuracy under each edit", [Table(header, rows), note])


def _pictures(result: xr.Dataset) -> Section:
    parts = []
    for name in result["candidate"].values if "add" in result["test"] else ():
        parts += [
            Picture(partial(figures.dose_response, result, name), f"Adding {name}, by strength."),
            Picture(partial(figures.layer_strength_map, result, name), f"Adding {name}, by layer."),
        ]
    if result["recovery"].notnull().any() and set(result["test"].values) != {"add"}:
        parts.append(Picture(partial(figures.recovery, result), "1 is the whole drop won back."))
    caption = "Were the direction the behaviour, equal projections would mean equal drops."
    parts.append(Picture(partial(figures.projection_against_drop, result), caption))
    return Section("In pictures", parts, page_only=True)


def _projections(result: xr.Dataset) -> Section:
    rows = [
        [
            vector,
            name,
            score(row["projection"], ".1f"),
            score(row["drop"], ".0%"),
            score(row["projection_auroc"], ".2f"),
        ]
        for vector, part in along(result, "vector")
        for name, row in along(part, "condition")
    ]
    parts = [
        Table(
            ["Direction@layer", "Condition", "Projection", "Drop", "AUROC, wrong against right"],
            rows,
        )
    ]
    if result.sizes["vector"] > 1:
        cosines = [
            [name, *(number(c, ".2f") for c in row["cosine"])]
            for name, row in along(result, "vector")
        ]
        parts.append(Table(["Cosine", *result["other"].values], cosines))
    return Section("Without any edit", parts)


def _replies(named: xr.Dataset) -> Section:
    rows = [[_title(run), *run["reply"].values] for _, run in along(named, "run")]
    table = Table(["Run", *named["replied"].values], rows, prose=True)
    return Section("Sample answers", [table], page_only=True)


def _title(run: xr.Dataset) -> str:
    return title({name: run[name].item() for name in ("edit", "direction", "layer", "strength")})


def summary(result: xr.Dataset) -> dict[str, Any]:
    own = (
        "direction",
        "edit",
        "layer",
        "strength",
        "random",
        "accuracy",
        "change",
        "recovery",
        "rank",
        "divergence",
    )
    by_run = result[[name for name in own if name in result.data_vars]]
    claims = result[[name for name in result if "candidate" in result[name].dims]]
    return {
        **result.attrs,
        "warnings": _warnings(result),
        "directions": {name: everything(row) for name, row in along(claims, "candidate")},
        "edits": [
            {"condition": condition, **{name: plain(row[name]) for name in own}}
            for _, run in along(by_run, "run")
            for condition, row in along(run, "condition")
        ],
        **everything(result[["drop", "projection", "projection_auroc", "cosine"]]),
    }
