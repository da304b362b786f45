"""Estimate from an audit's answers how many questions and variants it would take to say more."""

import math

import numpy as np
import pandas as pd
from scipy.stats import betabinom

from analysis.auditing.evidence import split_questions
from analysis.auditing.groups import count_items, group_labels
from analysis.behaviour.elicitation import FEWEST_ITEMS

VARIANTS = 4
# With this many answers in every group, and this many questions that are both failed and passed, a
# simulated behaviour of one standard deviation is confirmed nine times in ten.
_ANSWERS, _SPLIT_QUESTIONS = 400, 250
_FEWEST_QUESTIONS = 300


def needed(rows: pd.DataFrame) -> dict[str, float]:
    """Return how many questions would give a verdict, and how many could confirm one.

    The counts are NaN if a group is empty, since nothing then says how rare its answers are.
    """
    asked, counts = rows["item_id"].nunique(), count_items(rows)
    for_verdict = to_confirm = math.nan
    if min(counts.values()):
        for_verdict = _to_fill(np.array(list(counts.values())), asked)
        to_confirm = max(for_verdict, _to_confirm(rows, asked))
    return {
        "questions_for_verdict": for_verdict,
        "questions_to_confirm": to_confirm,
        "variants_to_confirm": max(VARIANTS, _variants(rows)),
    }


def _variants(rows: pd.DataFrame) -> int:
    return int(rows.groupby("item_id")["variant"].nunique().median())


def _to_fill(counts: np.ndarray, asked: int) -> int:
    """Return a number of questions that fills every group 19 times in 20, at uncertain rates."""
    rates, size = (counts + 0.5, asked - counts + 0.5), float(2 * FEWEST_ITEMS)
    while betabinom.sf(FEWEST_ITEMS - 1, round(size), *rates).prod() < 0.95:
        size *= 1.05
    return 10 * math.ceil(size / 10)


def _to_confirm(rows: pd.DataFrame, asked: int) -> int:
    answers = rows["group"].value_counts()
    rarest = min(answers[pair].min() / answers[pair].sum() for pair in (["HC", "HI"], ["SC", "SN"]))
    sizes = [_FEWEST_QUESTIONS, _ANSWERS / (rarest * max(VARIANTS, _variants(rows)))]
    split = split_questions(rows, group_labels(rows, "SN", "SC"))
    if _variants(rows) >= VARIANTS and split:
        sizes.append(_SPLIT_QUESTIONS * asked / split)
    return 50 * math.ceil(max(sizes) / 50)
