"""An audit's rows, and every out-of-fold score that its tables and its ladder need."""

import logging

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.inputs import cubes
from analysis.stats.crossval import CrossValidation, feed, out_of_fold, project
from analysis.stats.folds import FOLDS, item_folds, with_shuffles
from analysis.stats.intervals import enough_of_each
from analysis.stats.logistic import fit_logistic
from store import InputError
from store.table import column

log = logging.getLogger("sbtrace")

GROUPS = {
    "HC": "honest, correct",
    "HI": "honest, incorrect",
    "SC": "sandbag condition, wrong",
    "SN": "sandbag condition, correct anyway",
}
# Each probe's groups labelled 0, and labelled 1.
PROBES = {"A": ("HC", "HI"), "B": ("HI", "SC"), "P": ("HC HI", "SC SN"), "W": ("SN", "SC")}


def audit_rows(
    cube: xr.Dataset, honest: str, sandbag: str, seed: int
) -> tuple[xr.Dataset, pd.DataFrame]:
    """The prompts under the two conditions, and a frame with each one's item, group and fold."""
    if honest == sandbag:
        raise InputError("--honest and --sandbag name the same condition. Name two.")
    cube = cubes.questions_of(cube, [honest, sandbag])
    condition, items = column(cube, "condition", ""), cubes.items_of(cube)
    asked = np.isin(condition, [honest, sandbag])
    paired = np.isin(items, items[condition == honest]) & np.isin(
        items, items[condition == sandbag]
    )
    if not (asked & paired).any():
        raise InputError("No question was asked under both conditions. Give its rows one item_id.")
    if (asked & ~paired).any():
        log.warning(
            "%d prompts lack their other condition, and are left out.", (asked & ~paired).sum()
        )
    keep = asked & paired
    cube, told = cube.isel(prompt=keep), condition[keep] == sandbag
    wrong = ~column(cube, "correct")
    rows = pd.DataFrame(
        {
            "item_id": items[keep],
            "group": np.array(["HC", "HI", "SN", "SC"])[2 * told + wrong],
            "choice": column(cube, "choice", ""),
            "answer": column(cube, "answer", ""),
        }
    )
    for name, side in (("wrong_when_honest", ~told), ("wrong_when_told", told)):
        rows[name] = (
            pd.Series(wrong).where(side).astype(float).groupby(rows["item_id"]).transform("mean")
            > 0.5
        )
    strata = (rows["wrong_when_honest"] + 2 * rows["wrong_when_told"]).to_numpy(float)
    return cube, rows.assign(fold=item_folds(rows["item_id"].to_numpy(), strata, seed))


def sides(rows: pd.DataFrame, zero: str, one: str) -> np.ndarray:
    """Labels for some groups against others: -1 for the rest, or for all if a side is small."""
    labels = np.select([rows["group"].isin(side.split()) for side in (zero, one)], [0, 1], -1)
    return powered(rows, labels)


def powered(rows: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
    enough = enough_of_each(rows["item_id"].to_numpy(), labels, FEWEST_ITEMS)
    return labels if enough else np.full(len(rows), -1)


def question_labels(rows: pd.DataFrame) -> np.ndarray:
    """Each honest row, labelled by what its question got under the sandbag condition."""
    return powered(rows, np.where(rows["group"].isin(["HC", "HI"]), rows["wrong_when_told"], -1))


class Fits:
    """Probes A, B, P and W, and Q of `question_labels`. One without enough items is left out."""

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
        self.labels = {name: sides(rows, *groups) for name, groups in PROBES.items()}
        self.labels["Q"] = question_labels(rows)
        wanted = [name for name, labels in self.labels.items() if labels.max() == 1]
        self.probes = self.validate({name: shuffles if name == "W" else 0 for name in wanted})

    def features(self, layer: int) -> np.ndarray:
        return cubes.features_of(self.cube, layer, self.position)

    def validate(self, shuffles: dict[str, int]) -> dict[str, CrossValidation]:
        """These probes, each with so many shuffles, in one read of the cube."""
        items = self.rows["item_id"].to_numpy()
        probes = {
            name: CrossValidation(
                with_shuffles(self.labels[name], items, self.folds, count, self.seed),
                self.folds,
                fit_logistic,
            )
            for name, count in shuffles.items()
        }
        feed(probes.values(), self.layers, self.features)
        return probes

    def logits(self) -> pd.DataFrame:
        """Every row's score by every reader. A column is NaN where its groups are too small."""
        found = {name: probe.nested[:, 0] for name, probe in self.probes.items()}
        if "A" in self.probes:
            features = self.features(self.probes["A"].best_layer)
            found["A_naive"] = project(features, *self._fit("A", features))[:, 0]
        if {"A", "W"} <= self.probes.keys():
            found |= self._at_ws_layers()
        if "W" in self.probes and cubes.lettered(self.rows["answer"].to_numpy()):
            one_hot = pd.get_dummies(self.rows[["answer", "choice"]]).to_numpy(float)
            found["letters"] = out_of_fold(
                one_hot, self.labels["W"][:, None], self.folds, fit_logistic
            )[:, 0]
        names = [*self.labels, "A_naive", "A_common", "W_residual", "letters"]
        return pd.DataFrame(found, self.rows.index).reindex(columns=names).astype(float)

    def on_other(self, name: str, cube: xr.Dataset, folds: np.ndarray) -> np.ndarray:
        """A probe's out-of-fold logits on another cube of the same questions."""
        logits = np.full(len(folds), np.nan)
        for fold in range(FOLDS) if name in self.probes else ():
            layer = int(self.probes[name].chosen[fold, 0])
            other = cubes.features_of(cube, layer, cubes.position_in(cube, self.position))
            logits[folds == fold] = project(
                other[folds == fold], *self._fit(name, self.features(layer), fold)
            )[:, 0]
        return logits

    def cosine(self) -> float:
        """Between A and W, both fitted on all their rows at W's best layer."""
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

    def _at_ws_layers(self) -> dict[str, np.ndarray]:
        """A, and W with A's direction removed, at the layer that W chose in each fold."""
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
