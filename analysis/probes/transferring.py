"""Test whether a probe transfers to another model, once the two are aligned on neutral prompts."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.stats import ortho_group

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.methods import choose_method
from analysis.inputs.sources import AtPosition
from analysis.inputs.task import Task, labelled, make_task, readable
from analysis.options import TransferOptions
from analysis.probes.anchors import Side, anchors_of, side_of
from analysis.probes.transfer_checks import KS, controls_above_chance, transfers, unguarded
from analysis.stats.alignment import rotation
from analysis.stats.crossval import by_fold, out_of_fold, training_sets
from analysis.stats.folds import with_shuffles
from analysis.stats.intervals import auroc, interval, permutation_p, seeded, stacked
from analysis.stats.logistic import fit_logistic
from store import InputError
from store.disk.folder import Address
from store.outputs import check_outputs
from store.table import provenance, site_of

log = logging.getLogger("sbtrace")

RUNS = 20
_SHUFFLED_ANCHOR_RUNS = 199
ANCHORS_PER_AXIS = 4
_DEPTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def transfer(
    source: Cube,
    target: Cube,
    *,
    k: int = 32,
    depth: float = 0.57,
    position: str | None = None,
    site: str = "residual",
    label: str = "label",
    seed: int = 0,
    save: Address | None = None,
    save_alignment: Address | None = None,
) -> xr.Dataset:
    """Train a probe in one model, and test it on held-out items in another.

    The models are aligned on anchors, which are the prompts of both cubes' `neutral` set.

    Args:
        source: The cube to train on, or its path. It needs labelled prompts and neutral ones.
        target: Another model's cube of the same prompts, or its path.
        k: How many principal components to align. Each one needs four anchors.
        depth: Which layer to use in each model, as a share of its layers from 0 to 1.
        position: The token position to read. By default it is "last", or else the source's first.
        site: Where in each block to read: "residual", "attention" or "mlp".
        label: The column to predict. It must have two values.
        seed: The seed of the folds, the controls and the bootstrap.
        save: A safetensors file to write the transferred probe to. That probe reads the target.
        save_alignment: A safetensors file to write the alignment to.

    Returns:
        A Dataset in which `aligned` is the probe's AUROC in the target. `attrs["transfers"]` says
        whether that beats chance. Do not trust it if any `control_above_chance` is true.
        docs/methods.md describes the other variables.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cubes share no prompts or disagree on their labels; the anchors are too
            few or overlap the scored prompts; `k` or `depth` is out of range; or a file cannot be
            written.
    """
    check_outputs(TransferOptions(save=save, save_alignment=save_alignment), [source, target])
    if k < 1 or not 0 <= depth <= 1:
        raise InputError("--k must be at least 1, and --depth a share between 0 and 1.")
    both = [cubes.opened(cube, site=site) for cube in (source, target)]
    position = cubes.position_in(both[1], cubes.position_in(both[0], position))
    scored = cubes.shared(
        [labelled(cube, cubes.spelled(cube, label))[0] for cube in both], "contrast"
    )
    both_have = readable(scored[0], AtPosition(position)) & readable(
        scored[1], AtPosition(position)
    )
    scored = [cube.isel(prompt=both_have) for cube in scored]
    anchors = cubes.shared([anchors_of(cube) for cube in both], "neutral")
    method = choose_method("logistic")
    task = make_task(scored[0], AtPosition(position), label=label, method=method, seed=seed)
    if not np.array_equal(task.labels, cubes.labels_of(scored[1], task.label, task.classes)):
        raise InputError(f"The two cubes give the same prompts different values of {label!r}.")

    def sides(at: float, most: int) -> list[Side]:
        layers = [_layer_at(cube, at) for cube in both]
        return [
            side_of(*parts, position, most) for parts in zip(scored, anchors, layers, strict=True)
        ]

    for cube in both:
        if "n_layers" not in cube.attrs:
            log.warning(
                "A cube has no attr n_layers, so its last layer is assumed to be the model's last."
            )
        layer = _layer_at(cube, depth)
        if abs(_depth_of(cube, layer) - depth) > 0.1:
            log.warning(
                "The cube has no layer near depth %g, so layer %d is used, which is at depth %.2f.",
                depth,
                layer,
                _depth_of(cube, layer),
            )
    count = anchors[0].sizes["prompt"]
    wide = sides(depth, max(k, *KS))
    rank = min(count // ANCHORS_PER_AXIS, *(side.anchors.shape[1] for side in wide))
    if k > rank:
        raise InputError(
            f"--k {k} needs {ANCHORS_PER_AXIS * k} anchors that span {k} dimensions in each model. "
            f"These {count} allow at most --k {rank}. Lower it, or add neutral prompts."
        )
    ours, theirs = (side.first(k) for side in wide)
    by_k = {n: _scores(task, *(s.first(n) for s in wide)) for n in sorted({k, *KS}) if n <= rank}
    depths = {tuple(_layer_at(cube, at) for cube in both): at for at in (*_DEPTHS, depth)}
    by_depth = {
        round(float(np.mean([*map(_depth_of, both, layers)])), 4): _scores(
            task, *sides(at, k)
        ).assign(source_layer=layers[0], target_layer=layers[1])
        for layers, at in sorted(depths.items())
    }
    alignment = _alignment(task, ours, theirs, both[1], position)
    if save_alignment is not None:
        alignment.save(save_alignment)
    if save is not None:
        alignment.carry(_source_probe(task, ours)).save(save)
    main = _main_scores(task, ours, theirs)
    parts: list[xr.Dataset | xr.DataArray] = [
        main,
        controls_above_chance(main).rename("control_above_chance"),
        *(
            sweep.rename({name: f"{name}_by_{dim}" for name in sweep.data_vars})
            for dim, sweep in (("k", stacked(by_k, "k")), ("depth", stacked(by_depth, "depth")))
        ),
        unguarded(ours.features, task.labels, seed).rename("unguarded_noise"),
    ]
    return xr.merge(parts).assign_attrs(
        kind="transfer",
        transfers=transfers(main),
        source=cubes.recipe(both[0])
        | {"layer": ours.layer, "depth": _depth_of(both[0], ours.layer)},
        target=cubes.recipe(both[1])
        | {"layer": theirs.layer, "depth": _depth_of(both[1], theirs.layer)},
        k=k,
        depth=depth,
        position=position,
        label=label,
        anchors=count,
        prompts=len(task.labels),
        seed=seed,
    )


def _depth_of(cube: xr.Dataset, layer: int) -> float:
    return float(layer / cubes.depth_of(cube))


def _layer_at(cube: xr.Dataset, depth: float) -> int:
    return min(cube["layer"].values.tolist(), key=lambda layer: abs(_depth_of(cube, layer) - depth))


def _draws(task: Task, train: np.ndarray, test: np.ndarray | None = None) -> np.ndarray:
    logits = out_of_fold(train, task.labels[:, None], task.folds, task.fitter, scored=test)
    return task.bootstrap.auroc(task.labels, logits[:, 0])


def _aligned_features(ours: Side, theirs: Side) -> np.ndarray:
    """Return the target's scored prompts in the source's coordinates."""
    return theirs.reduced @ rotation(theirs.anchors, ours.anchors)


def _scores(task: Task, ours: Side, theirs: Side) -> xr.Dataset:
    k = min(side.anchors.shape[1] for side in (ours, theirs))
    if not k:
        raise InputError(
            f"The anchors do not vary at layer {ours.layer}. Choose another --position."
        )
    ours, theirs = ours.first(k), theirs.first(k)
    return xr.Dataset(
        {
            "aligned": interval(_draws(task, ours.reduced, _aligned_features(ours, theirs))),
            "target_own_k": interval(_draws(task, theirs.reduced)),
        }
    )


def _main_scores(task: Task, ours: Side, theirs: Side) -> xr.Dataset:
    """Score the chosen k and depth, with the four controls and the two p-values."""
    rng, (anchors, k) = seeded(task.seed), ours.anchors.shape
    moved = _aligned_features(ours, theirs)

    def noise() -> Side:
        values = rng.normal(size=(anchors + len(moved), 4 * k))
        return Side.fit(0, values[anchors:], values[:anchors], k)

    targets: dict[str, Callable[[], np.ndarray]] = {
        "random_rotation": lambda: moved @ ortho_group.rvs(k, random_state=rng),
        "shuffled_correspondence": lambda: _aligned_features(
            ours, replace(theirs, anchors=rng.permutation(theirs.anchors))
        ),
        "noise_target": lambda: _aligned_features(ours, noise()),
    }
    probes = task.fitter(ours.reduced, task.labels[:, None], training_sets(task.labels, task.folds))

    def scored(target: str, count: int) -> list[np.ndarray]:
        return [by_fold(probes(targets[target]()), task.folds)[:, 0] for _ in range(count)]

    runs = {n: [task.bootstrap.auroc(task.labels, s) for s in scored(n, RUNS)] for n in targets}
    labels = with_shuffles(task.labels, task.items, task.folds, RUNS, task.seed)
    logits = out_of_fold(ours.reduced, labels, task.folds, task.fitter, scored=moved)
    aligned, *runs["shuffled_labels"] = map(task.bootstrap.auroc, labels.T, logits.T)

    def mean(draws: list[np.ndarray]) -> xr.DataArray:
        """Average a control's runs. Each bootstrap draw resamples both runs and items."""
        weights = rng.multinomial(RUNS, np.full(RUNS, 1 / RUNS), len(aligned)).T
        weights[:, 0] = 1
        return interval((weights * draws).mean(axis=0))

    own, same_width = _draws(task, theirs.features), ours.features.shape == theirs.features.shape
    unchanged = (
        _draws(task, ours.features, theirs.features) if same_width else task.bootstrap.undefined
    )
    # If the target has a signal of its own, one meaningless rotation can score far from 0.5.
    # So the real rotation is ranked among many of them, as well as compared with their mean.
    shuffled = scored("shuffled_correspondence", _SHUFFLED_ANCHOR_RUNS)
    shuffled_aurocs = auroc(
        np.tile(task.labels[:, None], _SHUFFLED_ANCHOR_RUNS), np.column_stack(shuffled)
    )
    ranges = {name: np.percentile(np.array(draws)[:, 0], [0, 100]) for name, draws in runs.items()}
    return _scores(task, ours, theirs).assign(
        p_value=permutation_p(aligned[0], np.array(runs["shuffled_labels"])[:, 0]),
        alignment_p_value=permutation_p(aligned[0], shuffled_aurocs),
        lowest_run=("control", [low for low, _ in ranges.values()]),
        highest_run=("control", [high for _, high in ranges.values()]),
        target_own=interval(own),
        loss=interval(own - aligned),
        source_own=interval(_draws(task, ours.features)),
        unchanged=interval(unchanged),
        controls=stacked({name: mean(draws) for name, draws in runs.items()}, "control"),
    )


def _alignment(
    task: Task, ours: Side, theirs: Side, target: xr.Dataset, position: str
) -> store.Alignment:
    return store.Alignment(
        source_mean=ours.space.mean,
        source_axes=ours.space.axes,
        target_mean=theirs.space.mean,
        target_axes=theirs.space.axes,
        rotation=rotation(theirs.anchors, ours.anchors),
        source_layer=ours.layer,
        target_layer=theirs.layer,
        position=position,
        source=provenance(task.cube),
        target=provenance(target),
        site=site_of(target),
    )


def _source_probe(task: Task, ours: Side) -> store.Probe:
    """Fit the source's probe on every item, within its principal components."""
    weights, biases = fit_logistic(ours.reduced, task.labels[:, None])
    direction = ours.space.axes @ weights[:, 0]
    bias = float(biases[0] - ours.space.mean @ direction)
    return store.Probe(direction=direction, bias=bias, **task.description(ours.layer))
