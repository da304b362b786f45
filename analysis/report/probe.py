"""Turn the result of `probe` into a report and a JSON summary."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.inputs.methods import METHODS
from analysis.report import glossary, wording
from analysis.report.document import (
    Document,
    NextStep,
    Picture,
    Section,
    Table,
    along,
    limits,
    model_command,
    nested,
    number,
    plain,
    score,
)
from analysis.report.lengths import length_summary, length_table
from analysis.stats.intervals import FEWEST_SHUFFLES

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
    "The intervals resample items without refitting the probe, and are widened by √2 to allow for "
    "the fit. The claim that it is above chance rests on the shuffles, which do refit it.",
]


def document(result: xr.Dataset) -> Document:
    main = result.sel(position=result.attrs["position"])
    sections = [
        glossary.section(glossary.PROBE, glossary.AUROC, glossary.INTERVAL, glossary.P_SHUFFLES),
        _layers(result, main),
        *_parts(result),
        *wording.sections(result),
        *_lengths(result),
        _pictures(result),
        limits(_LIMITS),
        wording.closing(result),
    ]
    return Document(_headline(main), _next_step(main), sections, _left_out(main))


def _headline(main: xr.Dataset) -> str:
    task = "A probe ({method}) predicts {label!r} from the activations at position “{position}”"
    if "parts" in main.attrs:
        pooling = "" if main.attrs["pool"] == "attention" else ", {pool} pooling"
        task = f"A probe ({{method}}{pooling}) predicts {{label!r}} from {_read(main)}"
    finding = main.attrs["wording"]
    meaning = _WORDING[finding]
    if finding == "beyond wording" and wording.reads_only_replies(main):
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
    return [Section("The score by part", [text, table])]


def _lengths(result: xr.Dataset) -> list[Section]:
    if "length_false_alarms" not in result:
        return []
    text = (
        "These are the prompts labelled 0, by the length of what the probe reads, and the share "
        "that a probe trained on other items flags. If that share changes with length, set the "
        "threshold on harmless prompts that are as long as the ones to be scored."
    )
    return [Section("False alarms by length", [text, length_table(result)])]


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
    finding = main.attrs["wording"]
    tokens = ["--tokens", main.attrs["parts"]] if "parts" in main.attrs else []
    if finding == "no signal":
        return NextStep(
            "Try more prompts, or more layers and positions. Extract them and probe again.",
            model_command(
                "extract",
                main.attrs,
                *("--prompts", "PROMPTS", "--layers", "spread" if tokens else "all"),
                *(tokens or ["--positions", "last,mean"]),
            ),
        )
    if main.sizes["shuffle"] < FEWEST_SHUFFLES:
        return NextStep(f"Run this again with --shuffles {FEWEST_SHUFFLES} or more.")
    if finding == "untested":
        return NextStep("Add the prompts to the cube as a `text` coordinate, and probe it again.")
    if finding in ("evaluation words", "other wording"):
        return NextStep(
            "Test the probe on pairs whose two sides use the same words, such as the built-in "
            "“matched” pairs. Extract them and probe again.",
            model_command("extract", main.attrs, "--prompts", "matched", "--controls", *tokens),
        )
    if main.attrs["method"] not in (*METHODS, "study-1"):
        return NextStep(
            "A scikit-learn classifier cannot be saved. If a built-in method scores as well, save "
            "that, and test it on other prompts."
        )
    if tokens:
        return NextStep(
            "Save the probe with --save probe.safetensors. Then score other transcripts with it, "
            "and look at the tokens that it finds.",
            "sbtrace score probe.safetensors OTHER_CUBE --report scores.html",
        )
    return NextStep(
        "Save the probe with --save probe.safetensors. Then test whether it detects what the "
        "model does, or only what the prompt asks for.",
        model_command("audit", main.attrs, "--detector", "probe.safetensors"),
    )


def _pictures(result: xr.Dataset) -> Section:
    texts = [
        [str(side), text] for side, text in zip((1, 0), result["pair_text"].values, strict=True)
    ]
    caption = (
        "Each dot is a prompt, and lines join the prompts of one item. The axes were fitted to "
        "these same prompts, so even noise would look separated."
    )
    parts: list[Picture | Table] = [
        Picture(partial(figures.prompt_map, result), caption),
        Picture(partial(figures.pair_strips, result), "The activations of the two prompts below."),
        Table(["Label", "Prompt"], texts, prose=True),
    ]
    return Section("The prompts at the best layer", parts, page_only=True)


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
    return Section("The probe at each layer", parts)


def summary(result: xr.Dataset) -> dict[str, Any]:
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
        **wording.summary(result),
    }
    if "part_auroc" in result:
        found["by_part"] = {
            part: {name: plain(row[f"part_{name}"]) for name in ("auroc", "prompts", "read")}
            for part, row in along(result, "part")
        }
    if "held_out_auroc" in result:
        found["held_out"] = {n: plain(result[f"held_out_{n}"]) for n in ("auroc", "accuracy")}
    return found
