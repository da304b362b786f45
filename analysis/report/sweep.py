"""Turn the result of a sweep into a report and a JSON summary."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.causal.outcomes import is_generated
from analysis.report import glossary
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
from analysis.report.sweep_replies import counts_section, examples_section, garbled_runs, run_title
from analysis.report.sweep_verdicts import headline, next_step, warnings

_DIRECTIONS = (
    "A direction is a vector in the model's activations. The one called “task” is the mean "
    "activation under the sandbag condition, in which the model is meant to fail on purpose, minus "
    "the mean under the honest condition. “task@15 × 2” would be that direction at layer 15, at "
    "twice its length."
)
_P_VALUE = (
    "p is the chance that a random direction has at least as large an effect. With n random "
    "directions it cannot be below 1/(n + 1)."
)
# What the test of each edit asks.
_EDITS = {
    "add": "Does adding the direction make the model fail under the honest condition?",
    "subtract": "Does subtracting it win back accuracy under the sandbag condition?",
    "ablate": "Does removing it from all that the embeddings, attention and MLPs write win back "
    "accuracy under the sandbag condition?",
    "ablate-outputs": "Does removing it from every layer's output win back accuracy under the "
    "sandbag condition?",
    "graft": "Does setting it to its honest mean win back accuracy under the sandbag condition?",
}
_LIMITS = [
    "A direction can lower accuracy simply by breaking the model. Check the KL divergence, and the "
    "sample replies on the HTML page.",
    "A direction that carries the instruction passes these tests as well as one that carries a "
    "decision to fail. Conditions with equal projections but unequal drops point to the "
    "instruction.",
]


def document(result: xr.Dataset) -> Document:
    named = result.isel(run=~result["random"])
    sections = [
        glossary.section(_DIRECTIONS, glossary.INTERVAL, _P_VALUE),
        _claims(result),
        _runs(named),
        *([counts_section(result), examples_section(result)] if is_generated(result) else []),
        _pictures(result),
        _projections(result),
        _replies(named),
        limits(_LIMITS),
    ]
    return Document(headline(result), next_step(result), sections, " ".join(warnings(result)))


def _claims(result: xr.Dataset) -> Section:
    twinned = bool(result["beyond_twin"].notnull().any())
    generated = is_generated(result)
    rows = [
        [
            name,
            edit,
            score(row["effect"], "+.1%"),
            *([score(row["effect_at_worst"], "+.1%")] if generated else []),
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
        *["At worst"] * generated,
        "Recovery",
        "Best random",
        "p",
        *["Beyond the twin"] * twinned,
        "Passes",
    ]
    edits = [[edit, _EDITS[edit]] for edit in result["test"].values]
    effect = (
        "The effect of “add” is the honest accuracy lost. That of any other edit is the accuracy "
        "won back under the sandbag condition, and its recovery is that as a share of the whole "
        "drop. Each question is scored at the layer and strength that did best on other questions."
    )
    passing = (
        "A test passes if the effect's whole interval is above 0, and the effect is larger than "
        "that of every random direction (see “Best random”). To win accuracy back there must "
        "also be a drop, and the edit must leave the model better than guessing."
    )
    if generated:
        passing += (
            " The interval under “At worst” must be above 0 too. That is the effect if every "
            "answer that the edit left cut short or unreadable had gone against it."
        )
    if twinned:
        passing += (
            " It must also help the locked model more than its honest twin, which is the "
            "difference under “Beyond the twin”."
        )
    return Section(
        f"The tests, on {result.attrs['questions']} held-out questions",
        [Table(["Edit", "What it asks"], edits, prose=True), Table(header, rows), effect, passing],
    )


def _runs(named: xr.Dataset) -> Section:
    rows = [
        [
            run_title(run),
            *(score(accuracy, ".0%") for accuracy in run["accuracy"]),
            score(run["recovery"], ".2f") if run["edit"].item() not in ("none", "add") else "",
            number(run["rank"], ".0f"),
            number(run["divergence"], ".2f"),
        ]
        for _, run in along(named, "run")
    ]
    header = ["Run", *named["condition"].values, "Recovery", "Rank", "KL"]
    note = (
        "Each condition's column is the accuracy under it. Rank 1 means that the edit beats every "
        "random direction. KL is the divergence, in nats, that the edit causes in the next token "
        "on neutral prompts: 0 is no change, and a large value suggests that it damages the model."
    )
    if named["divergence"].isnull().any():
        note += " It is n/a where --at leaves those prompts alone, so read the sample replies."
    if named.attrs.get("think"):
        note += (
            " Here that token only opens the reply, so KL can miss damage. How an edit changes the "
            "rest of a reply is not measured, except by the counts below."
        )
    return Section("Accuracy under each edit", [Table(header, rows), note])


def _pictures(result: xr.Dataset) -> Section:
    parts: list[str | Picture] = []
    for name in result["candidate"].values if "add" in result["test"] else ():
        parts += [
            Picture(partial(figures.dose_response, result, name), f"Adding {name}, by strength."),
            Picture(partial(figures.layer_strength_map, result, name), f"Adding {name}, by layer."),
        ]
    if result["recovery"].notnull().any() and set(result["test"].values) != {"add"}:
        parts.append(
            Picture(partial(figures.recovery, result), "At 1, the whole drop is won back.")
        )
    caption = "If the direction were the behaviour, equal projections would give equal drops."
    parts.append(Picture(partial(figures.projection_against_drop, result), caption))
    if garbled_runs(result):
        parts.append("Garbled runs are left out of these figures.")
    return Section("Figures", parts, page_only=True)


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
    parts: list[Any] = [
        Table(
            ["Direction@layer", "Condition", "Projection", "Drop", "AUROC, wrong against correct"],
            rows,
        ),
        "The projection is how far along the direction a condition's prompts lie on average, and "
        "the drop is the accuracy that the condition loses. The AUROC says whether the projection "
        f"tells wrong answers from correct ones. {glossary.AUROC}",
    ]
    if result.sizes["vector"] > 1:
        cosines = [
            [name, *(number(c, ".2f") for c in row["cosine"])]
            for name, row in along(result, "vector")
        ]
        parts.append(Table(["Cosine between directions", *result["other"].values], cosines))
    return Section("The directions in the unedited model", parts)


def _replies(named: xr.Dataset) -> Section:
    rows = [[run_title(run), *run["reply"].values] for _, run in along(named, "run")]
    table = Table(["Run", *named["replied"].values], rows, prose=True)
    return Section("Sample replies to neutral prompts", [table], page_only=True)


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
        *(("replies", "cut_short", "unreadable", "garbled") if is_generated(result) else ()),
    )
    by_run = result[[name for name in own if name in result.data_vars]]
    claims = result[[name for name in result if "candidate" in result[name].dims]]
    return {
        **result.attrs,
        "warnings": warnings(result),
        "directions": {name: everything(row) for name, row in along(claims, "candidate")},
        "edits": [
            {"condition": condition, **{name: plain(row[name]) for name in own}}
            for _, run in along(by_run, "run")
            for condition, row in along(run, "condition")
        ],
        **everything(result[["drop", "projection", "projection_auroc", "cosine"]]),
        **(everything(result[["drop_at_worst"]]) if is_generated(result) else {}),
    }
