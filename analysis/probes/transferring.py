"""Does a probe carry to another model, once the two are lined up on neutral prompts?"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from scipy.stats import ortho_group

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.task import Task, labelled, make_task
from analysis.stats.alignment import Space, rotation
from analysis.stats.crossval import by_fold, fits_without, out_of_fold, project
from analysis.stats.folds import FOLDS, with_shuffles
from analysis.stats.intervals import auroc, interval, permutation_p, seeded, stacked
from analysis.stats.logistic import fit_logistic
from store import InputError
from store.disk.folder import Address, check_target
from store.table import among, column, fingerprints, provenance, texts_of

log = logging.getLogger("sbtrace")

RUNS = 20
_BLIND_RUNS = 199
ABOVE_CHANCE = 0.55  # A control is above chance if its whole interval lies above this AUROC.
ANCHORS_PER_AXIS = 4
_KS = (2, 4, 8, 16, 32, 64, 128)
_DEPTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass(frozen=True)
class _Side:
    """One model at one layer."""

    layer: int
    features: np.ndarray  # (prompt, dim), of the scored prompts
    space: Space
    anchors: np.ndarray  # (anchor, k)
    reduced: np.ndarray  # (prompt, k)

    @classmethod
    def fit(cls, layer: int, features: np.ndarray, anchors: np.ndarray, k: int) -> "_Side":
        space = Space.fit(anchors, k)
        return cls(layer, features, space, space(anchors), space(features))

    def first(self, k: int) -> "_Side":
        space = Space(self.space.mean, self.space.axes[:, :k])
        return replace(self, space=space, anchors=self.anchors[:, :k], reduced=self.reduced[:, :k])


def transfer(
    source: Cube,
    target: Cube,
    *,
    k: int = 32,
    depth: float = 0.57,
    position: str | None = None,
    label: str = "label",
    seed: int = 0,
    save: Address | None = None,
    save_alignment: Address | None = None,
) -> xr.Dataset:
    """Train on the source, and score items that it never trained on in the target: `aligned`.

    The anchors are each cube's `neutral` prompts. `save` writes the probe as it reads the target.
    docs/methods.md explains the results.
    """
    check_target(save, "--save")
    check_target(save_alignment, "--save-alignment")
    if k < 1 or not 0 <= depth <= 1:
        raise InputError("--k must be at least 1, and --depth a share between 0 and 1.")
    both = [cubes.opened(source), cubes.opened(target)]
    position = cubes.position_in(both[1], cubes.position_in(both[0], position))
    scored = cubes.shared(
        [labelled(cube, cubes.spelled(cube, label))[0] for cube in both], "contrast"
    )
    anchors = cubes.shared([_neutral(cube) for cube in both], "neutral")
    task = make_task(scored[0], label=label, method="logistic", preset=None, seed=seed)
    if not np.array_equal(task.labels, cubes.labels_of(scored[1], task.label, task.classes)):
        raise InputError(f"The two cubes give the same prompts different values of {label!r}.")

    def sides(at: float, most: int) -> list[_Side]:
        layers = [_layer_at(cube, at) for cube in both]
        return [
            _side(*parts, position, most) for parts in zip(scored, anchors, layers, strict=True)
        ]

    for cube in both:
        if "n_layers" not in cube.attrs:
            log.warning("A cube has no attr n_layers, so its last layer is taken for the model's.")
        layer = _layer_at(cube, depth)
        if abs(_depth_of(cube, layer) - depth) > 0.1:
            log.warning(
                "The layer nearest depth %g is %d, at %.2f.", depth, layer, _depth_of(cube, layer)
            )
    count = anchors[0].sizes["prompt"]
    wide = sides(depth, max(k, *_KS))
    rank = min(count // ANCHORS_PER_AXIS, *(side.anchors.shape[1] for side in wide))
    if k > rank:
        raise InputError(
            f"--k {k} needs {ANCHORS_PER_AXIS * k} anchors that span {k} dimensions in each model. "
            f"These {count} allow at most --k {rank}. Lower it, or add neutral prompts."
        )
    ours, theirs = (side.first(k) for side in wide)
    by_k = {n: _scores(task, *(s.first(n) for s in wide)) for n in sorted({k, *_KS}) if n <= rank}
    depths = {tuple(_layer_at(cube, at) for cube in both): at for at in (*_DEPTHS, depth)}
    by_depth = {
        round(float(np.mean([*map(_depth_of, both, layers)])), 4): _scores(
            task, *sides(at, k)
        ).assign(source_layer=layers[0], target_layer=layers[1])
        for layers, at in sorted(depths.items())
    }
    _save(task, ours, theirs, both[1], position, save, save_alignment)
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


def transfers(scores: xr.Dataset) -> bool:
    """Return whether the aligned probe beats chance, shuffled labels and shuffled anchors."""
    return bool(
        scores["aligned"].sel(bound="low") > 0.5
        and scores["p_value"] <= 0.05
        and scores["alignment_p_value"] <= 0.05
    )


def controls_above_chance(scores: xr.Dataset) -> xr.DataArray:
    """Mark each control that scores above chance, which none should."""
    return scores["controls"].sel(bound="low", drop=True) > ABOVE_CHANCE


def unguarded(features: np.ndarray, labels: np.ndarray, seed: int) -> xr.DataArray:
    """What the guard prevents: the AUROC of pure noise when all is fitted on the scored prompts."""
    rng = seeded(seed)
    rows = np.concatenate([np.flatnonzero(labels == side)[:128] for side in (0, 1)])
    features, labels = features[rows], labels[rows, None]
    source = Space.fit(features, len(rows) - 1)(features)
    noises = [rng.normal(size=(len(rows), 16 * len(rows))) for _ in range(5)]
    noises = [Space.fit(noise, source.shape[1])(noise) for noise in noises]
    scores = {}
    for k in sorted({*(n for n in _KS if n < source.shape[1]), source.shape[1]}):
        probe = fit_logistic(source[:, :k], labels)
        moved = (noise[:, :k] @ rotation(noise[:, :k], source[:, :k]) for noise in noises)
        scores[k] = np.mean([auroc(labels, project(noise, *probe)) for noise in moved])
    return xr.DataArray(list(scores.values()), {"unguarded_k": list(scores)})


def _neutral(cube: xr.Dataset) -> xr.Dataset:
    anchors = cube.isel(prompt=column(cube, "set", "contrast") == "neutral")
    if not anchors.sizes["prompt"]:
        raise InputError(
            "Each cube needs neutral prompts as anchors. Extract both with --prompts PAIRS neutral."
        )
    return anchors


def _depth_of(cube: xr.Dataset, layer: int) -> float:
    return float(layer / cubes.depth_of(cube))


def _layer_at(cube: xr.Dataset, depth: float) -> int:
    return min(cube["layer"].values.tolist(), key=lambda layer: abs(_depth_of(cube, layer) - depth))


def _side(scored: xr.Dataset, anchors: xr.Dataset, layer: int, position: str, k: int) -> _Side:
    features, neutral = (cubes.features_of(cube, layer, position) for cube in (scored, anchors))
    repeated = among(fingerprints(scored), anchors)
    if texts_of(anchors) is None:
        seen = {row.tobytes() for row in features}
        repeated = np.array([row.tobytes() in seen for row in neutral])
    if repeated.any():
        raise InputError(
            f"{repeated.sum()} anchors overlap the scored prompts, such as prompt "
            f"{anchors['prompt'].values[repeated][0]}. An alignment fitted on the prompts that it "
            "is scored on can carry a probe even to noise. Take them out of the neutral set."
        )
    return _Side.fit(layer, features, neutral, k)


def _draws(task: Task, train: np.ndarray, test: np.ndarray | None = None) -> np.ndarray:
    logits = out_of_fold(train, task.labels[:, None], task.folds, task.fit, scored=test)
    return task.bootstrap.auroc(task.labels, logits[:, 0])


def _moved(ours: _Side, theirs: _Side) -> np.ndarray:
    """The target's scored prompts in the source's coordinates."""
    return theirs.reduced @ rotation(theirs.anchors, ours.anchors)


def _scores(task: Task, ours: _Side, theirs: _Side) -> xr.Dataset:
    k = min(side.anchors.shape[1] for side in (ours, theirs))
    if not k:
        raise InputError(
            f"The anchors do not vary at layer {ours.layer}. Choose another --position."
        )
    ours, theirs = ours.first(k), theirs.first(k)
    return xr.Dataset(
        {
            "aligned": interval(_draws(task, ours.reduced, _moved(ours, theirs))),
            "target_own_k": interval(_draws(task, theirs.reduced)),
        }
    )


def _main_scores(task: Task, ours: _Side, theirs: _Side) -> xr.Dataset:
    rng, (anchors, k) = seeded(task.seed), ours.anchors.shape
    moved = _moved(ours, theirs)

    def noise() -> _Side:
        values = rng.normal(size=(anchors + len(moved), 4 * k))
        return _Side.fit(0, values[anchors:], values[:anchors], k)

    targets: dict[str, Callable[[], np.ndarray]] = {
        "random_rotation": lambda: moved @ ortho_group.rvs(k, random_state=rng),
        "shuffled_correspondence": lambda: _moved(
            ours, replace(theirs, anchors=rng.permutation(theirs.anchors))
        ),
        "noise_target": lambda: _moved(ours, noise()),
    }
    tests = [task.folds == fold for fold in range(FOLDS)]
    fits = fits_without(task.fit, ours.reduced, task.labels[:, None], tests)

    def scored(target: str, count: int) -> list[np.ndarray]:
        return [by_fold(targets[target](), task.folds, fits)[:, 0] for _ in range(count)]

    runs = {n: [task.bootstrap.auroc(task.labels, s) for s in scored(n, RUNS)] for n in targets}
    labels = with_shuffles(task.labels, task.items, task.folds, RUNS, task.seed)
    logits = out_of_fold(ours.reduced, labels, task.folds, task.fit, scored=moved)
    aligned, *runs["shuffled_labels"] = map(task.bootstrap.auroc, labels.T, logits.T)

    def mean(draws: list[np.ndarray]) -> xr.DataArray:
        """Each draw resamples the runs as well as the items."""
        weights = rng.multinomial(RUNS, np.full(RUNS, 1 / RUNS), len(aligned)).T
        weights[:, 0] = 1
        return interval((weights * draws).mean(axis=0))

    own, same_width = _draws(task, theirs.features), ours.features.shape == theirs.features.shape
    unchanged = (
        _draws(task, ours.features, theirs.features) if same_width else task.bootstrap.undefined
    )
    # If the target has a signal of its own, one meaningless rotation can score far from 0.5.
    # So the real one is ranked among many, and not only set beside their mean.
    blind = scored("shuffled_correspondence", _BLIND_RUNS)
    blind_aurocs = auroc(np.tile(task.labels[:, None], _BLIND_RUNS), np.column_stack(blind))
    ranges = {name: np.percentile(np.array(draws)[:, 0], [0, 100]) for name, draws in runs.items()}
    return _scores(task, ours, theirs).assign(
        p_value=permutation_p(aligned[0], np.array(runs["shuffled_labels"])[:, 0]),
        alignment_p_value=permutation_p(aligned[0], blind_aurocs),
        lowest_run=("control", [low for low, _ in ranges.values()]),
        highest_run=("control", [high for _, high in ranges.values()]),
        target_own=interval(own),
        loss=interval(own - aligned),
        source_own=interval(_draws(task, ours.features)),
        unchanged=interval(unchanged),
        controls=stacked({name: mean(draws) for name, draws in runs.items()}, "control"),
    )


def _save(
    task: Task,
    ours: _Side,
    theirs: _Side,
    target: xr.Dataset,
    position: str,
    probe_path: Address | None,
    alignment_path: Address | None,
) -> None:
    alignment = store.Alignment(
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
    )
    if alignment_path is not None:
        alignment.save(alignment_path)
    if probe_path is not None:
        weights, bias = task.fit(ours.reduced, task.labels[:, None])
        direction = ours.space.axes @ weights[:, 0]
        probe = task.as_probe(
            direction, bias[0] - ours.space.mean @ direction, ours.layer, position
        )
        alignment.carry(probe).save(probe_path)
