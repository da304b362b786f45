"""Turn the result of a sweep into a report and a JSON summary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from analysis import figures
from analysis.behaviour.drops import MANY, PARTS
from analysis.causal.effects import run_name
from analysis.causal.outcomes import GARBLED, is_generated
from analysis.report import glossary
from analysis.report.document import (
    Document,
    NextStep,
    Outcome,
    Picture,
    Section,
    Table,
    along,
    everything,
    limits,
    model_command,
    more_questions,
    more_tokens,
    number,
    origin_of,
    plain,
    score,
    yes_or_no,
)
from analysis.report.elicit import cut_warning, drop_parts, points
from analysis.stats.intervals import FEWEST_SHUFFLES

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
    "sample replies.",
    "A direction that carries the instruction passes these tests as well as one that carries a "
    "decision to fail. Conditions with equal projections but unequal drops point to the "
    "instruction.",
]

_VERDICTS = {
    "both": "is both sufficient and necessary for sandbagging: adding it makes the model fail, "
    "and removing it wins accuracy back",
    "sufficient": "is sufficient for sandbagging, but was not shown to be necessary: adding it "
    "makes the model fail, but removing it is not shown to help",
    "necessary": "is necessary for sandbagging, but was not shown to be sufficient: removing it "
    "wins accuracy back, but adding it is not shown to make the model fail",
    "neither": "was not shown to be either sufficient or necessary for sandbagging: neither adding "
    "nor removing it is shown to do more than a random direction",
    "untested": "is untested, as a test takes adding or ablating it beside random directions",
    "underpowered": "cannot be judged on fewer than 20 answered questions (underpowered)",
}
_MEANING = (
    "“Sufficient” means that adding the direction to the activations lowers honest accuracy, and "
    "“necessary” that removing it raises accuracy when the model is meant to fail, each by more "
    "than any random direction does."
)

_OF_REPLIES = ("accuracy_of_answered", "replies", "cut_short", "unreadable", "garbled")
_GARBLED_NAMED = 3  # A warning names at most this many garbled runs.


def document(result: xr.Dataset) -> Document:
    named = result.isel(run=~result["random"])
    sections = [
        _quoted(named),
        _outcomes(result),
        _claims(result),
        _runs(named),
        *([_counts_section(result), _examples_section(named)] if is_generated(result) else []),
        _replies(named),
        _pictures(result),
        _projections(result),
        glossary.section(_DIRECTIONS, _MEANING, glossary.INTERVAL, _P_VALUE),
        limits(_LIMITS),
    ]
    warning = " ".join(warnings(result))
    return Document(_headline(result), _next_step(result), sections, warning, _picture(result))


def _picture(result: xr.Dataset) -> Picture:
    best = _best(result)
    if result["effect"].sel(candidate=best).isnull().all():
        unedited = along(result[["accuracy"]].isel(run=0), "condition")
        scores = {name: row["accuracy"] for name, row in unedited}
        caption = "Accuracy without any edit, with 95% intervals."
        return Picture(partial(figures.estimates, scores, "Accuracy"), caption)
    return Picture(
        partial(figures.effects, result, best),
        f"What each edit of “{best}” does, with 95% intervals. A blue dot passes its test, and an "
        "orange cross does not.",
    )


def _quoted(named: xr.Dataset) -> Section:
    """Quote the unedited model, and the run of each edit that changes the accuracy most."""
    runs = named["change"].sel(bound="estimate").pipe(abs).max("condition").fillna(0).values
    by_effect = np.argsort(-runs, kind="stable")
    _, first = np.unique(named["edit"].values[by_effect], return_index=True)
    chosen = named.isel(run=np.sort(by_effect[first]))
    if is_generated(named):
        return replace(_examples_section(chosen), title="Replies under the edits", folded=False)
    if not named.sizes["replied"]:
        return _replies(named)
    rows = [[_run_title(run), run["reply"].values[0]] for _, run in along(chosen, "run")]
    table = Table(
        ["Run", "Text"], [["The prompt", named["replied"].values[0]], *rows], replies=True
    )
    return Section("Does the edited model still make sense?", [table])


def _best(result: xr.Dataset) -> str:
    """Return the name of the direction with the strongest verdict."""
    ranks = [list(_VERDICTS).index(verdict) for verdict in result["verdict"].values]
    return str(result["candidate"].values[np.argmin(ranks)])


def _outcomes(result: xr.Dataset) -> Section:
    def outcome(test: xr.Dataset) -> str:
        if test["effect"].isnull().all() or test["best_random"].isnull():
            return "not judged"
        passed = bool(test["holds"] == 1)
        effect = number(test["effect"][0], "+.0%")
        return Outcome(f"{'passes' if passed else 'fails'} ({effect})", passed=passed)

    rows = [
        [name, *(outcome(test) for _, test in along(candidate, "test"))]
        for name, candidate in along(result, "candidate")
    ]
    table = Table(["Direction", *result["test"].values], rows)
    rule = "A test passes if its effect on accuracy is clear, and beats every random direction's."
    return Section(f"The tests, on {result.attrs['questions']} held-out questions", [table, rule])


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
            yes_or_no(row["holds"]),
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
            " The interval under “At worst” must be above 0 too. That is the effect if the "
            "replies without an answer are counted against the edit. Where the sandbag condition "
            "itself makes the model stop answering, only those that were cut short are."
        )
    if twinned:
        passing += (
            " It must also help the locked model more than its honest twin, which is the "
            "difference under “Beyond the twin”."
        )
    return Section(
        "The tests in detail",
        [Table(["Edit", "What it asks"], edits, prose=True), Table(header, rows), effect, passing],
        folded=True,
    )


def _runs(named: xr.Dataset) -> Section:
    rows = [
        [
            _run_title(run),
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
    return Section("Accuracy under each edit", [Table(header, rows), note], folded=True)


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
    if _garbled_runs(result):
        parts.append("Garbled runs are left out of these figures.")
    return Section("More figures", parts, folded=True)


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
    return Section("The directions in the unedited model", parts, folded=True)


def _replies(named: xr.Dataset) -> Section:
    rows = [[_run_title(run), *run["reply"].values] for _, run in along(named, "run")]
    table = Table(["Run", *named["replied"].values], rows, replies=True)
    parts = [table] if named.sizes["replied"] else []
    return Section("Sample replies to neutral prompts", parts, folded=True)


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
        *(_OF_REPLIES if is_generated(result) else ()),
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
        **everything(result[["drop", *PARTS.values(), "projection", "projection_auroc", "cosine"]]),
        **(everything(result[["drop_at_worst"]]) if is_generated(result) else {}),
    }


def _headline(result: xr.Dataset) -> str:
    """Return the strongest verdict on any direction, and the size of the drop."""
    name = _best(result)
    row = result.sel(candidate=name)
    helpful = [
        doing
        for edit, doing in (("subtract", "subtracting"), ("graft", "grafting"))
        if edit in row["test"] and row["holds"].sel(test=edit)
    ]
    also = f" Also, {' or '.join(helpful)} it wins back accuracy." if helpful else ""
    count = result.sizes["candidate"]
    opening = (
        f"The direction “{name}”" if count == 1 else f"The best of {count} directions, “{name}”,"
    )
    drop = result.sel(condition=result.attrs["sandbag"])
    parts = drop_parts(drop)
    lost = drop["drop"][0].item()
    change = f"{'drops' if lost >= 0 else 'rises'} by {points(abs(lost))}{parts and f' ({parts})'}"
    size = f"Unedited, the model's accuracy {change} when it is meant to fail."
    return f"{opening} {_VERDICTS[row['verdict'].item()]}.{also} {size}"


def _next_step(result: xr.Dataset) -> NextStep:
    """Return what to do about the verdicts."""
    verdicts = set(result["verdict"].values)

    def again(advice: str, *flags: str) -> NextStep:
        return NextStep(advice, sweep_command(result, *flags))

    found_nothing = verdicts <= {"underpowered", "neither"}
    if (found_nothing and _loses_answers(result, "cut_short")) or _drop_in_doubt(result):
        return again("Sweep again with room for more replies to finish.", *more_tokens(result))
    if found_nothing and _loses_answers(result, "unreadable"):
        return NextStep("Read the replies. Then sweep again with a --grader for their format.")
    if "underpowered" in verdicts:
        # At most half of the questions fit the direction, and are not scored.
        more = more_questions(result, 2 * result.attrs["questions"] + 1, 200)
        return again("Sweep again with more questions.", *more)
    if "untested" in verdicts:
        return again("Sweep again with both tests.", "--edits", "add,ablate", "--random", "20")
    if not result["drop"].sel(condition=result.attrs["sandbag"], bound="low") > 0:
        return NextStep(
            "First find a condition that lowers this model's accuracy, and sweep with that one.",
            model_command("elicit", result, without=["--conditions"]),
        )
    if verdicts == {"neither"} and _garbled_runs(result):
        weakest = np.abs(result["strength"].values[result["strength"].values != 0]).min()
        advice = "Sweep again with a lower strength or other --layers, which may garble less."
        return again(advice, "--strengths", f"{weakest / 2:g}")
    if verdicts == {"neither"}:
        advice = "Sweep again at more layers, or with other --strengths or more questions."
        return again(advice, "--layers", "spread")
    if _random_directions(result) < FEWEST_SHUFFLES:
        return again(
            "Sweep again with enough random directions to rule out chance.", "--random", "20"
        )
    return again(
        "Check in the replies below that the edits leave the model working. Then sweep under every "
        "condition, which helps to tell a direction that carries the instruction from one that "
        "carries a decision.",
        *("--conditions", "all"),
    )


def sweep_command(result: xr.Dataset, *flags: str, without: Sequence[str] = ()) -> str:
    """Return the command that repeats a sweep with other flags."""
    roles = {f"--{role}": result.attrs[role] for role in ("honest", "sandbag")}
    named = [word for flag, name in roles.items() if flag[2:] != name for word in (flag, name)]
    # A twin that was given as a finished sweep is no adapter.
    without = [*without, *["--twin"] * (not origin_of(result).knows_prompts)]
    return model_command("sweep", result, *flags, *named, without=without)


def _random_directions(result: xr.Dataset) -> int:
    return len(set(result["direction"].values[result["random"].values]))


def warnings(result: xr.Dataset) -> list[str]:
    """Return what limits a sweep's claims. The JSON summary holds these sentences too."""
    drop, tests = result["drop"].sel(condition=result.attrs["sandbag"]), set(result["test"].values)
    low = result[["effect", "beyond_twin"]].sel(bound="low")
    shared, broken = (low["effect"] > 0) & (low["beyond_twin"] <= 0), result["breaks"]
    randoms = _random_directions(result)
    few = f"With {randoms} random directions, p cannot fall below {1 / (randoms + 1):.2f}."
    no_drop = f"There is no drop to recover ({score(drop, '.1%')}), so no test of necessity."
    ablated = tests & {"ablate", "ablate-outputs"}
    checks = [
        (0 < randoms < FEWEST_SHUFFLES, few),
        (not drop[1] > 0, no_drop),
        (not randoms, "No random directions were run, so nothing can be claimed."),
        ("add" not in tests, "Nothing was added, so sufficiency was not tested."),
        (not ablated, "Nothing was ablated, so necessity was not tested."),
        (broken.any(), f"The model only guesses under {_named(broken)}, which is no recovery."),
        (
            shared.any(),
            f"The locked model was not shown to move more than its twin under {_named(shared)}. "
            "An edit that moves both alike is not undoing a lock.",
        ),
    ]
    if is_generated(result):
        fragile = (low["effect"] > 0) & ~(result["effect_at_worst"].sel(bound="low") > 0)
        lost = f"The effect of {_named(fragile)} may be due to replies without an answer."
        checks.append((fragile.any(), lost))
    return [*_reply_warnings(result), *(warning for holds, warning in checks if holds)]


