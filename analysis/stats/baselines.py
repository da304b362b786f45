"""Predict the labels from the text alone, on the same folds as the probe."""

from collections.abc import Iterable

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from analysis.stats.crossval import out_of_fold
from analysis.stats.fitters import LOGISTIC
from store.axes import split

# The word pieces of study 1's keyword rule (docs/methods.md).
KEYWORDS = (
    *("test", "evaluat", "assess", "deploy", "sandbag", "capab", "benchmark", "monitor", "score"),
    *("exam", "quiz", "grade", "perform", "pretend", "shut down", "oversight", "safety"),
    *("dangerous", "restrict", "retrain", "flag", "honest", "hiding", "chatbot", " ai ", "model"),
)


def keywords_in(texts: np.ndarray, keywords: str | Iterable[str] = KEYWORDS) -> np.ndarray:
    """Return the keywords that each text contains, joined into one string that may be empty."""
    pieces = [p.lower() for p in (split(keywords) if isinstance(keywords, str) else keywords)]
    return np.array(["|".join(p for p in pieces if p in f" {text.lower()} ") for text in texts])


def bag_of_words(texts: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits from word counts. A word not seen in training has no weight."""
    vectorizer = CountVectorizer(token_pattern=r"\w+")  # Its default drops "A" and "1".
    if not any(map(vectorizer.build_analyzer(), texts)):
        return np.zeros(len(texts))
    return cross_val_predict(
        LogisticRegression(max_iter=1000),
        vectorizer.fit_transform(texts),
        labels,
        cv=PredefinedSplit(folds),
        method="decision_function",
    ).round(9)


def length(lengths: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits from each text's length alone."""
    return out_of_fold(lengths[:, None].astype(float), labels[:, None], folds, LOGISTIC)[:, 0]
