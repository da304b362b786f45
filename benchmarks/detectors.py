"""Probes of tokens: what they find, how they scale, and their speed beside probelab's.

Name sections to run only those: python -m benchmarks.detectors planted noise tall peers scaling
"""

import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import xarray as xr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import analysis
from analysis.stats.logistic import fit_logistic
from benchmarks.analyses import correlated
from benchmarks.timing import race, show, watched
from store.detectors import POOLS
from store.disk.encoding import Layout, placeholder
from store.disk.writer import writing
from store.tokens import blank_tokens
from tests import planted_tokens

WAYS = {pool: {"pool": pool} for pool in POOLS} | {"attention": {"method": "attention"}}
LONG = 500  # tokens


def planted():
    """Six tokens, moved by 4 standard deviations, in half of 400 transcripts."""
    for shortest in (20, 200):
        for width in (24, 96, 384):
            found = {name: [] for name in ("mean", "rolling", "attention")}
            for seed in (101, 102, 103):
                cube = planted_tokens.six_tokens(
                    seed, count=400, width=width, strength=4, shortest=shortest
                )
                long = cube["length"].values >= LONG
                for name, scores in found.items():
                    logits = analysis.probe(cube, shuffles=0, **WAYS[name])["nested_logit"][0]
                    scores.append(roc_auc_score(cube["label"][long], logits[long]))
            title = f"Six tokens in {shortest} to 900, width {width}, AUROC from {LONG} tokens up"
            print(f"{title}: {_ranges(found)}", flush=True)


def noise():
    """Noise whose length tells of the label. No pooling should beat the length baseline."""
    leads, beaten = {name: [] for name in WAYS}, 0
    for seed, width in enumerate((24, 24, 96, 96, 384), 201):
        cube = planted_tokens.unequal_noise(seed, count=300, width=width)
        for name, way in WAYS.items():
            gap = analysis.probe(cube, shuffles=0, **way)["baseline_gap"].sel(baseline="length")
            leads[name].append(gap.sel(bound="estimate").item())
            beaten += gap.sel(bound="low").item() > 0
    print(f"Noise, lead over the length baseline: {_ranges(leads)}; beaten {beaten} times")


def _ranges(found):
    return ", ".join(f"{name} {min(x):.2f} to {max(x):.2f}" for name, x in found.items())


def _vectors(rng, rows, width):
    labels = np.resize([1, 0], rows)
    values = rng.standard_normal((rows, width), np.float32)
    values += correlated(rng, (rows, width))
    values[::2] += 3 * rng.normal(size=width) / width**0.5
    return values, labels


def tall():
    """One label vector, with more rows than dimensions."""
    values, labels = _vectors(np.random.default_rng(0), 20_000, 3584)

    def theirs():
        scaled = StandardScaler().fit_transform(values)
        return LogisticRegression(max_iter=1000).fit(scaled, labels).decision_function(scaled)

    def check(logits):
        # scikit-learn stops at its default tolerance, a little short of the optimum.
        assert np.corrcoef(*logits.values())[0, 1] > 0.999

    ours = lambda: fit_logistic(values, labels[:, None])(values)[:, 0]  # noqa: E731
    show(
        "Logistic, 20,000 × 3,584", race({"sbtrace": ours, "scikit-learn": theirs}, check, rounds=1)
    )


def peers():
    """One fit with each library's defaults, to tokens in memory, scored on other transcripts."""
    rng, width, count = np.random.default_rng(0), 1024, 240
    lengths, labels = rng.integers(20, 400, 2 * count), np.resize([1, 0], 2 * count)
    values = rng.standard_normal((lengths.sum(), width), np.float32)
    values += correlated(rng, values.shape)
    transcripts, direction = np.split(values, np.cumsum(lengths)[:-1]), rng.normal(size=width)
    for own in transcripts[::2]:
        start = rng.integers(len(own) - 5)
        own[start : start + 6] += 12 * direction / np.linalg.norm(direction)
    train, test = transcripts[:count], transcripts[count:]
    cube = planted_tokens.cube([own[:, None] for own in train], label=labels[:count])

    if find_spec("probelab"):
        races = {name: ("probelab", partial(_probelab, name)) for name in ("mean", "attention")}
    else:
        print("probelab is not installed, so scikit-learn stands in, and attention has no rival.")
        races = {"mean": ("scikit-learn", _scikit_learn)}
    for name, (rival, prepare) in races.items():
        scores = {}

        def check(probes, scores=scores):
            for who, probe in probes.items():
                scores[who] = roc_auc_score(labels[count:], [probe(own) for own in test])

        ours = partial(analysis.fit_probe, cube, layer=0, **WAYS[name])
        seconds = race({"sbtrace": ours, rival: prepare(train, labels[:count])}, check, rounds=1)
        aurocs = " against ".join(f"{score:.3f}" for score in scores.values())
        show(f"Fit, {name}, {lengths[:count].sum():,} × {width}, AUROC {aurocs}", seconds)


