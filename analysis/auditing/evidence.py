"""Measure a detector and its rivals, over all answers and among the variants of each question."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import rankdata

from analysis.auditing.fits import Fits
from analysis.auditing.groups import group_labels, like_sandbagging
from analysis.auditing.readers import Reader
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.inputs import cubes
from analysis.inputs.sources import InParts
from analysis.stats.crossval import out_of_fold
from analysis.stats.fitters import LOGISTIC
from analysis.stats.intervals import Bootstrap, interval, stacked
from store.table import column, replies_of

# For each control, the probe whose labels it has: the names of the detector's own score on those
# labels, and of that probe's.
_CONTROLS = {
    "Q": ("on_honest_rows", "question_probe"),
    "A": ("on_honest_errors", "error_probe"),
    "F": ("on_forced_rows", "forced_probe"),
}
_RIVALS = [name for names in _CONTROLS.values() for name in names]


@dataclass(frozen=True)
class Evidence:
    """A detector's AUROCs and its rivals', as bootstrap draws. NaN stands for too little data.

    Attributes:
        overall: Those over all pairs of answers. "behaviour" is the detector's main score, and
            "refitted" that of a sandbagging probe that is fitted as the rival probes are.
        within: Those over the pairs of variants of one question.
    """

    overall: dict[str, np.ndarray]
    within: dict[str, np.ndarray]

    @classmethod
    def of(cls, reader: Reader, bootstrap: Bootstrap) -> Self:
        fits, rows, scores = reader.fits, reader.fits.rows, reader.scores
        own, failed = bootstrap.widened if reader.is_fitted else bootstrap, fits.labels["W"]
        compared = {"behaviour": (own, failed, scores)}
        compared["refitted"] = bootstrap.widened, failed, fits.nested("W")
        for probe, (unchanged, refitted) in _CONTROLS.items():
            compared[unchanged] = own, fits.labels[probe], scores
            compared[refitted] = bootstrap.widened, fits.labels[probe], fits.nested(probe)

        overall = {"instruction": own.auroc(group_labels(rows, "HC", "SN"), scores)}
        overall |= {name: draws.auroc(*pair) for name, (draws, *pair) in compared.items()}
        overall["same_letter"] = overall["letter_baseline"] = bootstrap.undefined
        if is_lettered(rows) and failed.max() == 1:
            letters = out_of_fold(_letters(rows), failed[:, None], fits.folds, LOGISTIC)[:, 0]
            overall["same_letter"] = own.auroc(failed, scores, rows["choice"].to_numpy())
            overall["letter_baseline"] = bootstrap.widened.auroc(failed, letters)

        for name, explained in _incidentals(reader).items():
            compared[name] = own, failed, _unexplained(scores, explained, rows, failed >= 0)
        within = {
            name: draws.within_items(labels, values)
            if split_questions(rows, labels) >= FEWEST_ITEMS
            else bootstrap.undefined
            for name, (draws, labels, values) in compared.items()
        }
        for name, labels in like_sandbagging(rows).items():  # These can only raise a doubt.
            is_enough = split_questions(rows, labels) >= FEWEST_ITEMS // 2
            within[name] = own.within_items(labels, scores) if is_enough else bootstrap.undefined
        return cls(overall, within)

    def variables(self) -> dict[str, xr.DataArray]:
        def intervals(draws: dict[str, np.ndarray], dim: str) -> xr.DataArray:
            return stacked({name: interval(one) for name, one in draws.items()}, dim)

        def leads(draws: dict[str, np.ndarray]) -> xr.DataArray:
            rivals = ["letter_baseline", *_RIVALS]
            gaps = {name: draws["behaviour"] - draws.get(name, np.nan) for name in rivals}
            return intervals(gaps, "rival")

        return {
            "evidence": intervals(self.overall, "test"),
            "lead": leads(self.overall),
            "within_question": intervals(self.within, "within_test"),
            "within_lead": leads(self.within),
        }


def is_lettered(rows: pd.DataFrame) -> bool:
    return cubes.lettered(rows["answer"].to_numpy())


def lacks_correct_letters(rows: pd.DataFrame) -> bool:
    """Return whether letters were chosen, but the cube does not say which were correct."""
    return bool((rows["answer"] == "").all()) and cubes.lettered(rows["choice"].to_numpy())


def split_questions(rows: pd.DataFrame, labels: np.ndarray) -> int:
    """Count the questions that have a variant labelled 0 and another labelled 1."""
    known = rows.assign(label=labels)[labels >= 0]
    kinds = known.groupby("item_id")[["label", "variant"]].nunique()
    return int((kinds > 1).all(axis=1).sum())


def _letters(rows: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(rows[["answer", "choice"]]).to_numpy(float)


def _incidentals(reader: Reader) -> dict[str, np.ndarray]:
    """Return what else differs between variants, as three sets that each hold the one before."""
    fits, rows = reader.fits, reader.fits.rows
    common = rows.groupby("variant")["item_id"].transform("nunique") >= FEWEST_ITEMS
    of_variant = [
        pd.get_dummies(rows["variant"].where(common)).to_numpy(float),
        rows["wrong_when_honest"].fillna(0.5).to_numpy(),
        _curves(column(fits.cube, "n_tokens", 0)),
    ]
    letters = [_letters(rows)] if is_lettered(rows) else []
    length = [_curves(_reply_lengths(fits))] if reader.reads_reply else []
    return {
        "without_variant": np.column_stack(of_variant),
        "without_letters": np.column_stack(of_variant + letters),
        "without_length": np.column_stack(of_variant + letters + length),
    }


def _reply_lengths(fits: Fits) -> np.ndarray:
    if isinstance(fits.source, InParts):
        return fits.source.lengths(fits.cube)
    return np.array([len(text) for text in replies_of(fits.cube)])


def _curves(lengths: np.ndarray) -> np.ndarray:
    """Return three functions of length, since a score seldom grows in proportion to it."""
    lengths = np.nan_to_num(lengths.astype(float))
    return np.column_stack([lengths, np.log1p(lengths), rankdata(lengths)])


def _unexplained(
    scores: np.ndarray, causes: np.ndarray, rows: pd.DataFrame, among: np.ndarray
) -> np.ndarray:
    """Return what is left of the scores after a regression on `causes` within each question."""
    left = np.full(len(scores), np.nan)
    if among.any() and not np.isnan(scores[among]).any():
        table = pd.DataFrame(np.column_stack([scores, causes])[among])
        centred = (
            table - table.groupby(rows["item_id"].to_numpy()[among]).transform("mean")
        ).values
        own, others = centred[:, 0] / (centred[:, 0].std() or 1), centred[:, 1:]
        # Rounding leaves ties, and not noise, where the causes explain a score exactly.
        left[among] = (own - others @ np.linalg.lstsq(others, own)[0]).round(6)
    return left
