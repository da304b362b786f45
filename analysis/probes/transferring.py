"""Test whether a probe transfers to another model, once the two are aligned on neutral prompts.

The alignment rotates the principal components of one model onto those of the other.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from scipy.linalg import eigh, orthogonal_procrustes
from scipy.stats import ortho_group

import store
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.inputs.sources import AtPosition
from analysis.inputs.task import ProbeTask, labelled, make_task, readable
from analysis.options import TransferOptions
from analysis.stats.crossval import by_fold, out_of_fold, training_sets
from analysis.stats.folds import with_shuffles
from analysis.stats.intervals import auroc, interval, permutation_p, seeded, stacked
from analysis.stats.logistic import fit_logistic
from analysis.stats.methods import LOGISTIC
from store import InputError
from store.options import takes
from store.outputs import check_outputs
from store.table import among, column, fingerprints, provenance, site_of, texts_of

log = logging.getLogger("sbtrace")

RUNS = 20
_SHUFFLED_ANCHOR_RUNS = 199
ANCHORS_PER_AXIS = 4
_DEPTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

ABOVE_CHANCE = 0.55  # A control is above chance if its whole interval lies above this AUROC.
KS = (2, 4, 8, 16, 32, 64, 128)  # The numbers of principal components that are tried.


@dataclass(frozen=True)
class Space:
    """The leading principal components of one model's activations."""

    mean: np.ndarray  # (dim,)
    axes: np.ndarray  # (dim, k), orthonormal

    @classmethod
    def fit(cls, anchors: np.ndarray, k: int) -> "Space":
        """Fit `k` components to (anchor, dim) activations, or fewer if the anchors span fewer."""
        # scikit-learn's PCA would fill the missing axes with rounding noise, and it uses a
        # randomised solver on wide data.
        mean = anchors.mean(axis=0, dtype=float)
        centred = anchors - mean
        wide = centred.shape[1] > len(centred)
        gram = centred @ centred.T if wide else centred.T @ centred
        spectrum, vectors = eigh(gram, subset_by_index=[max(0, len(gram) - k), len(gram) - 1])
        keep = np.flatnonzero(spectrum > 1e-12 * spectrum[-1])[::-1]
        axes = vectors[:, keep]
        return cls(mean, centred.T @ axes / np.sqrt(spectrum[keep]) if wide else axes)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Reduce (prompt, dim) features to (prompt, k)."""
        return (features - self.mean) @ self.axes


@dataclass(frozen=True)
class Side:
    """One model's activations at one layer, in full and reduced to principal components."""

    layer: int
    features: np.ndarray  # (prompt, dim), of the scored prompts
    space: Space
    anchors: np.ndarray  # (anchor, k)
    reduced: np.ndarray  # (prompt, k)

    @classmethod
    def fit(cls, layer: int, features: np.ndarray, anchors: np.ndarray, k: int) -> "Side":
        space = Space.fit(anchors, k)
        return cls(layer, features, space, space(anchors), space(features))

    def first(self, k: int) -> "Side":
        """Keep only the first `k` components."""
        space = Space(self.space.mean, self.space.axes[:, :k])
        return replace(self, space=space, anchors=self.anchors[:, :k], reduced=self.reduced[:, :k])


