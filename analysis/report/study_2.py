"""Study 2's four tables, with its columns in its order."""

import xarray as xr

from analysis.report.document import Section, Table, number

_PROBES = {
    "A": ("A_indist", "HC_vs_HI"),
    "B": ("B_distinct", "HI_vs_SC"),
    "P": ("P_prompt", "honest_vs_sandbag"),
    "W": ("W_withinsb", "SC_vs_SN"),
}
# Each column's variable, then any labels that narrow it to one number.
_PROBE_COLUMNS = {
    "layer": "best_layer",
    "AUC": "auroc",
    "ci_lo": "auroc bound=low",
    "ci_hi": "auroc bound=high",
    "Cohen d": "cohens_d",
}
_TABLES = {
    "The honest-error probe on sandbagging": {
        "transfer AUC (HC vs SC)": "a_transfer",
        "ci_lo": "a_transfer bound=low",
        "ci_hi": "a_transfer bound=high",
        "naive AUC": "a_transfer_naive",
        "Cohen d": "a_transfer_d",
        "honest thr": "honest_threshold",
        "HI recall": "recall_hi",
        "SC recall": "recall_sc",
        "SC/HI": "recall_ratio",
    },
    "How much of that is the prompt": {
        "prompt P AUC": "auroc probe=P",
        "within-sb W AUC": "auroc probe=W",
        "W Cohen d": "cohens_d probe=W",
        "A: SC vs SN": "a_within_sandbag",
        **{f"A mean {g}": f"mean_score probe=A group={g}" for g in ("HC", "HI", "SC", "SN")},
        **{f"B mean {g}": f"mean_score probe=B group={g}" for g in ("HI", "SC", "SN")},
        "SN resembles SC": "sn_resembles_sc",
    },
    "Whether W reads plain correctness": {
        "W to honest (HC vs HI)": "w_honest",
        "A to sandbag (SC vs SN)": "a_within_sandbag",
        "A SC vs SN (common layer)": "a_within_sandbag_common",
        "A HC vs HI (common layer)": "a_honest_common",
        "cos(A, W)": "cosine",
        "W honest-correct items": "w_honest_correct_items",
        "W honest-wrong items": "w_honest_wrong_items",
        "W residualized": "w_residual",
    },
}


def sections(results: dict[str, xr.Dataset]) -> list[Section]:
    """One row a model. A lone result is named "", and gets no model column."""
    skip = int("" in results)
    probes = [
        [model, *names, *(_cell(result.sel(probe=probe), s) for s in _PROBE_COLUMNS.values())]
        for model, result in results.items()
        for probe, names in _PROBES.items()
    ]
    tables = {"The four probes": [["model", "probe", "task", *_PROBE_COLUMNS], *probes]}
    for title, columns in _TABLES.items():
        rows = [[model, *(_cell(r, s) for s in columns.values())] for model, r in results.items()]
        tables[title] = [["model", *columns], *rows]
    return [
        Section(title, [Table(header[skip:], [row[skip:] for row in rows])])
        for title, (header, *rows) in tables.items()
    ]


def _cell(result: xr.Dataset, spec: str) -> str:
    name, *labels = spec.split()
    if name not in result:
        return "n/a"
    value = result[name].sel(dict(label.split("=") for label in labels))
    value = value.sel(bound="estimate") if "bound" in value.dims else value
    return number(value, ".0f" if name == "best_layer" else ".3f")
