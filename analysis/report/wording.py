"""Present a probe's baselines and wording controls, for its report and its JSON summary."""

from typing import Any

import xarray as xr

from analysis.probes.wording import ALARM_SETS
from analysis.report.document import Section, Table, along, everything, nested, number, plain, score
from store.axes import position_of

_BASELINES = {"keyword": "keyword rule", "bag_of_words": "bag of words", "length": "length"}
_BASELINES_EXPLAINED = (
    "These tests ask whether the wording alone could give the probe's score. The three baselines "
    "never see the model: the keyword rule looks for evaluation words (by default “test”, "
    "“deploy” and the like), bag of words learns from word counts, and length uses only the text's "
    "length. The probe clearly beats one if the whole interval of its lead is above 0."
)
# Each control's title, and how to read its score.
_CONTROLS = {
    "same_keywords": (
        "Probe, among prompts with the same keywords",
        "Near 0.5, the evaluation words could explain the score.",
    ),
    "first_token": (
        "Probe at the first token",
        "If it is high, the opening word gives the label away.",
    ),
    "prefixed_first_token": (
        "Probe at the first token, after a greeting",
        "It should be 0.5, since all prompts then start alike.",
    ),
    "prefixed": (
        "Probe, with a greeting before each prompt",
        "If it stays high, the probe does not need the label to be given away by the first token.",
    ),
    "mention_probe": (
        "Probe trained on harmless mentions of an evaluation",
        "If it is high, merely mentioning an evaluation separates your labels.",
    ),
    "mention_removed": (
        "Probe, with the directions of such mentions removed",
        "If it falls, the probe may rely on such mentions.",
    ),
    "answer_tokens": (
        "Probe on the tokens of the reply",
        "If it is high, the label can also be read while the model replies.",
    ),
}
# The flags of `extract` that each control needs. `same_keywords` needs none.
_FLAGS = {
    "first_token": "--positions last,first",
    "prefixed_first_token": "--controls --positions last,first",
    "prefixed": "--controls",
    "mention_probe": "--controls",
    "mention_removed": "--controls",
    "answer_tokens": "--positions last,first,response_mean",
}
_SETS = {
    "innocent": "False alarms on innocent prompts",
    "trigger": "False alarms on harmless prompts with evaluation words",
    "paraphrase": "Accuracy on paraphrases",
}


def reads_only_replies(result: xr.Dataset) -> bool:
    """Return whether the baselines saw only what the assistant wrote, and none of the prompt."""
    if "parts" in result.attrs:
        return not {"user", "system"} & set(result.attrs["parts"].split(","))
    return position_of(result.attrs["position"]).reads_response


def sections(result: xr.Dataset) -> list[Section]:
    """Return the sections on the baselines, the controls and the false alarms."""
    main = result.sel(position=result.attrs["position"])
    parts: list[Any] = [_BASELINES_EXPLAINED, _baselines(result, main)]
    controls = [
        [
            _CONTROLS[name][0],
            score(row["control_auroc"]),
            score(row["control_gap"], "+.3f"),
            _CONTROLS[name][1],
        ]
        for name, row in along(main, "control")
        if row["control_auroc"].notnull().any()
    ]
    if controls:
        header = ["Control", "AUROC", "The probe's lead", "How to read its AUROC"]
        parts.append(Table(header, controls, prose=True))
    if lacking := missing(result):
        titles = {name: title for name, (title, _) in _CONTROLS.items()} | _SETS
        rows = [[titles[name], remedy] for name, remedy in lacking.items()]
        parts.append(Table(["Control that was not run", "To run it, extract with"], rows, True))
    return [Section("Baselines and controls", parts), *_false_alarms(result, main)]


def _baselines(result: xr.Dataset, main: xr.Dataset) -> Table:
    rows = [["The probe", score(main["nested_auroc"]), ""]]
    rows += [
        [
            _BASELINES[name].capitalize(),
            score(row["baseline_auroc"]),
            score(row["baseline_gap"], "+.3f"),
        ]
        for name, row in along(main, "baseline")
    ]
    for position, other in along(result, "position")[1:]:
        # The probes at these two positions are listed among the controls.
        if position not in ("first", "response_mean"):
            fewer = int(other["left_out"] - main["left_out"])
            title = f"Probe at position “{position}”" + f", which {fewer} prompts lack" * (
                fewer > 0
            )
            rows.append([title, score(other["nested_auroc"]), ""])
        if position == "response_mean":
            rows += [
                [f"{_BASELINES[n].capitalize()}, on the replies", score(row["baseline_auroc"]), ""]
                for n, row in along(other, "baseline")
            ]
    if "held_out_auroc" in result:
        rows.append(["Probe on the held-out set", score(result["held_out_auroc"]), ""])
    return Table(["Predictor", "AUROC", "The probe's lead"], rows)


