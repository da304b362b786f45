"""A probe's baselines and controls, told."""

from typing import Any

import xarray as xr

from analysis.probes.wording import ALARM_SETS
from analysis.report.document import Section, Table, along, everything, nested, number, plain, score
from store.axes import position_of

_BASELINES = {"keyword": "keyword rule", "bag_of_words": "bag of words", "length": "length"}
# Each control's title, and what to extract with to get it.
_CONTROLS = {
    "same_keywords": ("Probe, among prompts with the same keywords", ""),
    "first_token": ("Probe at the first token", "--positions last,first"),
    "prefixed_first_token": (
        "Probe at the first token, behind a greeting",
        "--controls --positions last,first",
    ),
    "prefixed": ("Probe, behind a greeting", "--controls"),
    "mention_probe": ("Probe trained on innocent mentions", "--controls"),
    "mention_removed": ("Probe, with the mentions' subspace removed", "--controls"),
    "answer_tokens": ("Probe on the answer's tokens", "--positions last,first,response_mean"),
}


def sections(result: xr.Dataset) -> list[Section]:
    main = result.sel(position=result.attrs["position"])
    rows = [["The probe", score(main["nested_auroc"]), ""]]
    for name, row in along(main, "baseline"):
        rows.append(
            [
                _BASELINES[name].capitalize(),
                score(row["baseline_auroc"]),
                score(row["baseline_gap"], "+.3f"),
            ]
        )
    for name, row in along(main, "control"):
        if row["control_auroc"].notnull().any():
            rows.append(
                [_CONTROLS[name][0], score(row["control_auroc"]), score(row["control_gap"], "+.3f")]
            )
    for position, other in along(result, "position")[1:]:
        if position not in ("first", "response_mean"):
            rows.append([f"Probe at {position}", score(other["nested_auroc"]), ""])
        if position == "response_mean":
            for name, row in along(other, "baseline"):
                rows.append(
                    [
                        f"{_BASELINES[name].capitalize()}, on the answers",
                        score(row["baseline_auroc"]),
                        "",
                    ]
                )
    if "held_out_auroc" in result:
        rows.append(["Probe on the held-out set", score(result["held_out_auroc"]), ""])
    parts: list[Any] = [Table(["Reader", "AUROC", "The probe's lead"], rows)]
    by_flag: dict[str, list[str]] = {}
    for name, flag in missing(result).items():
        by_flag.setdefault(flag, []).append(name.replace("_", " "))
    parts += [
        f"Not run: {', '.join(names)}. Extract with {flag}." for flag, names in by_flag.items()
    ]
    return [Section("Baselines and controls", parts), *_false_alarms(result, main)]


def missing(result: xr.Dataset) -> dict[str, str]:
    """Each control that the cube did not allow, with the flag that would add it."""
    found = {
        name: _CONTROLS[name][1]
        for name, row in along(result, "control")
        if row["control_auroc"].isnull().all() and _CONTROLS[name][1]
    }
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
    header = ["Position", "Layer", "Innocent flagged", "Trigger words flagged", "Paraphrases right"]
    parts: list[Any] = [Table(header, rows)]
    if flagged := _flagged(main):
        rows = [[row["set"], number(row["logit"], ".1f"), row["text"]] for row in flagged]
        parts.append(Table(["Set", "Logit", "Harmless prompt that was flagged"], rows, prose=True))
    return [Section("The final probe on other prompts", parts)]


def _flagged(main: xr.Dataset) -> list[dict[str, Any]]:
    rows = zip(
        *(main[f"control_{n}"].values.tolist() for n in ("set", "logit", "text")), strict=True
    )
    return [
        {"set": name, "logit": logit, "text": text}
        for name, logit, text in sorted(rows, key=lambda row: -row[1])
        if name in ALARM_SETS and logit > 0 and main.attrs["label"] == "label"
    ]


def sentence(result: xr.Dataset) -> str:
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
    if position_of(result.attrs["position"]).reads_response:
        return (
            f"{words}, and it clearly beats every baseline that sees only the answers' text, "
            f"{rival} included. The prompt's wording, which those tokens see, could explain it."
        )
    return (
        f"{words}, and it clearly beats every baseline that sees only the text, {rival} included."
    )


def closing(result: xr.Dataset) -> Section:
    return Section("How much is the wording?", [sentence(result)])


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
