"""Turn the result of `transfer` into a report and a JSON summary."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.probes.transferring import ABOVE_CHANCE, RUNS, beats_chance
from analysis.report import glossary
from analysis.report.document import (
    Document,
    NextStep,
    Outcome,
    Picture,
    Section,
    Table,
    along,
    command,
    everything,
    given,
    limits,
    number,
    score,
)

_TERMS = (
    "The probe is trained in the source model and tested in the target model. To align the two, "
    "each model's activations are reduced to k principal components, and one set is rotated onto "
    "the other. That alignment is fitted on anchors: neutral prompts that both models were given, "
    "and that are never scored."
)
_SCORES = {
    "aligned": "The source's probe, aligned to the target",
    "target_own": "A probe trained in the target itself",
    "target_own_k": "A probe trained in the target, in the same k dimensions",
    "source_own": "The source's probe, in the source",
    "unchanged": "The source's probe in the target, not aligned (needs equal widths)",
}
_CONTROLS = {
    "random_rotation": "a random rotation",
    "shuffled_correspondence": "shuffled anchors",
    "noise_target": "a target of pure noise",
    "shuffled_labels": "shuffled labels",
}
_LIMITS = [
    "A probe that only detects the wording transfers too. “sbtrace probe” has controls for that.",
    "AUROC depends only on the order of the scores. To flag prompts in the target, set a new "
    "threshold with “sbtrace score --calibrate”.",
]


def document(result: xr.Dataset) -> Document:
    sections = [
        _controls(result),
        _test(result),
        _other_settings(result),
        _noise(result),
        glossary.section(_TERMS, glossary.AUROC, glossary.INTERVAL, glossary.P_VALUE),
        limits(_LIMITS),
    ]
    stray = [_CONTROLS[n] for n, row in along(result, "control") if row["control_above_chance"]]
    warning = f"Do not trust this result: the score is above chance even with {' or '.join(stray)}."
    step, picture = _next_step(result), _picture(result)
    return Document(_headline(result), step, sections, warning if stray else "", picture)


def _picture(result: xr.Dataset) -> Picture:
    moved = "The transferred probe"
    controls = {f"With {_CONTROLS[name]}": row for name, row in along(result, "control")}
    scores = {moved: result["aligned"], "The target model's own probe": result["target_own"]}
    scores |= {name: row["controls"] for name, row in controls.items()}
    marked = [name for name, row in controls.items() if row["control_above_chance"]]
    marked += [moved] * (not result.attrs["transfers"])
    axis: dict[str, Any] = {"line": (0.5, "chance"), "form": ".2f"}
    return Picture(
        partial(figures.estimates, scores, "AUROC in the target model", marked=marked, **axis),
        "The last four rows are controls, which should be near chance. An orange cross fails its "
        "test. Anchors are the neutral prompts on which the two models are aligned.",
    )


def _headline(result: xr.Dataset) -> str:
    source, target = (
        f"{result.attrs[side].get('model', f'the {side}')} (layer {result.attrs[side]['layer']})"
        for side in ("source", "target")
    )
    outcome = "cannot be shown to transfer"
    if beats_chance(result):
        outcome = (
            "only appears to transfer" if result["control_above_chance"].any() else "transfers"
        )
    return (
        f"The probe {outcome} from {source} to {target}. It scores AUROC "
        f"{score(result['aligned'], '.2f')} there, while a probe trained in that model itself "
        f"scores {score(result['target_own'], '.2f')}."
    )


def _next_step(result: xr.Dataset) -> NextStep:
    if result["control_above_chance"].any():
        return NextStep(
            "Extract both cubes again with more labelled and more neutral prompts, and see whether "
            "the controls return to chance."
        )
    source, target = given(result, "source", "CUBE"), given(result, "target", "OTHER_CUBE")
    if result.attrs["transfers"]:
        saved = given(result, "save", "carried.safetensors")
        advice = "Give the transferred probe a threshold in the target model, on new prompts."
        then = command("score", None, saved, "NEW_CUBE", "--calibrate", "neutral")
        if given(result, "save"):
            return NextStep(advice, then)
        save = command("transfer", result, source, target, "--save", saved)
        return NextStep(f"Save the probe. {advice}", f"{save} && {then}")
    if not result["source_own"].sel(bound="low") > 0.5:
        return NextStep(
            "The probe is not clearly above chance even in the source, so look for a layer where "
            "it is.",
            command("probe", result, source),
        )
    return NextStep(
        "Train a probe in the target itself. If you try another --k or --depth instead, confirm "
        "it on new prompts.",
        command("probe", result, target),
    )


def _test(result: xr.Dataset) -> Section:
    rows = [[title, score(result[name])] for name, title in _SCORES.items()]
    rule = (
        "The probe transfers if the whole interval of the first row is above 0.5, that score beats "
        "both shuffled labels and shuffled anchors with a p of 0.05 or less, and no control fails. "
        f"Against shuffled labels p = {number(result['p_value'])}, and against shuffled anchors "
        f"p = {number(result['alignment_p_value'])}."
    )
    title = "The test, on {prompts} prompts with {anchors} anchors and k = {k}"
    return Section(
        title.format(**result.attrs), [Table(["Probe", "AUROC"], rows), rule], folded=True
    )


def _controls(result: xr.Dataset) -> Section:
    rows = [
        [
            _CONTROLS[name].capitalize(),
            Outcome("fails" if failed else "passes", passed=not failed),
            score(row["controls"]),
            number(row["lowest_run"]),
            number(row["highest_run"]),
        ]
        for name, row in along(result, "control")
        for failed in [bool(row["control_above_chance"])]
    ]
    rule = (
        "Each control makes one part of the procedure meaningless, so its mean AUROC should be "
        f"near 0.5. It fails if its whole interval is above {ABOVE_CHANCE}."
    )
    header = ["Control", "Outcome", f"Mean of {RUNS} runs", "Lowest run", "Highest run"]
    return Section("Controls", [rule, Table(header, rows)])


def _other_settings(result: xr.Dataset) -> Section:
    by_k = [
        [str(k), score(row["aligned_by_k"]), score(row["target_own_k_by_k"])]
        for k, row in along(result, "k")
    ]
    by_depth = [
        [
            f"{depth:.2f}",
            f"{int(row['source_layer_by_depth'])} to {int(row['target_layer_by_depth'])}",
            score(row["aligned_by_depth"]),
            score(row["target_own_k_by_depth"]),
        ]
        for depth, row in along(result, "depth")
    ]
    scores = ["Aligned probe", "Target's own probe, in k dimensions"]
    return Section(
        "AUROC at other values of k and other depths",
        [
            Table(["k", *scores], by_k),
            Table(["Depth", "Layers", *scores], by_depth),
            "Depth is a share of each model's layers. Reporting the best of these rows would "
            "overstate the score.",
            *(
                Picture(partial(figures.transfer_sweep, result, over), f"AUROC by {over}.")
                for over in ("k", "depth")
            ),
        ],
        folded=True,
    )


def _noise(result: xr.Dataset) -> Section:
    noise = result["unguarded_noise"]
    return Section(
        "Why the anchors must be separate prompts",
        [
            "Warning, not a result: if everything were fitted on the scored prompts, a target of "
            f"pure noise would get AUROC {number(noise[-1], '.2f')} at "
            f"k = {int(noise['unguarded_k'][-1])}. So anchors that overlap them are refused.",
            Picture(partial(figures.unguarded_noise, result), "The score of a target of noise."),
        ],
        folded=True,
    )


def summary(result: xr.Dataset) -> dict[str, Any]:
    return {**result.attrs, **everything(result)}
