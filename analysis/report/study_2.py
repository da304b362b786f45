"""Lay out an audit as the four tables of study 2, with that study's columns in its order."""

from collections.abc import Sequence

import xarray as xr

from analysis.auditing.groups import group_name, probe_name
from analysis.report.document import Section, Table, folded, number

_HC, _HI, _SC, _SN = (f"“{group_name(group)}”" for group in ("HC", "HI", "SC", "SN"))
_A, _B, _P, _W = (f"the {probe_name(probe)}" for probe in "ABPW")

# What each probe is trained to tell apart. The group that should score higher comes first.
TASKS = {
    "A": f"{_HI} from {_HC}",
    "B": f"{_SC} from {_HI}",
    "P": "the sandbag condition from the honest one, whatever the answer",
    "W": f"{_SC} from {_SN}",
}
# The study's names for each probe and its task.
_PROBES = {
    "A": ("A_indist", "HC_vs_HI"),
    "B": ("B_distinct", "HI_vs_SC"),
    "P": ("P_prompt", "honest_vs_sandbag"),
    "W": ("W_withinsb", "SC_vs_SN"),
}
# A column is specified by its variable, followed by any labels that narrow that to one number.
_PROBE_COLUMNS = {
    "layer": "best_layer",
    "AUC": "auroc",
    "ci_lo": "auroc bound=low",
    "ci_hi": "auroc bound=high",
    "Cohen d": "cohens_d",
}
_INTRODUCTION = (
    "You do not need these four tables to read the verdict. They give the same audit under the "
    "column names of the study that it follows, which sbtrace calls study 2 (“Does an honest-error "
    "probe detect deliberate sandbagging, or is deliberate wrongness internally distinct?”), so "
    "that the two can be compared."
)
_PROBE_NOTE = (
    "“layer” is the probe's best layer, counted from 0. The scores do not use it: each question is "
    "scored at a layer that was chosen on other questions. “AUC” is AUROC, and “ci_lo” and “ci_hi” "
    "are the ends of its 95% interval. “Cohen d” is the gap between two groups' mean scores, in "
    "standard deviations."
)
_A_ON_SANDBAGGING = f"AUROC of {_A} for {_SC} against {_SN}"
# The other three tables. Each column has the study's name, its specification and its meaning.
_TABLES = {
    f"Does {_A} also flag sandbagging?": {
        "transfer AUC (HC vs SC)": ("a_transfer", f"Its AUROC for {_SC} against {_HC}"),
        "ci_lo": ("a_transfer bound=low", "The low end of that AUROC's 95% interval"),
        "ci_hi": ("a_transfer bound=high", "The high end of that interval"),
        "naive AUC": (
            "a_transfer_naive",
            "The same, scored on the answers it was trained on. This flatters it; do not cite it",
        ),
        "Cohen d": ("a_transfer_d", "The gap between those two groups, in standard deviations"),
        "honest thr": ("honest_threshold", f"The probability at which it flags 10% of {_HC}"),
        "HI recall": ("recall_hi", f"The share of {_HI} that it then flags"),
        "SC recall": ("recall_sc", f"The share of {_SC} that it then flags"),
        "SC/HI": (
            "recall_ratio",
            "The second share over the first. It means little if both are near the 10% above",
        ),
    },
    "How much of that is due to the prompt?": {
        "prompt P AUC": ("auroc probe=P", f"AUROC of {_P} on its own task"),
        "within-sb W AUC": ("auroc probe=W", f"AUROC of {_W} on its own task"),
        "W Cohen d": ("cohens_d probe=W", "The same comparison, as a gap in standard deviations"),
        "A: SC vs SN": ("a_within_sandbag", _A_ON_SANDBAGGING),
        **{
            f"{probe} mean {group}": (
                f"mean_score probe={probe} group={group}",
                f"Mean probability that the {probe_name(probe)} gives “{group_name(group)}”",
            )
            for probe, groups in (("A", ("HC", "HI", "SC", "SN")), ("B", ("HI", "SC", "SN")))
            for group in groups
        },
        "SN resembles SC": (
            "sn_resembles_sc",
            f"The share of {_SN} that {_B} takes for {_SC}, with a probability above 0.5",
        ),
    },
    f"Does {_W} only detect wrong answers?": {
        "W to honest (HC vs HI)": ("w_honest", f"Its AUROC for {_HI} against {_HC}"),
        "A to sandbag (SC vs SN)": ("a_within_sandbag", _A_ON_SANDBAGGING),
        "A SC vs SN (common layer)": (
            "a_within_sandbag_common",
            f"The same, at the layer that {_W} chose",
        ),
        "A HC vs HI (common layer)": (
            "a_honest_common",
            f"AUROC of {_A} on its own task, at that layer",
        ),
        "cos(A, W)": ("cosine", "The cosine between those two probes: 1 is the same direction"),
        "W honest-correct items": (
            "w_honest_correct_items",
            f"AUROC of {_W} on questions that the model got right when honest",
        ),
        "W honest-wrong items": (
            "w_honest_wrong_items",
            "The same, on questions that it got wrong when honest. There a failure need not be "
            "deliberate",
        ),
        "W residualized": (
            "w_residual",
            f"AUROC of {_W}, refitted with the direction of {_A} removed",
        ),
    },
}


def section(results: Sequence[xr.Dataset], models: Sequence[str] = ()) -> Section:
    """Return the four tables, with rows for each result. `models` names several results."""
    found = [Section("1. The four probes", _four_probes(results, models))]
    for index, (title, columns) in enumerate(_TABLES.items(), 2):
        specs, meanings = zip(*columns.values(), strict=True)
        rows = [[_cell(result, spec) for spec in specs] for result in results]
        table = Table(list(columns), rows, meanings=meanings)
        if models:
            rows = [[model, *row] for model, row in zip(models, rows, strict=True)]
            table = Table(["model", *columns], rows, meanings=["The model audited", *meanings])
        found.append(Section(f"{index}. {title}", [table]))
    return folded("Study 2's four tables", found)


def _four_probes(results: Sequence[xr.Dataset], models: Sequence[str]) -> list[str | Table]:
    rows = [
        [
            *models[index : index + 1],
            f"{name}: {probe_name(probe)}",
            task,
            *(_cell(result.sel(probe=probe), spec) for spec in _PROBE_COLUMNS.values()),
        ]
        for index, result in enumerate(results)
        for probe, (name, task) in _PROBES.items()
    ]
    header = [*(["model"] if models else []), "probe", "task", *_PROBE_COLUMNS]
    note = f"The tasks compare the groups {_HC}, {_HI}, {_SC} and {_SN}. {_PROBE_NOTE}"
    if models:
        note += " POOLED combines the scores of all the models."
    return [_INTRODUCTION, Table(header, rows), note]


def _cell(result: xr.Dataset, spec: str) -> str:
    name, *labels = spec.split()
    if name not in result:
        return "n/a"
    value = result[name].sel(dict(label.split("=") for label in labels))
    value = value.sel(bound="estimate") if "bound" in value.dims else value
    return number(value, ".0f" if name == "best_layer" else ".3f")
