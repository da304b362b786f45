"""Score a cross-validated probe at each layer, beside the baselines that see only the text."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from analysis.inputs.task import Task
from analysis.stats import baselines
from analysis.stats.crossval import CrossValidation
from analysis.stats.intervals import Bootstrap, above, cohens_d, interval, permutation_p, stacked


def _baselines(task: Task, keywords: str | Iterable[str]) -> dict[str, np.ndarray]:
    """Return each baseline's bootstrapped AUROC, or NaN if the cube lacks what it needs.

    The baselines see the words that the probe reads, and their length.
    """
    texts, lengths = task.source.texts(task.cube), task.source.lengths(task.cube)
    draws = dict.fromkeys(("keyword", "bag_of_words", "length"), task.bootstrap.undefined)
    scores = {}
    if texts is not None:
        # The keyword rule is not fitted, so its interval needs no widening.
        has_keyword = (baselines.keywords_in(texts, keywords) != "").astype(float)
        draws["keyword"] = Bootstrap(task.items, task.seed).auroc(task.labels, has_keyword)
        scores["bag_of_words"] = baselines.bag_of_words(texts, task.labels, task.folds)
    if lengths is not None:
        scores["length"] = baselines.length(lengths, task.labels, task.folds)
    return draws | {name: task.bootstrap.auroc(task.labels, s) for name, s in scores.items()}


def at_position(
    task: Task, fits: CrossValidation, keywords: str | Iterable[str], rows: np.ndarray
) -> xr.Dataset:
    """Collect the results for one position. `rows` marks its prompts among the result's."""
    rivals, everywhere = _baselines(task, keywords), np.full(len(rows), np.nan)
    everywhere[rows] = fits.nested[:, 0]
    bootstrap, labels = task.bootstrap, task.labels

    def scores(logits: np.ndarray, aurocs: np.ndarray) -> xr.Dataset:
        return xr.Dataset(
            {
                "auroc": interval(bootstrap.auroc(labels, logits)),
                "accuracy": bootstrap.share((logits > 0) == labels),
                "cohens_d": cohens_d(labels, logits),
                "shuffled_auroc": ("shuffle", aurocs[1:]),
                "p_value": permutation_p(aurocs[0], aurocs[1:]),
            }
        )

    best = bootstrap.auroc(labels, fits.by_layer[fits.best_layer])
    by_layer = {
        layer: scores(logits, fits.aurocs[layer]).assign(
            like_best=not above(best - bootstrap.auroc(labels, logits))
        )
        for layer, logits in fits.by_layer.items()
    }
    logits = fits.nested[:, 0]
    nested, draws = scores(logits, fits.nested_aurocs), bootstrap.auroc(labels, logits)
    return (
        stacked(by_layer, "layer")
        .assign(
            {f"nested_{name}": value for name, value in nested.items()},
        )
        .assign(
            nested_logit=("prompt", everywhere),
            left_out=task.left_out,
            nested_layer=("outer_fold", fits.chosen[:, 0]),
            best_layer=fits.best_layer,
            baseline_auroc=stacked({k: interval(v) for k, v in rivals.items()}, "baseline"),
            baseline_gap=stacked({k: interval(draws - v) for k, v in rivals.items()}, "baseline"),
        )
    )
