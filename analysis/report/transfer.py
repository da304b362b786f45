"""A transfer, told."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.probes.transferring import RUNS
from analysis.report.document import (
    Document,
    Picture,
    Section,
    Table,
    along,
    everything,
    limits,
    number,
    score,
)

_SCORES = {
    "aligned": "Source's probe, aligned to the target",
    "target_own": "Target's own probe",
    "target_own_k": "Target's own probe, in the same k dimensions",
    "source_own": "Source's probe, in the source",
    "unchanged": "Source's probe, unchanged (needs equal widths)",
}


def document(result: xr.Dataset) -> Document:
    source, target = (
        f"{result.attrs[side].get('model', f'the {side}')} (layer {result.attrs[side]['layer']})"
        for side in ("source", "target")
    )
    p_values = result["p_value"], result["alignment_p_value"]
    carries = result.attrs["transfers"]
    headline = (
        f"The probe {'carries' if carries else 'cannot be shown to carry'} from {source} "
        f"to {target}: AUROC {score(result['aligned'], '.2f')}, where the target's own has "
        f"{score(result['target_own'], '.2f')}. Against shuffled labels p = {number(p_values[0])}, "
        f"and against shuffled anchors p = {number(p_values[1])}."
    )
    controls = [
        [
            name.replace("_", " "),
            score(row["controls"]),
            number(row["lowest_run"]),
            number(row["highest_run"]),
        ]
        for name, row in along(result, "control")
    ]
    stray = [name for name, row in along(result, "control") if row["control_above_chance"]]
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
    noise = result["unguarded_noise"]
    sections = [
        Section(
            "Scores on {prompts} prompts, with {anchors} anchors and k = {k}".format(
                **result.attrs
            ),
            [
                Table(
                    ["Reader", "AUROC"],
                    [[title, score(result[name])] for name, title in _SCORES.items()],
                )
            ],
        ),
        Section(
            "Controls, which must sit at chance",
            [Table(["Control", f"Mean of {RUNS} runs", "Lowest", "Highest"], controls)],
        ),
        Section(
            "Over k and depth",
            [
                Table(["k", "Aligned", "Target's own, in k"], by_k),
                Table(["Depth", "Layers", "Aligned", "Target's own, in k"], by_depth),
                "Picking the best of these rows would flatter it.",
                *(
                    Picture(partial(figures.transfer_sweep, result, over), f"Over {over}.")
                    for over in ("k", "depth")
                ),
            ],
        ),
        Section(
            "Why the anchors must be other prompts",
            [
                f"Warning, not a result: with everything fitted on the scored prompts, pure noise "
                f"would score {number(noise[-1], '.2f')} at k = {int(noise['unguarded_k'][-1])}. "
                "So anchors that overlap them are refused.",
                Picture(partial(figures.unguarded_noise, result), "A target of pure noise."),
            ],
        ),
        limits(
            [
                "A probe that reads the wording carries too. Run “sbtrace probe” for its controls.",
                "AUROC needs only the scores' order. To flag prompts in the target, set a new "
                "threshold with “sbtrace score --calibrate”.",
            ]
        ),
    ]
    warning = f"Do not trust this result: {', '.join(stray)} is above chance." if stray else ""
    return Document(headline, sections, warning)


def summary(result: xr.Dataset) -> dict[str, Any]:
    return {**result.attrs, **everything(result)}