def _probelab(name, train, labels):
    """Return a function that fits probelab's probe, and returns a function of one transcript."""
    import probelab
    import torch

    def wrapped(transcripts):
        offsets = torch.tensor(np.cumsum([0, *map(len, transcripts)]))
        return probelab.Activations.from_flat(torch.tensor(np.concatenate(transcripts)), offsets)

    kind = probelab.probes.Attention if name == "attention" else probelab.probes.Logistic
    activations = wrapped(train)

    def fit():
        probe = kind(seed=0, device="cpu").fit(activations, labels.tolist())
        return lambda own: probe.predict_logits(wrapped([own])).mean().item()

    return fit


def _scikit_learn(train, labels):
    values, lengths = np.concatenate(train), np.array([len(own) for own in train])

    def fit():
        scaler = StandardScaler().fit(values)
        probe = LogisticRegression(max_iter=1000).fit(
            scaler.transform(values), labels.repeat(lengths), (1 / lengths).repeat(lengths)
        )
        return lambda own: probe.decision_function(scaler.transform(own)).mean()

    return fit


def scaling():
    """`sbtrace probe` with its defaults, on a 0.2 GB store and on two with ten times the tokens."""
    stores = {"0.2 GB": (200, 125), "10× as long": (200, 1250), "10× as many": (2000, 125)}
    ways, first = {"rolling": ("--pool", "rolling"), "attention": ("--method", "attention")}, {}
    for title, (count, length) in stores.items():
        with tempfile.TemporaryDirectory() as folder:
            _write_store(Path(folder, "cube"), count, length)
            for name, flags in ways.items():
                run = watched("probe", Path(folder, "cube"), *flags)
                base = first.setdefault(name, run)
                print(
                    f"Probe, {name}, {title}: {run['wall']:.0f} s "
                    f"({run['wall'] / base['wall']:.1f}×), {run['resident']:.2f} GB "
                    f"({run['resident'] / base['resident']:.2f}×), "
                    f"AUROC {run['nested']['auroc']['estimate']:.2f}",
                    flush=True,
                )


def _write_store(path, count, length, width=2048):
    """Write one layer of `count` transcripts, of `length` tokens on average, with six planted."""
    rng, sizes = (
        np.random.default_rng(0),
        {"prompt": count, "layer": 1, "position": 1, "dim": width},
    )
    labels, direction = np.resize([1, 0], count), rng.normal(size=width) / width**0.5
    coords = {"prompt": np.arange(count), "layer": [0], "position": np.array(["last"], object)}
    coords |= {"label": ("prompt", labels), "item_id": ("prompt", np.arange(count))}
    attrs = {"format_version": 1, "kind": "cube"}
    skeleton = xr.Dataset({"activations": placeholder(sizes, np.float32)}, coords, attrs)
    blank = blank_tokens(["activations"], [0], width)
    layout = Layout(skeleton, ("activations",), 10_000 // length, blank)
    with writing(path, layout, settings={}, environment=dict, size=0, overwrite=False) as writer:
        for block in list(writer.missing):
            own = labels[layout.rows(block)]
            lengths = rng.integers(length // 5, 9 * length // 5, len(own))
            values, ends = rng.standard_normal((lengths.sum(), 1, width), "f4"), lengths.cumsum()
            for end in ends[own == 1]:
                values[end - 16 : end - 10] += 16 * direction
            index = np.concatenate([np.arange(size) for size in lengths])
            ids = rng.integers(5000, size=len(index))
            tokens = {"activations": values, "prompt": np.arange(len(own)).repeat(lengths)}
            tokens |= {"index": index, "start": index, "id": ids, "turn": np.ones_like(ids)}
            tokens["text"] = np.array([f" w{number}" for number in ids], object)
            tokens["part"] = np.full(len(ids), "answer", object)
            stored = {f"tokens/{name}": array for name, array in tokens.items()}
            writer.write(block, stored | {"activations": values[ends - 1, :, None]})
        writer.finish()


if __name__ == "__main__":
    sections = {section.__name__: section for section in (planted, noise, tall, peers, scaling)}
    for name in sys.argv[1:] or sections:
        start = time.perf_counter()
        sections[name]()
        print(f"({name} took {time.perf_counter() - start:.0f} s)", flush=True)
