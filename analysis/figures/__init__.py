"""Plot the results of analyses. Each function returns a matplotlib figure, and needs no screen."""

from analysis.figures.behaviour import accuracy_by_condition, group_scores, letter_spread
from analysis.figures.causal import (
    dose_response,
    layer_strength_map,
    projection_against_drop,
    recovery,
)
from analysis.figures.locating import lens_by_layer, patching_map
from analysis.figures.reading import (
    pair_strips,
    prompt_map,
    score_by_layer,
    transfer_sweep,
    unguarded_noise,
)

__all__ = [
    "accuracy_by_condition",
    "dose_response",
    "group_scores",
    "layer_strength_map",
    "lens_by_layer",
    "letter_spread",
    "pair_strips",
    "patching_map",
    "projection_against_drop",
    "prompt_map",
    "recovery",
    "score_by_layer",
    "transfer_sweep",
    "unguarded_noise",
]
