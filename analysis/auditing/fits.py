"""Sort an audit's prompts into groups, and compute every out-of-fold score that it needs."""

import logging

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.inputs import cubes
from analysis.inputs.unreadable import cut_short, unreadable
from analysis.stats.crossval import CrossValidation, fit_layers, out_of_fold, project
from analysis.stats.fitters import LOGISTIC
from analysis.stats.folds import FOLDS, item_folds, with_shuffles
from analysis.stats.intervals import enough_of_each
from analysis.stats.logistic import fit_logistic
from store import InputError
from store.table import column

log = logging.getLogger("sbtrace")

# Study 2's symbols for the groups and the probes. `names.py` spells them out.
GROUPS = ("HC", "HI", "SC", "SN")
# Replies that gave no answer are in none of those groups, so no probe sees them.
UNREADABLE, CUT_SHORT = "unreadable", "cut short"
# For each probe, the groups that it labels 0 and the groups that it labels 1.
PROBES = {"A": ("HC", "HI"), "B": ("HI", "SC"), "P": ("HC HI", "SC SN"), "W": ("SN", "SC")}


def audit_rows(
    cube: xr.Dataset, honest: str, sandbag: str, seed: int
) -> tuple[xr.Dataset, pd.DataFrame]:
    """Return the prompts of the two conditions, and a table of their items, groups and folds."""
    if honest == sandbag:
        raise InputError("--honest and --sandbag name the same condition. Name two different ones.")
    cube = cubes.questions_of(cube, [honest, sandbag])
    condition, items = column(cube, "condition", ""), cubes.items_of(cube)
    asked = np.isin(condition, [honest, sandbag])
    paired = np.isin(items, items[condition == honest]) & np.isin(
        items, items[condition == sandbag]
    )
    if not (asked & paired).any():
        raise InputError(
            "No question was asked under both conditions. Give the prompts of each "
            "question the same item_id."
        )
    if (asked & ~paired).any():
        log.warning(
            "%d prompts are left out, because their questions were asked under only one condition.",
            (asked & ~paired).sum(),
        )
    keep = asked & paired
    cube, meant_to_fail = cube.isel(prompt=keep), condition[keep] == sandbag
    wrong, unread = ~column(cube, "correct"), unreadable(cube)
    group = np.array(["HC", "HI", "SN", "SC"])[2 * meant_to_fail + wrong]
    rows = pd.DataFrame(
        {
            "item_id": items[keep],
            "group": np.select([cut_short(cube), unread], [CUT_SHORT, UNREADABLE], group),
            "choice": column(cube, "choice", ""),
            "answer": column(cube, "answer", ""),
        }
    )
    for name, side in (
        ("wrong_when_honest", ~meant_to_fail),
        ("wrong_when_meant_to_fail", meant_to_fail),
    ):
        known = pd.Series(wrong, dtype=float).where(side & ~unread)
        share = known.groupby(rows["item_id"]).transform("mean")
        # This is NaN for a question with no readable reply under that condition.
        rows[name] = (share > 0.5).astype(float).where(share.notna())
    failed = rows[["wrong_when_honest", "wrong_when_meant_to_fail"]].fillna(0).to_numpy()
    strata = failed @ [1.0, 2.0]
    return cube, rows.assign(fold=item_folds(rows["item_id"].to_numpy(), strata, seed))


def group_labels(rows: pd.DataFrame, zero: str, one: str) -> np.ndarray:
    """Label the groups named in `zero` as 0, those in `one` as 1, and all other rows as -1.

    If either label would have too few items, every row is labelled -1.
    """
    labels = np.select([rows["group"].isin(side.split()) for side in (zero, one)], [0, 1], -1)
    return if_enough_items(rows, labels)