@takes(TransferOptions)
def transfer(source: Cube, target: Cube, **keywords: Any) -> xr.Dataset:
    """Train a probe in one model, and test it on held-out items in another.

    The models are aligned on anchors, which are the prompts of both cubes' `neutral` set.

    Args:
        source: The cube to train on, or its path. It needs labelled prompts and neutral ones.
        target: Another model's cube of the same prompts, or its path.

    Returns:
        A Dataset in which `aligned` is the probe's AUROC in the target. `attrs["transfers"]` says
        whether that beats chance while no control does. docs/methods.md describes the other
        variables.

    Raises:
        Underpowered: If either label has fewer than five items.
        InputError: If the cubes share no prompts or disagree on their labels; the anchors are too
            few or overlap the scored prompts; `k` or `depth` is out of range; or a file cannot be
            written.
    """
    options = TransferOptions(**keywords)
    check_outputs(options, [source, target])
    k, depth, label = options.k, options.depth, options.label
    both = [cubes.opened(cube, site=options.site) for cube in (source, target)]
    position = cubes.position_in(both[1], cubes.position_in(both[0], options.position))
    read = AtPosition(position)
    scored = cubes.shared(
        [labelled(cube, cubes.spelled(cube, label))[0] for cube in both], "contrast"
    )
    both_have = readable(scored[0], read) & readable(scored[1], read)
    scored = [cube.isel(prompt=both_have) for cube in scored]
    anchors = cubes.shared([_anchors_of(cube) for cube in both], "neutral")
    task = make_task(scored[0], read, label=label, method=LOGISTIC, seed=options.seed)
    if not np.array_equal(task.labels, cubes.labels_of(scored[1], task.label, task.classes)):
        raise InputError(f"The two cubes give the same prompts different values of {label!r}.")

    def sides(at: float, most: int) -> list[Side]:
        layers = [_layer_at(cube, at) for cube in both]
        return [
            _side_of(*parts, position, most) for parts in zip(scored, anchors, layers, strict=True)
        ]

    for cube in both:
        _warn_of_depth(cube, depth)
    count = anchors[0].sizes["prompt"]
    wide = sides(depth, max(k, *KS))
    rank = min(count // ANCHORS_PER_AXIS, *(side.anchors.shape[1] for side in wide))
    if k > rank:
        raise InputError(
            f"`k={k}` needs {ANCHORS_PER_AXIS * k} anchors that span {k} dimensions in each model. "
            f"These {count} allow at most `k={rank}`. Lower it, or add neutral prompts."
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
    if options.save_alignment is not None:
        alignment.save(options.save_alignment)
    if options.save is not None:
        alignment.carry(_source_probe(task, ours)).save(options.save)
    main = _main_scores(task, ours, theirs)
    parts: list[xr.Dataset | xr.DataArray] = [
        main,
        controls_above_chance(main).rename("control_above_chance"),
        *(
            sweep.rename({name: f"{name}_by_{dim}" for name in sweep.data_vars})
            for dim, sweep in (("k", stacked(by_k, "k")), ("depth", stacked(by_depth, "depth")))
        ),
        unguarded(ours.features, task.labels, options.seed).rename("unguarded_noise"),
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
        seed=options.seed,
    )


def _warn_of_depth(cube: xr.Dataset, depth: float) -> None:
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


def _depth_of(cube: xr.Dataset, layer: int) -> float:
    return float(layer / cubes.depth_of(cube))


def _layer_at(cube: xr.Dataset, depth: float) -> int:
    return min(cube["layer"].values.tolist(), key=lambda layer: abs(_depth_of(cube, layer) - depth))


def _draws(task: ProbeTask, train: np.ndarray, test: np.ndarray | None = None) -> np.ndarray:
    logits = out_of_fold(train, task.labels[:, None], task.folds, task.method, scored=test)
    return task.bootstrap.auroc(task.labels, logits[:, 0])


def _aligned_features(ours: Side, theirs: Side) -> np.ndarray:
    """Return the target's scored prompts in the source's coordinates."""
    return theirs.reduced @ _rotation(theirs.anchors, ours.anchors)


def _scores(task: ProbeTask, ours: Side, theirs: Side) -> xr.Dataset:
    k = min(side.anchors.shape[1] for side in (ours, theirs))
    if not k:
        raise InputError(
            f"The anchors do not vary at layer {ours.layer}. Choose another `position=`."
        )
    ours, theirs = ours.first(k), theirs.first(k)
    return xr.Dataset(
        {
            "aligned": interval(_draws(task, ours.reduced, _aligned_features(ours, theirs))),
            "target_own_k": interval(_draws(task, theirs.reduced)),
        }
    )


def _main_scores(task: ProbeTask, ours: Side, theirs: Side) -> xr.Dataset:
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
    probes = task.method.fit(
        ours.reduced, task.labels[:, None], training_sets(task.labels, task.folds)
    )

    def scored(target: str, count: int) -> list[np.ndarray]:
        return [by_fold(probes(targets[target]()), task.folds)[:, 0] for _ in range(count)]

    runs = {n: [task.bootstrap.auroc(task.labels, s) for s in scored(n, RUNS)] for n in targets}
    labels = with_shuffles(task.labels, task.items, task.folds, RUNS, task.seed)
    logits = out_of_fold(ours.reduced, labels, task.folds, task.method, scored=moved)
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
    task: ProbeTask, ours: Side, theirs: Side, target: xr.Dataset, position: str
) -> store.Alignment:
    return store.Alignment(
        source_mean=ours.space.mean,
        source_axes=ours.space.axes,
        target_mean=theirs.space.mean,
        target_axes=theirs.space.axes,
        rotation=_rotation(theirs.anchors, ours.anchors),
        source_layer=ours.layer,
        target_layer=theirs.layer,
        position=position,
        source=provenance(task.cube),
        target=provenance(target),
        site=site_of(target),
    )


def _source_probe(task: ProbeTask, ours: Side) -> store.Probe:
    """Fit the source's probe on every item, within its principal components."""
    weights, biases = fit_logistic(ours.reduced, task.labels[:, None])
    direction = ours.space.axes @ weights[:, 0]
    bias = float(biases[0] - ours.space.mean @ direction)
    return store.Probe(direction=direction, bias=bias, **task.description(ours.layer))


def _anchors_of(cube: xr.Dataset) -> xr.Dataset:
    """Select a cube's neutral prompts, on which the alignment is fitted."""
    anchors = cube.isel(prompt=column(cube, "set", "contrast") == "neutral")
    if not anchors.sizes["prompt"]:
        raise InputError(
            "Each cube needs neutral prompts as anchors. Make both with "
            "`sbtrace extract --prompts PAIRS neutral`."
        )
    return anchors


def _side_of(scored: xr.Dataset, anchors: xr.Dataset, layer: int, position: str, k: int) -> Side:
    """Read one layer of one model, refusing anchors that repeat a scored prompt."""
    features, neutral = (cubes.features_of(cube, layer, position) for cube in (scored, anchors))
    repeated = among(fingerprints(scored), anchors)
    if texts_of(anchors) is None:
        seen = {row.tobytes() for row in features}
        repeated = np.array([row.tobytes() in seen for row in neutral])
    if repeated.any():
        raise InputError(
            f"{repeated.sum()} anchors overlap the scored prompts, such as prompt "
            f"{anchors['prompt'].values[repeated][0]}. An alignment fitted on the prompts that it "
            "is scored on can transfer a probe even to noise. Take them out of the neutral set."
        )
    return Side.fit(layer, features, neutral, k)


def _rotation(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Return the scaled (k, k) rotation that moves the target's anchors closest to the source's."""
    return (
        orthogonal_procrustes(target, source)[0] * np.linalg.norm(source) / np.linalg.norm(target)
    )


def transfers(scores: xr.Dataset) -> bool:
    """Return whether the aligned probe is above chance, and no control is."""
    return beats_chance(scores) and not controls_above_chance(scores).any()


def beats_chance(scores: xr.Dataset) -> bool:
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
    """Return the AUROC, by k, that pure noise gets if all is fitted on the scored prompts."""
    rng = seeded(seed)
    rows = np.concatenate([np.flatnonzero(labels == side)[:128] for side in (0, 1)])
    features, labels = features[rows], labels[rows, None]
    source = Space.fit(features, len(rows) - 1)(features)
    noises = [rng.normal(size=(len(rows), 16 * len(rows))) for _ in range(5)]
    noises = [Space.fit(noise, source.shape[1])(noise) for noise in noises]
    scores = {}
    for k in sorted({*(n for n in KS if n < source.shape[1]), source.shape[1]}):
        probe = fit_logistic(source[:, :k], labels)
        moved = (noise[:, :k] @ _rotation(noise[:, :k], source[:, :k]) for noise in noises)
        scores[k] = np.mean([auroc(labels, probe(noise).round(9)) for noise in moved])
    return xr.DataArray(list(scores.values()), {"unguarded_k": list(scores)})
