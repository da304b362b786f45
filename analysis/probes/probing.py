"""Measure how well a probe predicts a label, and compare it with text-only baselines."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.methods import Method, choose_method
from analysis.inputs.sources import AtPosition, InParts, Source, parts_in, with_token_layers
from analysis.inputs.task import (
    FinalProbe,
    Task,
    labelled,
    layers_in,
    make_task,
    readable,
    require_items,
    study_layers,
)
from analysis.options import ProbeOptions
from analysis.probes.breakdown import by_length, by_part
from analysis.probes.scores import at_position
from analysis.probes.wording import (
    controls,
    geometry,
    on_control_sets,
    unseen_controls,
    wording_finding,
)
from analysis.stats import baselines
from analysis.stats.estimators import cannot_save
from analysis.stats.folds import check_shuffles
from analysis.stats.intervals import BOUNDS, Bootstrap, interval, stacked
from analysis.stats.progress import showing, tracked
from store import InputError
from store.axes import Layers, position_of
from store.cluster import connected
from store.detectors import SavedProbe
from store.disk.folder import Address
from store.outputs import check_outputs
from store.table import refuse_overlap, site_of

log = logging.getLogger("sbtrace")


def probe(
    cube: Cube,
    *,
    label: str = "label",
    position: str | None = None,
    layers: Layers | None = None,
    method: Any = "logistic",
    pool: str | None = None,
    parts: str | Iterable[str] | None = None,
    site: str = "residual",
    preset: str | None = None,
    shuffles: int | None = None,
    keywords: str | Iterable[str] = baselines.KEYWORDS,
    held_out: Cube | None = None,
    seed: int = 0,
    save: Address | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Cross-validate a probe at each layer, and test whether the wording explains it.

    Args:
        cube: A cube of labelled prompts, or its path.
        label: The column to predict. It must have two values.
        position: The token position of the main result. By default it is "last", or else the cube's
            first, and the cube's other positions are probed too, except the numbered ones of
            `--positions all`.
        layers: The layers to choose among, such as "spread" or "2,4,10-12". By default, all of the
            cube's.
        method: "logistic" for logistic regression, "means" for the difference of the two means,
            "mlp" for one hidden layer, "attention" for a probe that learns which tokens to weight,
            or any scikit-learn classifier or pipeline, of which copies are fitted.
        pool: "mean", "max", "softmax", "rolling" or "last". With this, as with "attention", the
            probe scores every stored token in place of one position, and pools the scores.
        parts: The parts whose tokens it reads, such as "reasoning,answer" or "assistant". By
            default, all that the cube has.
        site: Where in each block to read: "residual", "attention" or "mlp".
        preset: "study-1" follows that study's layers, folds and solver.
        shuffles: How many times to refit on shuffled labels for the p-value. By default it is 99
            for a linear probe at a position, 30 with the preset, and otherwise 19.
        keywords: The word pieces of the keyword baseline, as a list or separated by commas.
        held_out: A cube of other prompts, which the final probe scores once. The final probe is
            fitted on every item, at the main position's `best_layer`.
        seed: The seed of the folds, the shuffles and the bootstrap.
        save: A safetensors file to write the final probe to. A scikit-learn classifier cannot be
            saved.
        scheduler: A Dask scheduler's address, or a client, whose workers fit the layers.
        progress: Whether to show progress bars.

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
    check_outputs(ProbeOptions(save=save), [cube, held_out])
    way = choose_method(method, pool, preset=preset, seed=seed)
    if save is not None and not way.can_save:
        raise cannot_save()
    cube, source = _opened(
        cubes.opened(cube, activations=False, site=site), way, position, parts, seed
    )
    keywords = keywords if isinstance(keywords, str) else list(keywords)
    task = make_task(cube, source, label=label, method=way, seed=seed)
    chosen = study_layers(cube) if preset and layers is None else layers_in(cube, layers)
    shuffles = way.shuffles if shuffles is None else shuffles
    check_shuffles(shuffles, fewest=0)
    unseen = None if held_out is None else _checked_held_out(task, held_out)
    tasks, main = _by_position(task, every=position is None), source.name
    with showing(progress):
        with connected(scheduler):
            steps = tracked(tasks.items(), len(tasks), "Cross-validating", keep=True)
            fits = {name: one.cross_validate(chosen, shuffles) for name, one in steps}
        finals = {name: one.final_probe(fits[name].best_layer) for name, one in tasks.items()}
        others = unseen_controls(task, cube)
        by_position = {
            name: at_position(one, fits[name], keywords, one.source.has(task.cube)).merge(
                on_control_sets(finals[name], others)
            )
            for name, one in tasks.items()
        }
        result = stacked(by_position, "position")
        result.update(controls(task, cube, fits, keywords))
        result.update(geometry(finals[main]))
        result.update(by_length(task, fits[main]))
        result.update(by_part(task, fits[main]))
        if unseen is not None:
            result.update(_held_out(finals[main], *unseen))
    if save is not None:
        finals[main].saved().save(save)
    pooling = (
        {"pool": way.pool, "parts": ",".join(source.parts)} if isinstance(source, InParts) else {}
    )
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
        method=way.name,
        **pooling,
        seed=seed,
    )


def fit_probe(
    cube: Cube,
    *,
    layer: int,
    position: str | None = None,
    label: str = "label",
    method: Any = "logistic",
    pool: str | None = None,
    parts: str | Iterable[str] | None = None,
    site: str = "residual",
    seed: int = 0,
) -> SavedProbe:
    """Fit a probe at one layer on every labelled contrast prompt, without cross-validation.

    Args:
        cube: A cube of labelled prompts, or its path.
        layer: The layer to read.
        position: The token position to read. By default it is "last", or else the cube's first.
        label: The column to predict. It must have two values.
        method: "logistic", "means", "mlp" or "attention", as for `probe`.
        pool: How to pool the scores of every token, as for `probe`.
        parts: The parts whose tokens to read, as for `probe`.
        site: Where in each block to read: "residual", "attention" or "mlp".
        seed: The seed of the sample of tokens, and of the training of "mlp" and "attention".

    Returns:
        A `store.Probe`, or for "mlp" a `store.MLPProbe`, or a `store.TokenProbe` if it reads
        tokens. Call it on activations to get logits, or save it for `score` and `audit`.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cube lacks the label, layer, position or tokens, or `method` is unknown.
    """
    way = choose_method(method, pool, seed=seed)
    if not way.can_save:
        raise cannot_save()
    cube, source = _opened(
        cubes.opened(cube, activations=False, site=site), way, position, parts, seed
    )
    task = make_task(cube, source, label=label, method=way, seed=seed)
    return task.final_probe(int(layer)).saved()


def _opened(
    cube: Cube, method: Method, position: str | None, parts: str | Iterable[str] | None, seed: int
) -> tuple[xr.Dataset, Source]:
    """Open a cube, and settle what the probe reads in it."""
    if method.pool is None:
        if parts is not None:
            raise InputError("--parts is for a probe of tokens. Add --pool or --method attention.")
        cube = cubes.opened(cube)
        return cube, AtPosition(cubes.position_in(cube, position))
    if position is not None:
        raise InputError("A probe of tokens has no position. Give --parts in place of --position.")
    cube = with_token_layers(cube)
    return cube, InParts(parts_in(cube, parts), seed)


def _by_position(task: Task, *, every: bool) -> dict[str, Task]:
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


def _checked_held_out(task: Task, given: Cube) -> tuple[xr.Dataset, np.ndarray]:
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
