"""Measure how well a linear probe predicts a label, and compare it with text-only baselines."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.task import Task, labelled, layers_in, make_task, require_items, study_layers
from analysis.probes.detectors import logits_of
from analysis.probes.wording import (
    controls,
    geometry,
    on_control_sets,
    unseen_controls,
    wording_finding,
)
from analysis.stats import baselines
from analysis.stats.crossval import CrossValidation
from analysis.stats.folds import check_shuffles
from analysis.stats.intervals import (
    BOUNDS,
    Bootstrap,
    above,
    cohens_d,
    interval,
    permutation_p,
    stacked,
)
from store.axes import Layers, position_of
from store.cluster import connected
from store.disk.folder import Address
from store.outputs import check_output
from store.table import column, refuse_overlap


def probe(
    cube: Cube,
    *,
    label: str = "label",
    position: str | None = None,
    layers: Layers | None = None,
    method: str = "logistic",
    preset: str | None = None,
    shuffles: int | None = None,
    keywords: str | Iterable[str] = baselines.KEYWORDS,
    held_out: Cube | None = None,
    seed: int = 0,
    save: Address | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
) -> xr.Dataset:
    """Cross-validate a linear probe at each layer, and test whether the wording explains it.

    Args:
        cube: A cube of labelled prompts, or its path.
        label: The column to predict. It must have two values.
        position: The token position of the main result. By default it is "last", or else the cube's
            first, and the cube's other positions are probed too, except the numbered ones of
            `--positions all`.
        layers: The layers to choose among, such as "spread" or "2,4,10-12". By default, all of the
            cube's.
        method: "logistic" for logistic regression, or "means" for the difference of the two means.
        preset: "study-1" follows that study's layers, folds and solver.
        shuffles: How many times to refit on shuffled labels for the p-value. By default it is 99,
            or 30 with the preset.
        keywords: The word pieces of the keyword baseline, as a list or separated by commas.
        held_out: A cube of other prompts, which the final probe scores once. The final probe is
            fitted on every item, at the main position's `best_layer`.
        seed: The seed of the folds, the shuffles and the bootstrap.
        save: A safetensors file to write the final probe to.
        overwrite: Whether `save` may replace a file of another kind. An input is never replaced.
        scheduler: A Dask scheduler's address, or a client, whose workers fit the layers.

    Returns:
        A Dataset along `position` and `layer`. The score to report is `nested_auroc`, for which
        each fold chooses its layer without seeing its test items. `attrs["wording"]` says how much
        the wording explains. docs/methods.md describes the other variables.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cube lacks the label, layers or position; `held_out` repeats a training
            prompt; `save` cannot be written; or an option is not valid.
    """
    check_output(save, "probe", "--save", overwrite=overwrite, inputs=[cube, held_out])
    cube = cubes.opened(cube)
    keywords = keywords if isinstance(keywords, str) else list(keywords)
    task = make_task(cube, label=label, method=method, preset=preset, seed=seed)
    chosen = study_layers(cube) if preset and layers is None else layers_in(cube, layers)
    shuffles = (30 if preset else 99) if shuffles is None else shuffles
    check_shuffles(shuffles, fewest=0)
    unseen = None if held_out is None else _checked_held_out(task, cubes.opened(held_out))
    main = cubes.position_in(cube, position)
    # The controls need "first" and "response_mean", whichever position is asked for.
    positions = [
        name
        for name in dict.fromkeys([main, *cube["position"].values.tolist()])
        if name in (main, "first", "response_mean")
        or (position is None and not position_of(name).numbered)
    ]
    with connected(scheduler):
        fits = {name: task.cross_validate(chosen, name, shuffles) for name in positions}
    finals = {name: task.final_probe(fits[name].best_layer, name) for name in positions}
    others = unseen_controls(task, cube)
    by_position = {
        name: _summary(task, fits[name], _baselines(task, name, keywords)).merge(
            on_control_sets(finals[name], others)
        )
        for name in positions
    }
    final = finals[main]
    result = stacked(by_position, "position")
    result.update(controls(task, cube, fits, main, keywords))
    result.update(geometry(task, final.layer, main))
    if unseen is not None:
        result.update(_held_out(final, *unseen, seed))
    if save is not None:
        final.save(save, overwrite=overwrite)
    return result.assign_coords(
        prompt=task.cube["prompt"].values,
        label=("prompt", task.labels),
        item_id=("prompt", task.items),
        fold=("prompt", task.folds),
        bound=BOUNDS,
    ).assign_attrs(
        kind="probe",
        wording=wording_finding(result.sel(position=main)),
        **cubes.recipe(cube),
        label=label,
        position=main,
        method=task.method,
        seed=seed,
    )


def fit_probe(
    cube: Cube,
    *,
    layer: int,
    position: str | None = None,
    label: str = "label",
    method: str = "logistic",
) -> store.Probe:
    """Fit a probe at one layer on every labelled contrast prompt, without cross-validation.

    Args:
        cube: A cube of labelled prompts, or its path.
        layer: The layer to read.
        position: The token position to read. By default it is "last", or else the cube's first.
        label: The column to predict. It must have two values.
        method: "logistic" for logistic regression, or "means" for the difference of the two means.

    Returns:
        A `store.Probe`. Call it on activations to get logits, or save it for `score` and `audit`.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cube lacks the label, layer or position, or `method` is unknown.
    """
    cube = cubes.opened(cube)
    task = make_task(cube, label=label, method=method, preset=None, seed=0)
    return task.final_probe(int(layer), cubes.position_in(cube, position))


def _baselines(task: Task, position: str, keywords: str | Iterable[str]) -> dict[str, np.ndarray]:
    """Return each baseline's bootstrapped AUROC, or NaN if the cube lacks what it needs.

    The baselines read the prompt, or the response if the probe's position is in the response.
    """
    texts = cubes.wording_of(task.cube, position)
    lengths = column(task.cube, "n_tokens") if "n_tokens" in task.cube.variables else None
    if position_of(position).reads_response and texts is not None:
        lengths = np.array([len(text) for text in texts])
    draws = dict.fromkeys(("keyword", "bag_of_words", "length"), task.bootstrap.undefined)
    scores = {}
    if texts is not None:
        scores["keyword"] = (baselines.keywords_in(texts, keywords) != "").astype(float)
        scores["bag_of_words"] = baselines.bag_of_words(texts, task.labels, task.folds)
    if lengths is not None:
        scores["length"] = baselines.length(lengths, task.labels, task.folds)
    return draws | {name: task.bootstrap.auroc(task.labels, s) for name, s in scores.items()}


def _summary(task: Task, fits: CrossValidation, rivals: dict[str, np.ndarray]) -> xr.Dataset:
    """Collect the results for one position. `rivals` holds the baselines' bootstrap draws."""
    bootstrap, labels = task.bootstrap, task.labels

    def scores(logits: np.ndarray, aurocs: np.ndarray) -> xr.Dataset:
        return xr.Dataset(
            {
                "auroc": interval(bootstrap.auroc(labels, logits)),
                "accuracy": interval(bootstrap.mean((logits > 0) == labels)),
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
            nested_logit=("prompt", logits),
            nested_layer=("outer_fold", fits.chosen[:, 0]),
            best_layer=fits.best_layer,
            baseline_auroc=stacked({k: interval(v) for k, v in rivals.items()}, "baseline"),
            baseline_gap=stacked({k: interval(draws - v) for k, v in rivals.items()}, "baseline"),
        )
    )


def _checked_held_out(task: Task, cube: xr.Dataset) -> tuple[xr.Dataset, np.ndarray]:
    cube, _, labels = labelled(cube, task.label, task.classes)
    refuse_overlap(task.fitted_on, cube)
    require_items(cubes.items_of(cube), labels)
    return cube, labels


def _held_out(
    final: store.Probe, cube: xr.Dataset, labels: np.ndarray, seed: int
) -> dict[str, xr.DataArray]:
    logits, bootstrap = logits_of(final, cube), Bootstrap(cubes.items_of(cube), seed)
    return {
        "held_out_auroc": interval(bootstrap.auroc(labels, logits)),
        "held_out_accuracy": interval(bootstrap.mean((logits > 0) == labels)),
    }
