"""Each function takes a result and returns a matplotlib figure."""

from analysis.figures.behaviour import accuracy_by_condition, group_scores, letter_spread
from analysis.figures.reading import score_by_layer

__all__ = ["accuracy_by_condition", "group_scores", "letter_spread", "score_by_layer"]