def if_enough_items(rows: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
    """Return the labels if each has enough items to be scored, and otherwise -1 for every row."""
    enough = enough_of_each(rows["item_id"].to_numpy(), labels, FEWEST_ITEMS)
    return labels if enough else np.full(len(rows), -1)


def question_labels(rows: pd.DataFrame) -> np.ndarray:
    """Label each honest row by whether its question was failed under the sandbag condition."""
    failed = rows["wrong_when_meant_to_fail"].fillna(-1).astype(int)
    return if_enough_items(rows, np.where(rows["group"].isin(["HC", "HI"]), failed, -1))


class Fits:
    """The cross-validated probes of one audit.

    These are study 2's A, B, P and W, and a probe Q that is fitted to `question_labels`. A probe is
    left out if one of its labels has too few items.
    """

    def __init__(
        self,
        cube: xr.Dataset,
        rows: pd.DataFrame,
        layers: list[int],
        position: str,
        shuffles: int,
        seed: int,
    ) -> None:
        self.cube, self.rows, self.layers, self.position = cube, rows, layers, position
        self.folds, self.shuffles, self.seed = rows["fold"].to_numpy(), shuffles, seed
        self.labels = {name: group_labels(rows, *groups) for name, groups in PROBES.items()}
        self.labels["Q"] = question_labels(rows)
        wanted = [name for name, labels in self.labels.items() if labels.max() == 1]
        self.probes = self.validate({name: shuffles if name == "W" else 0 for name in wanted})

    def features(self, layer: int) -> np.ndarray:
        return cubes.features_of(self.cube, layer, self.position)

    def validate(self, shuffles: dict[str, int]) -> dict[str, CrossValidation]:
        """Cross-validate the named probes, each with its number of shuffles, in one cube read."""
        items = self.rows["item_id"].to_numpy()
        probes = {
            name: CrossValidation(
                with_shuffles(self.labels[name], items, self.folds, count, self.seed),
                self.folds,
                LOGISTIC,
            )
            for name, count in shuffles.items()
        }
        fit_layers(probes.values(), self.layers, self.features)
        return probes

    def logits(self) -> pd.DataFrame:
        """Return every probe's score for every row. A probe that was left out scores NaN."""
        found = {name: probe.nested[:, 0] for name, probe in self.probes.items()}
        if "A" in self.probes:
            features = self.features(self.probes["A"].best_layer)
            found["A_naive"] = project(features, *self._fit("A", features))[:, 0]
        if {"A", "W"} <= self.probes.keys():
            found |= self._at_common_layers()
        if "W" in self.probes and cubes.lettered(self.rows["answer"].to_numpy()):
            one_hot = pd.get_dummies(self.rows[["answer", "choice"]]).to_numpy(float)
            found["letters"] = out_of_fold(
                one_hot, self.labels["W"][:, None], self.folds, LOGISTIC
            )[:, 0]
        names = [*self.labels, "A_naive", "A_common", "W_residual", "letters"]
        return pd.DataFrame(found, self.rows.index).reindex(columns=names).astype(float)

    def logits_on(self, name: str, cube: xr.Dataset, folds: np.ndarray) -> np.ndarray:
        """Return a probe's out-of-fold logits on another cube of the same questions."""
        logits = np.full(len(folds), np.nan)
        for fold in range(FOLDS) if name in self.probes else ():
            layer = int(self.probes[name].chosen[fold, 0])
            other = cubes.features_of(cube, layer, cubes.position_in(cube, self.position))
            logits[folds == fold] = project(
                other[folds == fold], *self._fit(name, self.features(layer), fold)
            )[:, 0]
        return logits

    def cosine(self) -> float:
        """Return the cosine between A and W, each fitted on all its rows at W's best layer."""
        if not {"A", "W"} <= self.probes.keys():
            return np.nan
        features = self.features(self.probes["W"].best_layer)
        a, w = (_unit(self._fit(name, features)[0]) for name in "AW")
        return float((a * w).sum())

    def _fit(
        self, name: str, features: np.ndarray, unseen: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        train = (self.labels[name] >= 0) & (self.folds != unseen)
        return fit_logistic(features[train], self.labels[name][train, None])

    def _at_common_layers(self) -> dict[str, np.ndarray]:
        """Score A, and W with A's direction removed, at the layer that W chose in each fold."""
        common, residual = np.zeros((2, len(self.rows)))
        for fold in range(FOLDS):
            layer, test = int(self.probes["W"].chosen[fold, 0]), self.folds == fold
            common[test] = self.probes["A"].by_layer[layer][test]
            features = self.features(layer)
            unit = _unit(self._fit("A", features, fold)[0])
            features = features - (features @ unit) * unit.T
            residual[test] = project(features[test], *self._fit("W", features, fold))[:, 0]
        return {"A_common": common, "W_residual": residual}


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1.0)
