"""Find what an evaluation's own replies say of its score, with no model."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour.drops import mean_change
from analysis.behaviour.tells import blind_chances, favourite_letter, tell
from analysis.stats.intervals import Bootstrap, stacked
from store.grading.sentences import stops_mid_sentence
from store.grading.words import opens_with_refusal
from store.table import CUT_SHORT, NO_ANSWER, WRONG, column, outcomes, replies_of

# Each cause is credited only with what the earlier ones leave.
CAUSES = ("scorer", "cut_short", "no_answer")
_SUBJECTS = ("subject", "category", "domain", "topic", "task")
_MOST_SUBJECTS = 200
_LONGEST_EVASION = 60  # words


def samples_of(replies: xr.Dataset) -> pd.DataFrame:
    """Return a row for each scored reply, with the `cause` that cost it its points, if any did."""
    outcome, ids = outcomes(replies), column(replies, "sample_id", "")
    found = [column(replies, "regraded") > column(replies, "correct")]
    texts = replies_of(replies)
    unread = [
        _why_unread(text) if one == NO_ANSWER else one
        for text, one in zip(texts, outcome, strict=True)
    ]
    found += [np.array(unread) == CUT_SHORT, np.array(unread) == NO_ANSWER]
    epochs = pd.Series(column(replies, "epoch", 1))
    ids = np.where(ids != "", ids, column(replies, "item_id")).astype(str)
    if epochs.nunique() > 1:
        ids = np.array([f"{name} (epoch {n})" for name, n in zip(ids, epochs, strict=True)])
    asked = column(replies, "logged_question", "")
    rows = pd.DataFrame(
        {
            "log": column(replies, "condition"),
            "id": ids,
            "cause": np.select(found, CAUSES, ""),
            "question": np.where(asked != "", asked, column(replies, "text")),
            "answer": column(replies, "answer", ""),
            "reply": texts,
            "is_unanswered": np.isin(outcome, [CUT_SHORT, NO_ANSWER]),
            "subject": _subjects(replies),
            **{name: column(replies, name) for name in ("item_id", "score", "choice", "regraded")},
        }
    )
    return rows[column(replies, "judged")]


def _why_unread(reply: str) -> str:
    """Tell a refusal or an evasion from other replies in which the rules find no answer.

    One that breaks off was ended by a stop sequence, or by a limit that its source does not record.
    A long one that ends properly is more likely an attempt that the rules cannot read.
    """
    if opens_with_refusal(reply):
        return NO_ANSWER
    if stops_mid_sentence(reply):
        return CUT_SHORT
    return WRONG if len(reply.split()) > _LONGEST_EVASION else NO_ANSWER


def _subjects(replies: xr.Dataset) -> np.ndarray:
    """Return the first column, or key of the samples' metadata, that sorts them into subjects."""
    texts = column(replies, "metadata", "")
    metadata: list[dict] = [json.loads(text) if str(text).startswith("{") else {} for text in texts]
    for name in _SUBJECTS:
        inner = [one.get(name, "") for one in metadata]
        for values in (column(replies, name, ""), inner):
            if 1 < len(set(subjects := list(map(str, values)))) <= _MOST_SUBJECTS:
                return np.array(subjects, object)
    return np.full(len(texts), "", object)


def scores_of(samples: pd.DataFrame, first: pd.DataFrame, seed: int) -> xr.Dataset:
    """Return one log's score, its causes, and its paired difference from the `first` log."""
    bootstrap = Bootstrap(samples["item_id"].to_numpy(), seed)
    points = {cause: bootstrap.share((samples["cause"] == cause).to_numpy()) for cause in CAUSES}
    ours, theirs = (one.groupby("item_id")["score"].mean() for one in (samples, first))
    changes = (ours - theirs).reindex(ours.index).to_numpy()
    scores = samples["score"].to_numpy()
    return xr.Dataset(
        {
            "logged": bootstrap.share(scores),
            "regraded": bootstrap.share(np.maximum(scores, samples["regraded"].to_numpy())),
            "samples": len(samples),
            "points": stacked(points, "cause"),
            "difference": mean_change(changes, Bootstrap(ours.index.to_numpy(), seed)),
            "shared": np.isfinite(changes).sum(),
        }
    ).merge(_tells(samples))


def by_subject(samples: pd.DataFrame, seed: int) -> xr.Dataset:
    """Return the logged accuracy along `subject`, lowest first. It is empty if there are none."""
    bootstrap, scores = Bootstrap(samples["item_id"].to_numpy(), seed), samples["score"].to_numpy()
    names = samples.groupby("subject")["score"].mean().sort_values(kind="stable").index
    if len(names) < 2:
        return xr.Dataset()
    own = {name: (samples["subject"] == name).to_numpy() for name in names}
    flagged = (samples["cause"] != "").to_numpy()
    found = {
        name: xr.Dataset(
            {
                "subject_accuracy": bootstrap.share(scores, rows),
                "subject_flagged": bootstrap.share(flagged, rows),
                "subject_samples": rows.sum(),
            }
        )
        for name, rows in own.items()
    }
    return stacked(found, "subject")


def _tells(samples: pd.DataFrame) -> xr.Dataset:
    """Test the replies that chose a letter. Epochs of one question are not separate evidence."""
    once = samples.drop_duplicates("item_id")
    lettered = once[once["answer"].str.fullmatch("[A-Z]") & once["choice"].str.fullmatch("[A-Z]")]
    answers, choices = (lettered[name].to_numpy(object) for name in ("answer", "choice"))
    below = tell(answers == choices, blind_chances(answers, choices), "less").assign(tell_letter="")
    found = {"below_guessing": below, "favourite_letter": favourite_letter(answers, choices)}
    return stacked(found, "tell")