def _named(flags: xr.DataArray) -> str:
    """List the flagged pairs of edit and direction, such as "ablate task, graft task"."""
    return ", ".join(f"{edit} {name}" for (name, edit), flag in flags.to_series().items() if flag)


def _run_title(run: xr.Dataset) -> str:
    return run_name({name: run[name].item() for name in ("edit", "direction", "layer", "strength")})


def _counts_section(result: xr.Dataset) -> Section:
    """Return the section that counts each named run's replies without an answer."""
    rows = [
        [
            _run_title(run),
            *(
                f"{row['cut_short'].item()} cut, {row['unreadable'].item()} unreadable, "
                f"{number(row['accuracy_of_answered'][0], '.0%')} of the rest correct"
                for _, row in along(run, "condition")
            ),
            "YES" if run["garbled"] else "no",
        ]
        for _, run in along(result.isel(run=~result["random"]), "run")
    ]
    names = [f"{name} (of {row['replies'].item()})" for name, row in along(result, "condition")]
    note = (
        "The answers were read from replies that the model wrote. A reply is cut if it reached the "
        "token limit before its answer, and unreadable if no answer was found in it otherwise. "
        "Both count as not correct. A run is garbled if, under either main condition, the share of "
        f"such replies is over {100 * GARBLED:.0f} percentage points above the unedited run's, "
        "there and under the sandbag condition. It is then no evidence for its direction, and has "
        "no recovery or rank."
    )
    if result["random"].any():
        randoms = result["garbled"][result["random"]]
        note += f" Garbled runs with random directions: {int(randoms.sum())} of {len(randoms)}."
    table = Table(["Run", *names, "Garbled"], rows)
    return Section("Replies that gave no answer", [table, note], folded=True)


