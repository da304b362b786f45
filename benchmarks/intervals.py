"""How often an AUROC's interval misses the truth, and how often it finds a planted signal.

Name sections to run only those:
python -m benchmarks.intervals noise signal saved
"""

import sys

import numpy as np
from scipy.stats import norm

from analysis.inputs import cubes
from analysis.inputs.sources import AtPosition
from analysis.inputs.task import make_task
from analysis.stats.crossval import training_sets
from analysis.stats.intervals import Bootstrap, auroc, interval
from analysis.stats.methods import LOGISTIC
from tests import planted

FIRST_SEED = 50_000  # The intervals were developed on smaller seeds.

# The prompts in an item, the items, the layers and the width.
SHAPES = [
    (2, 32, 3, 64),
    (2, 10, 3, 64),
    (2, 100, 3, 64),
    (2, 32, 3, 1024),
    (2, 32, 12, 64),
    (1, 64, 3, 64),
]


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def validated(cube, seed, shuffles=0):
    """Cross-validate as `analysis.probe` does, without its baselines and controls."""
    cube = cubes.opened(cube)
    task = make_task(cube, AtPosition("last"), label="label", method=LOGISTIC, seed=seed)
    return task, task.cross_validate(cube["layer"].values.tolist(), shuffles)


def nested_intervals(task, fits):
    return [
        interval(task.bootstrap.auroc(labels, logits)).values
        for labels, logits in zip(fits.labels.T, fits.nested.T, strict=True)
    ]


def noise():
    """On noise, each shuffle of the labels is a run like the real one, and costs far less."""
    for size, items, layers, width in SHAPES:
        label, item = np.tile([1, 0], size * items // 2), np.arange(items).repeat(size)
        runs = []
        for seed in seeds(50):
            values = np.random.default_rng(seed).normal(size=(len(item), layers, width))
            cube = planted.cube(values, label=label, item_id=item)
            runs += nested_intervals(*validated(cube, seed, shuffles=79))
        estimate, low, high = np.transpose(runs)
        print(
            f"Noise, {items} items of {size}, {layers} layers of width {width}, {len(runs)} runs: "
            f"mean AUROC {estimate.mean():.3f}, interval above 0.5 in {(low > 0.5).mean():.1%}, "
            f"below in {(high < 0.5).mean():.1%}",
            flush=True,
        )


def signal():
    for items, strength in ((32, 1.5), (32, 2.5), (100, 1.0)):
        runs = [_with_truths(seed, items, strength) for seed in seeds(400)]
        *truths, _, low, high = np.transpose(runs)
        print(f"Signal {strength}, {items} pairs: interval above 0.5 in {(low > 0.5).mean():.1%}")
        for name, truth in zip(("the folds' probes", "the final probe"), truths, strict=True):
            print(f"  {name}: mean true AUROC {truth.mean():.3f}, {_misses(truth, low, high)}")


def _with_truths(seed, items, strength):
    """Return what the folds' probes and the final one score on new pairs, and the interval."""
    task, fits = validated(planted.pairs(seed, (0, strength, 0), items=items), seed)
    new = planted.pairs(seed + 10**6, (0, strength, 0), items=2000)

    def truth(layers, trained):
        logits = [
            LOGISTIC.logits(
                task.features(int(layer)),
                task.labels[:, None],
                [rows],
                new["activations"].values[:, layer, 0],
            ).ravel()
            for layer, rows in zip(layers, trained, strict=True)
        ]
        return auroc(np.tile(new["label"], len(logits)), np.concatenate(logits))

    folds = truth(fits.chosen[:, 0], training_sets(task.labels, task.folds))
    return folds, truth([fits.best_layer], [task.labels >= 0]), *nested_intervals(task, fits)[0]


def saved():
    """Two detectors that were fitted elsewhere and are equally good, with normal scores."""
    for items in (10, 32):
        label, item = np.tile([1, 0], items), np.arange(items).repeat(2)
        bootstrap = Bootstrap(item, FIRST_SEED)
        for truth in (0.75, 0.98):
            runs = []
            for seed in seeds(1000):
                scores = np.random.default_rng(seed).normal(size=(2, len(item)))
                scores += 2**0.5 * norm.ppf(truth) * label
                one, other = (bootstrap.auroc(label, values) for values in scores)
                runs.append([interval(draws).values[1:] for draws in (one, one - other)])
            own, lead = np.transpose(runs, (1, 2, 0))
            print(f"Saved, {items} pairs: true AUROC {truth}, {_misses(truth, *own)}")
            print(f"  true lead 0, {_misses(0, *lead)}", flush=True)


def _misses(truth, low, high):
    return f"above the interval in {(truth > high).mean():.1%}, below in {(truth < low).mean():.1%}"


if __name__ == "__main__":
    sections = {one.__name__: one for one in (noise, signal, saved)}
    for name in sys.argv[1:] or sections:
        sections[name]()