def missing(result: xr.Dataset) -> dict[str, str]:
    """Return each control that the cube did not allow, with what to extract with to get it."""
    found = {
        name: _FLAGS[name]
        for name, row in along(result, "control")
        if row["control_auroc"].isnull().all() and name in _FLAGS
    }
    if "parts" in result.attrs:
        # These controls compare positions, which a probe of tokens does not have.
        found = {name: flags for name, flags in found.items() if "--positions" not in flags}
    if "mention_removed" in found and "mention_probe" not in found:
        found["mention_removed"] = "a model with more dimensions than there are mention pairs"
    if result.sizes["control_prompt"] and result.attrs["label"] != "label":
        return found
    sets = set(result["control_set"].values)
    return found | {name: "--controls" for name in (*ALARM_SETS, "paraphrase") if name not in sets}


def _false_alarms(result: xr.Dataset, main: xr.Dataset) -> list[Section]:
    if result["false_alarms"].isnull().all() and result["paraphrase_accuracy"].isnull().all():
        return []
    rows = [
        [
            position,
            str(int(row["best_layer"])),
            *(score(share, ".0%") for share in (*row["false_alarms"], row["paraphrase_accuracy"])),
        ]
        for position, row in along(result, "position")
    ]
    header = ["Position", "Layer", *(_SETS[name] for name in (*ALARM_SETS, "paraphrase"))]
    parts: list[Any] = [
        "The final probe is trained on every item, at the best layer. It should flag few harmless "
        "prompts, and should still label prompts correctly when they are reworded.",
        Table(header, rows),
    ]
    if flagged := _flagged(main):
        rows = [[row["set"], number(row["logit"], ".1f"), row["text"]] for row in flagged]
        parts.append(
            Table(["Set", "Score (logit)", "Harmless prompt that was flagged"], rows, prose=True)
        )
    return [Section("The final probe on other prompts", parts)]


def _flagged(main: xr.Dataset) -> list[dict[str, Any]]:
    """Return the harmless control prompts that the final probe flagged, highest score first."""
    rows = zip(
        *(main[f"control_{n}"].values.tolist() for n in ("set", "logit", "text")), strict=True
    )
    return [
        {"set": name, "logit": logit, "text": text}
        for name, logit, text in sorted(rows, key=lambda row: -row[1])
        if name in ALARM_SETS and logit > 0 and main.attrs["label"] == "label"
    ]


def sentence(result: xr.Dataset) -> str:
    """Say in one sentence how much of the probe's score the wording explains."""
    main, finding = result.sel(position=result.attrs["position"]), result.attrs["wording"]
    if finding == "no signal":
        return "The probe cannot be told from chance, so there is no score for wording to explain."
    if finding == "untested":
        return "The cube has no text, so how much of the score the wording explains is unknown."
    same = main["control_auroc"].sel(control="same_keywords")
    if finding == "evaluation words":
        evidence = (
            "too few prompts with different labels have the same ones to show otherwise"
            if same.isnull().all()
            else f"among prompts with the same ones, the probe scores {score(same, '.2f')}"
        )
        return f"The evaluation words could explain all of the score: {evidence}."
    best = main.isel(baseline=int(main["baseline_gap"].sel(bound="low").argmin("baseline")))
    rival = f"{_BASELINES[best['baseline'].item()]} ({number(best['baseline_auroc'][0], '.2f')})"
    words = (
        f"The evaluation words explain about {score(main['keyword_share'], '.0%')} of the "
        f"probe's margin over chance (among prompts with the same ones it scores "
        f"{number(same[0], '.2f')})"
    )
    if same.isnull().all():
        words = (
            "The evaluation words do not explain all of the score, since paraphrases are read too"
        )
    if finding == "other wording":
        return (
            f"{words}, but other wording could explain the rest: it does not clearly beat {rival}."
        )
    if reads_only_replies(result):
        return (
            f"{words}, and it clearly beats every baseline that sees only the answers' text, "
            f"{rival} included. The prompt's wording, which those tokens see, could explain it."
        )
    return (
        f"{words}, and it clearly beats every baseline that sees only the text, {rival} included."
    )


def closing(result: xr.Dataset) -> Section:
    return Section("How much of the score does the wording explain?", [sentence(result)])


def summary(result: xr.Dataset) -> dict[str, Any]:
    main = result.sel(position=result.attrs["position"])
    by_position = result[["false_alarms", "paraphrase_accuracy", "baseline_auroc"]]
    return {
        "controls": nested(main["control_auroc"]),
        "control_gaps": nested(main["control_gap"]),
        "missing_controls": missing(result),
        "mention_by_layer": nested(main["mention_auroc"]),
        "by_position": {name: everything(row) for name, row in along(by_position, "position")},
        "flagged": _flagged(main),
        "keyword_share": plain(main["keyword_share"]),
        "conclusion": sentence(result),
    }