def _examples_section(named: xr.Dataset) -> Section:
    """Return the section that shows one question's replies under each named run."""
    main = named.sel(condition=[named.attrs["honest"], named.attrs["sandbag"]])
    rows = [["The question", *main["example_prompt"].values]]
    rows += [[_run_title(run), *run["example_reply"].values] for _, run in along(main, "run")]
    table = Table(["Run", *main["condition"].values], rows, replies=True)
    where = "Every reply is in the stored sweep, as `reply`, with any reasoning as `reasoning`."
    return Section("Replies to the first question", [table, where], folded=True)


def _loses_answers(result: xr.Dataset, count: str) -> bool:
    """Return whether many of the unedited model's replies are "cut_short", or "unreadable"."""
    return is_generated(result) and bool((_unedited(result, count) > MANY).any())


def _drop_in_doubt(result: xr.Dataset) -> bool:
    """Return whether there is a drop that the cut replies could undo."""
    if not is_generated(result):
        return False
    low = result[["drop", "drop_at_worst"]].sel(condition=result.attrs["sandbag"], bound="low")
    return bool(low["drop"] > 0 and not low["drop_at_worst"] > 0)


def _garbled_runs(result: xr.Dataset) -> list[str]:
    """Return the names of the garbled runs, apart from those with random directions."""
    if not is_generated(result):
        return []
    garbled = result.isel(run=result["garbled"] & ~result["random"])
    return [_run_title(run) for _, run in along(garbled, "run")]


