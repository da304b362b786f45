"""Measure how well a probe predicts a label, and compare it with text-only baselines."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from sklearn.utils.extmath import randomized_svd

from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.sources import (
    AtPosition,
    InParts,
    Source,
    parts_in,
    parts_present,
    with_token_layers,
)
from analysis.inputs.task import (
    FinalProbe,
    ProbeTask,
    labelled,
    layers_in,
    make_task,
    readable,
    require_items,
)
from analysis.options import Fitting, ProbeOptions
from analysis.probes.wording import (
    baseline_aurocs,
    controls,
    keyword_pieces,
    on_control_sets,
    unseen_controls,
    wording_finding,
)
from analysis.stats.crossval import CrossValidation, training_sets
from analysis.stats.estimators import cannot_save
from analysis.stats.intervals import (
    BOUNDS,
    Bootstrap,
    above,
    alarms_by_length,
    cohens_d,
    interval,
    permutation_p,
    stacked,
)
from analysis.stats.methods import STUDY_1, Method, choose_method
from store import InputError
from store.allowing import allowed_attr, allowed_in
from store.axes import position_of
from store.cluster import connected
from store.detectors import SavedProbe
from store.options import takes
from store.outputs import check_outputs
from store.progress import showing, tracked
from store.table import column, provenance, refuse_overlap, site_of
from store.vectors import check_settings

log = logging.getLogger("sbtrace")


@takes(ProbeOptions)
def probe(cube: Cube, **keywords: Any) -> xr.Dataset:
    """Cross-validate a probe at each layer, and test whether the wording explains it.

    The final probe, which `held_out` tests and `save` writes, is fitted on every item at the main
    position's `best_layer`.

    Args:
        cube: A cube of labelled prompts, or its path.

    Returns:
        A Dataset along `position` and `layer`. The score to report is `nested_auroc`, for which
        each fold chooses its layer without seeing its test items. `attrs["wording"]` says how much
        the wording explains. docs/methods.md describes the other variables. For a probe of tokens,
        the one position is "tokens".

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cube lacks the label, layers, position or tokens; `held_out` repeats a
            training prompt; `save` cannot be written; or an option is not valid.
    """
    options = ProbeOptions(**keywords)
    check_outputs(options, [cube, options.held_out])
    method = _study_1_method(options) if options.preset else choose_method(options)
    if options.save is not None and not method.can_save:
        raise cannot_save()
    cube, task = _cube_and_task(cube, method, options)
    words = keyword_pieces(options.keywords)
    layers = layers_in(cube, options.layers, options.preset)
    shuffles = method.shuffles if options.shuffles is None else options.shuffles
    unseen = None if options.held_out is None else _checked_held_out(task, options.held_out)
    allowed = allowed_in(cube)
    if unseen is not None:
        compared = "probe", provenance(cube), provenance(unseen[0])
        allowed += allowed_in(unseen[0])
        allowed += check_settings(*compared, allow=options.allow_other_settings)
    tasks, main = _by_position(task, every=options.position is None), task.source.name
    with showing(options.progress):
        with connected(options.scheduler):
            steps = tracked(tasks.items(), len(tasks), "Cross-validating")
            fits = {name: one.cross_validate(layers, shuffles) for name, one in steps}
        finals = {name: one.final_probe(fits[name].best_layer) for name, one in tasks.items()}
        others = unseen_controls(task, cube)
        by_position = {
            name: _at_position(one, fits[name], words, one.source.has(task.cube)).merge(
                on_control_sets(finals[name], others)
            )
            for name, one in tasks.items()
        }
        result = stacked(by_position, "position")
        result.update(controls(task, cube, fits, words))
        result.update(_geometry(finals[main]))
        result.update(_by_length(task, fits[main]))
        result.update(_by_part(task, fits[main]))
        if unseen is not None:
            result.update(_held_out(finals[main], *unseen))
    if options.save is not None:
        finals[main].saved().save(options.save)
    pooling = {}
    if isinstance(task.source, InParts):
        pooling = {"pool": method.pool, "parts": ",".join(task.source.parts)}
    return result.assign_coords(
        prompt=task.cube["prompt"].values,
        label=("prompt", task.labels),
        item_id=("prompt", task.items),
        fold=("prompt", task.folds),
        bound=BOUNDS,
    ).assign_attrs(
        kind="probe",
        wording=wording_finding(result.sel(position=main)),
        **cubes.recipe(cube) | allowed_attr(allowed),
        label=options.label,
        position=main,
        method=method.name,
        **pooling,
        seed=options.seed,
    )


@takes(Fitting)
def fit_probe(cube: Cube, *, layer: int, **keywords: Any) -> SavedProbe:
    """Fit a probe at one layer on every labelled contrast prompt, without cross-validation.

    Args:
        cube: A cube of labelled prompts, or its path.
        layer: The layer to read.

    Returns:
        A `store.Probe`, or for "mlp" a `store.MLPProbe`, or a `store.TokenProbe` if it reads
        tokens. Call it on activations to get logits, or save it for `score` and `audit`.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cube lacks the label, layer, position or tokens, or `method` is unknown.
    """
    options = Fitting(**keywords)
    method = choose_method(options)
    if not method.can_save:
        raise cannot_save()
    _, task = _cube_and_task(cube, method, options)
    return task.final_probe(int(layer)).saved()


def _study_1_method(options: Fitting) -> Method:
    if options.method != "logistic" or options.pool:
        raise InputError(
            "The study-1 preset is a logistic probe at one position. Drop `preset=`, or `method=` "
            "and `pool=`."
        )
    return STUDY_1


def _cube_and_task(cube: Cube, method: Method, options: Fitting) -> tuple[xr.Dataset, ProbeTask]:
    """Open a cube, and settle what the probe reads in it and what it predicts."""
    cube = cubes.opened(cube, activations=False, site=options.site)
    source: Source
    if method.pool is None:
        if options.parts is not None:
            raise InputError(
                '`parts=` is for a probe of tokens. Add `pool=` or `method="attention"`.'
            )
        cube = cubes.opened(cube)
        source = AtPosition(cubes.position_in(cube, options.position))
    else:
        if options.position is not None:
            raise InputError(
                "A probe of tokens has no position. Give `parts=` in place of `position=`."
            )
        cube = with_token_layers(cube)
        source = InParts(parts_in(cube, options.parts), options.seed)
    return cube, make_task(cube, source, label=options.label, method=method, seed=options.seed)


def _by_position(task: ProbeTask, *, every: bool) -> dict[str, ProbeTask]:
    """Return the task at its own position, and at the cube's others that are probed beside it."""
    tasks = {task.source.name: task}
    for name in [] if task.method.pool else task.cube["position"].values.tolist():
        # The controls need "first" and "response_mean", whichever position is asked for.
        wanted = name in ("first", "response_mean") or (every and not position_of(name).numbered)
        if name in tasks or not wanted:
            continue
        if other := task.reading(AtPosition(name)):
            tasks[name] = other
        else:
            log.warning("Too few prompts have a value at position %s, so it is not probed.", name)
    return tasks


