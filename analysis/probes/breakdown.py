"""Break a probe's score down by the part of the transcript, and its false alarms by length."""

import numpy as np
import xarray as xr

from analysis.inputs.sources import InParts, parts_present
from analysis.inputs.task import Task
from analysis.stats.crossval import CrossValidation, training_sets
from analysis.stats.intervals import interval, stacked
from analysis.stats.lengths import alarms_by_length
from analysis.stats.progress import tracked


def by_length(task: Task, fits: CrossValidation) -> xr.Dataset:
    """Return the share of label-0 prompts that score above 0 out of fold, by their length."""
    lengths, harmless = task.source.lengths(task.cube), task.labels == 0
    if lengths is None or not np.isfinite(lengths).all():
        return xr.Dataset()
    return alarms_by_length(lengths[harmless], fits.nested[harmless, 0] > 0, task.source.unit)


def by_part(task: Task, fits: CrossValidation) -> xr.Dataset:
    """Refit a token probe on each stored part alone, at the layers that its folds chose.

    A part's AUROC is over the prompts that have it, and is NaN if they are too few.
    """
    if not isinstance(task.source, InParts):
        return xr.Dataset()
    present, scores = parts_present(task.cube), {}
    read = [part for part in present if part in task.source.parts]
    for part in tracked(present, len(present), "Probing each part"):
        source = InParts((part,), task.seed)
        rows, alone = source.has(task.cube), task.reading(source)
        labels, logits = np.where(rows, task.labels, -1), np.full(len(rows), np.nan)
        if read == [part]:
            logits = fits.nested[:, 0]
        elif alone is not None:
            logits[rows] = _at_layers(alone, fits.chosen[:, 0])
        scores[part] = xr.Dataset(
            {
                "part_auroc": interval(task.bootstrap.auroc(labels, logits)),
                "part_prompts": rows.sum(),
                "part_read": part in read,
            }
        )
    return stacked(scores, "part")


def _at_layers(task: Task, layers: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits, with each fold at its own layer."""
    logits, trained = np.zeros(len(task.labels)), training_sets(task.labels, task.folds)
    for layer in np.unique(layers):
        folds, features = np.flatnonzero(layers == layer), task.features(int(layer))
        detector = task.fitter(features, task.labels[:, None], [trained[fold] for fold in folds])
        for fold, scores in zip(folds, detector(features)[:, :, 0].T, strict=True):
            logits[task.folds == fold] = scores[task.folds == fold]
    return logits