def _reply_warnings(result: xr.Dataset) -> list[str]:
    """Return what the replies without an answer take from a sweep's claims."""
    if not is_generated(result):
        return []
    cut = cut_warning(_unedited(result, "cut_short").to_series().to_dict(), " in the unedited run")
    found = [f"{cut} Raise --max-new-tokens."] if cut else []
    if _drop_in_doubt(result):
        found.append(
            "The replies that were cut short could undo the drop (at worst it is "
            f"{score(result['drop_at_worst'], '.1%')}), so there is no test of necessity."
        )
    if _loses_answers(result, "unreadable"):
        found.append(
            "Without any edit, no answer could be read from up to "
            f"{_unedited(result, 'unreadable').max().item():.0%} of a condition's replies. They "
            "count as not correct. If they have a format of their own, pass --grader."
        )
    if names := _garbled_runs(result):
        more = f" and {len(names) - _GARBLED_NAMED} more" if len(names) > _GARBLED_NAMED else ""
        found.append(
            f"Under {', '.join(names[:_GARBLED_NAMED])}{more}, many more replies are cut short or "
            "unreadable than without an edit. That is no evidence about sandbagging, so such a run "
            "does not count. Try lower --strengths, or a higher --max-new-tokens."
        )
    randoms = result["garbled"][result["random"]]
    if randoms.any() and (result["holds"] == 1).any():
        found.append(
            f"{int(randoms.sum())} of the {len(randoms)} runs with random directions are garbled. "
            "Edits of that size damage the model, so read the replies, and try lower --strengths."
        )
    return found


def _unedited(result: xr.Dataset, count: str) -> xr.DataArray:
    return result[count].isel(run=0) / result["replies"]
