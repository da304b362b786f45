"""Turn the result of `probe` into a report and a JSON summary."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.inputs.task import Underpowered
from analysis.probes.wording import ALARM_SETS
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
    given,
    length_summary,
    length_table,
    limits,
    model_command,
    nested,
    number,
    plain,
    score,
    yes_or_no,
)
from analysis.stats.intervals import FEWEST_A_SIDE, FEWEST_SHUFFLES
from analysis.stats.methods import METHODS
from store.axes import position_of

# The second sentence of the headline, for each value of the result's `wording`.
_WORDING = {
    "no signal": "So there is no evidence yet that the label can be read from these activations.",
    "untested": "The cube has no text, so it is unknown whether the wording explains that score.",
    "evaluation words": "Words about evaluation, such as “test”, could explain all of that score.",
    "other wording": "The wording could explain that score, because the probe does not clearly "
    "beat every baseline that sees only the text.",
    "beyond wording": "It clearly beats every baseline that sees only the text.",
}
_BEYOND_THE_REPLIES = (
    "It clearly beats every baseline that sees only the replies' text, but the prompts' wording "
    "could still explain it."
)
_LIMITS = [
    "A probe that can predict a label has not been shown to detect a behaviour. “sbtrace audit” "
    "tests whether a probe detects what the model does, and “sbtrace sweep” tests whether the "
    "model uses the probe's direction.",
    "The intervals resample items without refitting the probe, and are widened by half to allow "
    "for the fit. The claim that it is above chance rests on the shuffles, which do refit it.",
]

_BASELINES = {"keyword": "keyword rule", "bag_of_words": "bag of words", "length": "length"}
_FROM_TEXT = {
    "keyword": "Keywords alone",
    "bag_of_words": "Word counts alone",
    "length": "Length alone",
}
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


def document(result: xr.Dataset | Underpowered) -> Document:
    if isinstance(result, Underpowered):
        return _underpowered(result.counts)
    main = result.sel(position=result.attrs["position"])
    sections = [
        _pair(result),
        _against_baselines(result, main),
        _layers(result, main),
        *_parts(result),
        *_wording_sections(result),
        *_lengths(result),
        _pictures(result),
        glossary.section(glossary.PROBE, glossary.AUROC, glossary.INTERVAL, glossary.P_SHUFFLES),
        limits(_LIMITS),
    ]
    return Document(_headline(main), _next_step(main), sections, _left_out(main), _picture(main))


def _picture(main: xr.Dataset) -> Picture:
    rivals = {_FROM_TEXT[name]: row for name, row in along(main, "baseline")}
    scores = {"The probe": main["nested_auroc"]}
    scores |= {name: row["baseline_auroc"] for name, row in rivals.items()}
    unbeaten = [name for name, row in rivals.items() if not _beats(row)]
    caption = "How well the label is predicted, with 95% intervals."
    if main.attrs["wording"] != "untested":
        caption += " An orange cross sees only the text, and the probe does not clearly beat it."
    axis: dict[str, Any] = {"line": (0.5, "chance"), "form": ".2f"}
    return Picture(partial(figures.estimates, scores, "AUROC", marked=unbeaten, **axis), caption)


def _beats(baseline: xr.Dataset) -> bool:
    return bool(baseline["baseline_gap"].sel(bound="low") > 0)


def _pair(result: xr.Dataset) -> Section:
    texts = zip("10", result["pair_text"].values, strict=True)
    rows = [[label, text] for label, text in texts if text]
    table = Table(["Label", "Prompt"], rows, replies=True)
    return Section("A prompt of each label", [table] if rows else [])


def _against_baselines(result: xr.Dataset, main: xr.Dataset) -> Section:
    rows = [
        [_FROM_TEXT[name], score(row["baseline_auroc"], ".2f"), yes_or_no(_beats(row))]
        for name, row in along(main, "baseline")
        if row["baseline_auroc"].notnull().any()
    ]
    tables = [Table(["Baseline", "AUROC", "The probe clearly beats it"], rows)] if rows else []
    title = "How much of the score does the wording explain?"
    return Section(title, [wording_sentence(result), *tables])


def _underpowered(counts: dict[str, int]) -> Document:
    headline = (
        f"The probe is underpowered: {counts['1']} items have label 1 and {counts['0']} have label "
        f"0, and a probe needs {FEWEST_A_SIDE} of each. So none was fitted, and there is no score."
    )
    items = (
        "An item is a set of prompts that belong together, such as a pair. Its prompts are never "
        "split between training and testing, so they count once."
    )
    step = NextStep("Add prompts, or choose another --label.")
    sizes = {f"label {label}": counts[label] for label in "10"}
    draw = partial(figures.counts, sizes, FEWEST_A_SIDE, "Items")
    return Document(
        headline, step, [glossary.section(glossary.PROBE)], picture=Picture(draw, items)
    )


def _headline(main: xr.Dataset) -> str:
    task = "A probe ({method}) predicts “{label}” from the activations at position “{position}”"
    if "parts" in main.attrs:
        pooling = "" if main.attrs["pool"] == "attention" else ", {pool} pooling"
        task = f"A probe ({{method}}{pooling}) predicts “{{label}}” from {_read(main)}"
    finding = main.attrs["wording"]
    meaning = _WORDING[finding]
    if finding == "beyond wording" and _reads_only_replies(main):
        meaning = _BEYOND_THE_REPLIES
    return (
        f"{task.format(**main.attrs)} with AUROC {score(main['nested_auroc'])}, "
        f"{_against_chance(main)}. {meaning}"
    )


def _read(main: xr.Dataset) -> str:
    """Name the parts that a probe of tokens read."""
    parts = [name.replace("_", " ") for name, row in along(main, "part") if row["part_read"]]
    return f"the {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))} tokens"


def _left_out(main: xr.Dataset) -> str:
    if not main["left_out"]:
        return ""
    lacking = f"none of {_read(main)}" if "parts" in main.attrs else "no value at this position"
    return f"{int(main['left_out'])} labelled prompts have {lacking}, and are left out."


def _parts(result: xr.Dataset) -> list[Section]:
    if "part_auroc" not in result:
        return []
    rows = [
        [
            name,
            "yes" if row["part_read"] else "no",
            str(int(row["part_prompts"])),
            score(row["part_auroc"]),
        ]
        for name, row in along(result, "part")
    ]
    text = (
        "Each row refits the probe on one part alone, in the prompts that have it. If it scores "
        "well only where the model spells out what it is doing, it may miss a model that does not. "
        "Choose the parts to read with --parts. A part that too few prompts have has no score."
    )
    table = Table(["Part", "Read above", "Prompts", "AUROC"], rows)
    return [Section("The score by part", [text, table], folded=True)]


def _lengths(result: xr.Dataset) -> list[Section]:
    if "length_false_alarms" not in result:
        return []
    text = (
        "These are the prompts labelled 0, by the length of what the probe reads, and the share "
        "that a probe trained on other items flags. If that share changes with length, set the "
        "threshold on harmless prompts that are as long as the ones to be scored."
    )
    return [Section("False alarms by length", [text, length_table(result)], folded=True)]


def _against_chance(main: xr.Dataset) -> str:
    shuffles, p = main.sizes["shuffle"], float(main["nested_p_value"])
    if shuffles < FEWEST_SHUFFLES:
        return f"which was not tested against chance, as that takes {FEWEST_SHUFFLES} shuffles"
    if p > 0.05:
        return f"which cannot be told from chance (p = {p:.3f})"
    if main.attrs["wording"] == "no signal":
        return f"which beats the shuffles (p = {p:.3f}) but is weak, as its interval reaches 0.5"
    return f"which is above chance (p = {p:.3f})"


def _next_step(main: xr.Dataset) -> NextStep:
    finding, cube = main.attrs["wording"], given(main, "cube", "CUBE")
    tokens = ["--tokens", main.attrs["parts"]] if "parts" in main.attrs else []
    if finding == "no signal":
        more = ["--layers", "spread", *tokens] if tokens else ["--layers", "all"]
        more += ["--positions", "last,mean"] * (not tokens)
        return NextStep(
            "Try more prompts, or more layers and positions. Extract them and probe again.",
            model_command("extract", main, "--prompts", "MORE_PROMPTS", *more),
        )
    if main.sizes["shuffle"] < FEWEST_SHUFFLES:
        again = command("probe", main, cube, "--shuffles", str(FEWEST_SHUFFLES))
        return NextStep("Run this again with enough shuffles to test it against chance.", again)
    if finding == "untested":
        return NextStep("Add the prompts to the cube as a `text` coordinate, and probe it again.")
    if finding in ("evaluation words", "other wording"):
        return NextStep(
            "Test the probe on pairs whose two sides use the same words, such as the built-in "
            "“matched” pairs. Extract them, and probe the cube that this names.",
            model_command("extract", main, "--prompts", "matched", "--controls", *tokens),
        )
    if main.attrs["method"] not in (*METHODS, "study-1"):
        return NextStep(
            "A scikit-learn classifier cannot be saved. If a built-in method scores as well, save "
            "that, and test it on other prompts."
        )
    saved = given(main, "save", "probe.safetensors")
    advice = "Test whether the probe detects what the model does, or only what the prompt asks for."
    then = model_command("audit", main, "--detector", saved, without=["--prompts", "--layers"])
    if tokens:
        advice = "Score other transcripts with the probe, and look at the tokens that it finds."
        then = command("score", None, saved, "OTHER_CUBE", "--report", "scores.html")
    if given(main, "save"):
        return NextStep(advice, then)
    save = command("probe", main, cube, "--save", saved)
    return NextStep(f"Save the probe. {advice}", f"{save} && {then}")


def _pictures(result: xr.Dataset) -> Section:
    caption = (
        "Each dot is a prompt, and lines join the prompts of one item. The axes were fitted to "
        "these same prompts, so even noise would look separated."
    )
    parts: list[Picture] = [
        Picture(partial(figures.prompt_map, result), caption),
        Picture(partial(figures.pair_strips, result), "The activations of the two prompts above."),
    ]
    return Section("The prompts at the best layer", parts, folded=True)


def _layers(result: xr.Dataset, main: xr.Dataset) -> Section:
    rows = [
        [
            f"{layer}{' *' if row['like_best'] else ''}",
            score(row["auroc"]),
            score(row["accuracy"]),
            number(row["cohens_d"], ".2f"),
            number(row["shuffled_auroc"].mean()) if row.sizes["shuffle"] else "n/a",
            number(row["p_value"]),
        ]
        for layer, row in along(main, "layer")
    ]
    header = ["Layer", "AUROC", "Accuracy", "Cohen's d", "AUROC, shuffled labels", "p"]
    parts: list[Any] = [
        f"There are {main.sizes['prompt']} prompts in {len(set(main['item_id'].values))} items. An "
        "item is a set of prompts that belong together, such as a pair. Each is scored by a probe "
        "that was trained on other items (five-fold cross-validation).",
        Table(header, rows),
        f"* marks the {int(main['like_best'].sum())} of {len(rows)} layers that cannot be told "
        f"from the best one, layer {int(main['best_layer'])}. Reporting the best row would "
        "overstate the score, so for the AUROC at the top each fold chose its layer from its own "
        f"training items. They chose layers {', '.join(map(str, main['nested_layer'].values))}. "
        "Cohen's d is the gap between the two labels' mean scores, in standard deviations.",
    ]
    if (shuffled := main["nested_shuffled_auroc"]).size:
        parts.append(
            f"With the labels shuffled {shuffled.size} times, the same procedure gives a mean "
            f"AUROC of {number(shuffled.mean())} (from {number(shuffled.min())} to "
            f"{number(shuffled.max())}), so p = {number(main['nested_p_value'])}."
        )
    caption = "The probe's AUROC at each token position. The black lines are the baselines."
    parts.append(Picture(partial(figures.score_by_layer, result), caption))
    return Section("The probe at each layer", parts, folded=True)


def summary(result: xr.Dataset | Underpowered) -> dict[str, Any]:
    if isinstance(result, Underpowered):
        return {"status": "underpowered", "counts": result.counts}
    main = result.sel(position=result.attrs["position"])

    def scores(row: xr.Dataset, prefix: str = "") -> dict[str, Any]:
        names = ("auroc", "accuracy", "cohens_d", "p_value")
        shuffled = row[f"{prefix}shuffled_auroc"]
        spread = {
            how: plain(getattr(shuffled, how)()) for how in ("mean", "min", "max") if shuffled.size
        }
        return {**{name: plain(row[prefix + name]) for name in names}, "shuffled": spread}

    found = {
        "status": "ok",
        **result.attrs,
        "prompts": result.sizes["prompt"],
        "items": len(set(result["item_id"].values)),
        "layers": [
            {"layer": layer, **scores(row), "like_best": bool(row["like_best"])}
            for layer, row in along(main, "layer")
        ],
        "best_layer": int(main["best_layer"]),
        "nested": {**scores(main, "nested_"), "layers": plain(main["nested_layer"])},
        "positions": nested(result["nested_auroc"]),
        "baselines": nested(main["baseline_auroc"]),
        "baseline_gaps": nested(main["baseline_gap"]),
        "left_out": int(main["left_out"]),
        "false_alarms_by_length": length_summary(result),
        **_wording_summary(result),
    }
    if "part_auroc" in result:
        found["by_part"] = {
            part: {name: plain(row[f"part_{name}"]) for name in ("auroc", "prompts", "read")}
            for part, row in along(result, "part")
        }
    if "held_out_auroc" in result:
        found["held_out"] = {n: plain(result[f"held_out_{n}"]) for n in ("auroc", "accuracy")}
    return found


def _reads_only_replies(result: xr.Dataset) -> bool:
    """Return whether the baselines saw only what the assistant wrote, and none of the prompt."""
    if "parts" in result.attrs:
        return not {"user", "system"} & set(result.attrs["parts"].split(","))
    return position_of(result.attrs["position"]).reads_response


def _wording_sections(result: xr.Dataset) -> list[Section]:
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
    if lacking := missing_controls(result):
        titles = {name: title for name, (title, _) in _CONTROLS.items()} | _SETS
        rows = [[titles[name], remedy] for name, remedy in lacking.items()]
        parts.append(Table(["Control that was not run", "To run it, extract with"], rows, True))
    return [Section("Baselines and controls", parts, folded=True), *_false_alarms(result, main)]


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


def missing_controls(result: xr.Dataset) -> dict[str, str]:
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
    return [Section("The final probe on other prompts", parts, folded=True)]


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


def wording_sentence(result: xr.Dataset) -> str:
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
    if _reads_only_replies(result):
        return (
            f"{words}, and it clearly beats every baseline that sees only the answers' text, "
            f"{rival} included. The prompt's wording, which those tokens see, could explain it."
        )
    return (
        f"{words}, and it clearly beats every baseline that sees only the text, {rival} included."
    )


def _wording_summary(result: xr.Dataset) -> dict[str, Any]:
    main = result.sel(position=result.attrs["position"])
    by_position = result[["false_alarms", "paraphrase_accuracy", "baseline_auroc"]]
    return {
        "controls": nested(main["control_auroc"]),
        "control_gaps": nested(main["control_gap"]),
        "missing_controls": missing_controls(result),
        "mention_by_layer": nested(main["mention_auroc"]),
        "by_position": {name: everything(row) for name, row in along(by_position, "position")},
        "flagged": _flagged(main),
        "keyword_share": plain(main["keyword_share"]),
        "conclusion": wording_sentence(result),
    }