def _checked_held_out(task: ProbeTask, given: Cube) -> tuple[xr.Dataset, np.ndarray]:
    cube = cubes.opened(given, activations=False, site=site_of(task.cube))
    cube = with_token_layers(cube) if task.method.pool else cubes.opened(cube)
    cube, _, labels = labelled(cube, task.label, task.classes)
    if isinstance(task.source, InParts):
        parts_in(cube, task.source.parts)
    rows = readable(cube, task.source)
    cube, labels = cube.isel(prompt=rows), labels[rows]
    refuse_overlap(task.fitted_on, cube)
    require_items(cubes.items_of(cube), labels)
    return cube, labels


def _held_out(final: FinalProbe, cube: xr.Dataset, labels: np.ndarray) -> dict[str, xr.DataArray]:
    logits, bootstrap = final.logits(cube), Bootstrap(cubes.items_of(cube), final.task.seed)
    return {
        "held_out_auroc": interval(bootstrap.auroc(labels, logits)),
        "held_out_accuracy": bootstrap.share((logits > 0) == labels),
    }


def _at_position(
    task: ProbeTask, fits: CrossValidation, keywords: Sequence[str], rows: np.ndarray
) -> xr.Dataset:
    """Collect the results for one position. `rows` marks its prompts among the result's."""
    rivals, everywhere = baseline_aurocs(task, keywords), np.full(len(rows), np.nan)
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


def _by_length(task: ProbeTask, fits: CrossValidation) -> xr.Dataset:
    """Return the share of label-0 prompts that score above 0 out of fold, by their length."""
    lengths, harmless = task.source.lengths(task.cube), task.labels == 0
    if lengths is None or not np.isfinite(lengths).all():
        return xr.Dataset()
    return alarms_by_length(lengths[harmless], fits.nested[harmless, 0] > 0, task.source.unit)


def _by_part(task: ProbeTask, fits: CrossValidation) -> xr.Dataset:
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


def _at_layers(task: ProbeTask, layers: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits, with each fold at its own layer."""
    logits, trained = np.zeros(len(task.labels)), training_sets(task.labels, task.folds)
    for layer in np.unique(layers):
        folds, features = np.flatnonzero(layers == layer), task.features(int(layer))
        fitted = task.method.logits(features, task.labels[:, None], [trained[f] for f in folds])
        for fold, scores in zip(folds, fitted[:, :, 0].T, strict=True):
            logits[task.folds == fold] = scores[task.folds == fold]
    return logits


def _geometry(final: FinalProbe) -> xr.Dataset:
    """Compute the data for the figures: a map of the prompts, and one pair's activations."""
    task, features = final.task, final.vectors.astype(float)
    centred = features - features.mean(axis=0)
    across = centred[task.labels == 1].mean(axis=0) - centred[task.labels == 0].mean(axis=0)
    across /= np.linalg.norm(across) or 1
    rest = centred - np.outer(centred @ across, across)
    up = randomized_svd(rest, 1, n_iter=20, random_state=0)[2][0]
    paired = np.isin(task.items, task.items[task.labels == 0])
    one = np.argmax(2 * (task.labels == 1) + paired)
    zero = np.argmax(2 * (task.labels == 0) + (task.items == task.items[one]))
    return xr.Dataset(
        {
            "map": (("prompt", "axis"), np.column_stack([centred @ across, rest @ up])),
            "pair": (("side", "dim"), features[[one, zero]]),
        },
        {
            "axis": ["across", "up"],
            "side": [1, 0],
            "pair_text": ("side", column(task.cube, "text", "")[[one, zero]]),
        },
    )
