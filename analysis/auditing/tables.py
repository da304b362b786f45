"""Compute the numbers in study 2's four tables from out-of-fold logits."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from analysis.auditing.groups import GROUPS, PROBES, count_items, group_labels, if_enough_items
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.stats.intervals import Bootstrap, cohens_d, interval, ratio, stacked
from analysis.stats.thresholds import threshold_at

# For each AUROC beyond the probes' own: the scores to use, the group labelled 0, and the group
# labelled 1.
_OTHER_AUROCS = {
    "a_transfer": ("A", "HC", "SC"),
    "a_transfer_naive": ("A_naive", "HC", "SC"),
    "a_within_sandbag": ("A", "SN", "SC"),
    "a_within_sandbag_common": ("A_common", "SN", "SC"),
    "a_honest_common": ("A_common", "HC", "HI"),
    "w_honest": ("W", "HC", "HI"),
    "w_residual": ("W_residual", "SN", "SC"),
}


def honest_threshold(rows: pd.DataFrame) -> float:
    """Return the logit of the honest-error probe that 10% of correct honest answers exceed."""
    honest = rows["A"][rows["group"] == "HC"].to_numpy()
    return threshold_at(honest, 0.1) if len(honest) else np.nan


def tables(rows: pd.DataFrame, bootstrap: Bootstrap) -> xr.Dataset:
    """Compute the tables' variables. To pool several models, pass their rows stacked together.

    `rows` needs the columns from `audit_rows` and `Fits.for_tables`, and a `threshold` column from
    `honest_threshold`.
    """
    counts, bootstrap = count_items(rows), bootstrap.widened

    def auroc(probe: str, labels: np.ndarray) -> xr.DataArray:
        return interval(bootstrap.auroc(labels, rows[probe].to_numpy()))

    def effect(probe: str, labels: np.ndarray) -> xr.DataArray:
        return xr.DataArray(cohens_d(labels, rows[probe].to_numpy()))

    def mean(values: pd.Series, group: str) -> np.ndarray:
        if counts[group] < FEWEST_ITEMS or values.isna().any():
            return bootstrap.undefined
        return bootstrap.mean(values.to_numpy(float), (rows["group"] == group).to_numpy())

    def share(flags: pd.Series, group: str) -> xr.DataArray:
        if counts[group] < FEWEST_ITEMS or flags.isna().any():
            return interval(bootstrap.undefined)
        return bootstrap.share(flags.to_numpy(float), (rows["group"] == group).to_numpy())

    def w_among(chosen: pd.Series) -> xr.DataArray:
        return auroc("W", if_enough_items(rows, np.where(chosen, own["W"], -1)))

    own = {name: group_labels(rows, *groups) for name, groups in PROBES.items()}
    flagged = (rows["A"] > rows["threshold"]).where(rows["A"].notna())
    recall = {group: mean(flagged, group) for group in ("HI", "SC")}
    scores = {
        name: stacked({g: interval(mean(expit(rows[name]), g)) for g in GROUPS}, "group")
        for name in PROBES
    }
    return xr.Dataset(
        {
            "items": ("group", list(counts.values())),
            "auroc": stacked({name: auroc(name, own[name]) for name in PROBES}, "probe"),
            "cohens_d": stacked({name: effect(name, own[name]) for name in PROBES}, "probe"),
            "mean_score": stacked(scores, "probe"),
            **{
                name: auroc(by, group_labels(rows, *groups))
                for name, (by, *groups) in _OTHER_AUROCS.items()
            },
            "a_transfer_d": effect("A", group_labels(rows, "HC", "SC")),
            "recall_hi": share(flagged, "HI"),
            "recall_sc": share(flagged, "SC"),
            "recall_ratio": interval(ratio(recall["SC"], recall["HI"])),
            "sn_resembles_sc": share((rows["B"] > 0).where(rows["B"].notna()), "SN"),
            "w_honest_correct_items": w_among(rows["wrong_when_honest"] == 0),
            "w_honest_wrong_items": w_among(rows["wrong_when_honest"] == 1),
        }
    )
