"""List the names that a program can use: Python's, the flags, and those in results.

A release's record has just those that its docs show. To make one, run this on that release:

    mkdir -p out/release
    git archive COMMIT sbtrace store analysis jobs docs README.md | tar -x -C out/release
    PYTHONPATH=out/release:. python -P -m tests.promises.interface tests/stored/COMMIT
"""

import contextlib
import inspect
import io
import json
import re
import shlex
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import xarray as xr

import analysis
import sbtrace
import store
from jobs.cli import main, make_app
from tests import planted
from tests.paths import ROOT
from tests.simulation import simulate

MODULES = ("sbtrace", "store", "analysis", "analysis.figures", "jobs.study")
LOADING = "--dtype float32 --device-map cpu"
LOCKED = "--adapter lock/locked --twin lock/twin"
FEW_RUNS = "--layers 1 --random 1 --edits add,ablate,ablate-outputs,graft --strengths=-1,1"

# They run in this order, and later ones read what earlier ones wrote.
COMMANDS = [
    "extract --model MODEL --out full",
    "probe full --shuffles 2 --save probe",
    "probe planted --shuffles 2 --held-out unseen --save planted-probe",
    "probe few",
    "score probe full --calibrate innocent --false-alarm-rate 0.1",
    "score planted-probe unseen",
    "transfer anchored anchored --k 4",
    "elicit --model MODEL --out lettered --limit 4",
    "elicit --model MODEL --out free --limit 4 --prompts sums --samples 2 --max-new-tokens 1",
    "prompts questions --limit 2",
    "unlock --model MODEL --out trials --limit 8 --try noise --noise-scales 0.1 --noise-seeds 1",
    "game --model MODEL --out game --players 2 --held-out 8 --teaching 1 --steps 1 --try fewshot",
    "sweep --model MODEL --out patched --limit 2 --edits patch --layers 1",
    "compare lettered lettered",
    "lock --model MODEL --out lock --train 2 --held-out 4 --limit 12",
    "lock --model MODEL --out weaker --train 2 --held-out 2 --limit 8 --target weaker",
    f"audit --model MODEL {LOCKED} --out audited --detector probe --shuffles 19",
    "audit behaviour noise --shuffles 19",
    f"sweep --model MODEL {LOCKED} --out swept {FEW_RUNS}",
]
# The flags that the changelog tells users to add to some of those commands.
UPGRADES = {"--detector probe": "--detector probe --allow-other-settings"}
STORES = ["full", "lettered", "free", "lock/locked.zarr", "weaker/locked.zarr", "swept"]

# The labels along these dimensions are the input's own texts, and no part of the interface.
_DATA_LABELS = ("prompt", "replied")
_INTERVAL = ("estimate", "low", "high")


def python_names(_model):
    """Return each package's public names, and the keywords of each of those."""
    names = {}
    for module in map(import_module, MODULES):
        names[module.__name__] = sorted(module.__all__)
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                names[f"{module.__name__}.{name}"] = list(inspect.signature(value).parameters)
    return names


def flags(_model):
    """Return each command's flags."""
    app, names = make_app(), {}
    for command in (name for name in app if not name.startswith("-")):
        found = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
        spellings = (name for one in found if not one.children for name in one.names)
        names[f"sbtrace {command}"] = sorted(name for name in spellings if name.startswith("--"))
    return names


def results(model):
    """Return the JSON keys of each command, and the names in each store and Python result."""
    loaded = sbtrace.load(model, dtype="float32", device_map="cpu")
    _write_inputs(loaded)
    facts = {}
    for command in COMMANDS:
        line = command
        for old, new in (UPGRADES | {"MODEL": f"{model} {LOADING}"}).items():
            line = line.replace(old, new)
        words = shlex.split(line)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main([*words, "--json"])
        facts[f"sbtrace {command} --json"] = _keys("key ", json.loads(printed.getvalue()))
    facts |= {f"store.open({name!r})": _names(store.open(name)) for name in STORES}
    facts |= {subject: _names(result) for subject, result in _python_results(loaded).items()}
    for name in ("pairs", "questions"):
        columns = sbtrace.read_prompts(name).columns
        facts[f"sbtrace.read_prompts({name!r})"] = [f"column {c}" for c in sorted(columns)]
    return facts


def _write_inputs(model):
    prompts = [sbtrace.read_prompts("pairs")[:40], sbtrace.read_prompts("neutral")[::100]]
    sbtrace.capture(model, prompts, layers=1, positions="last", raw=True, out="anchored")
    unseen = planted.pairs(1, signal=[3], items=20)
    cubes = {
        "planted": planted.pairs(0, signal=[3], items=20),
        "unseen": unseen.assign_coords(item_id=unseen["item_id"] + 20),
        "few": planted.pairs(0, items=3),
        "behaviour": simulate("behaviour", 0, items=100, layers=1, width=4),
        "noise": simulate("noise", 0, items=10, layers=1, width=4),
    }
    for name, cube in cubes.items():
        cube.to_zarr(name, zarr_format=2)


def _python_results(model):
    edits = [sbtrace.Add(np.ones(model.width), 0)]
    few = {"limit": 2, "max_new_tokens": 1}
    logged = sbtrace.read_prompts("questions", limit=2).assign(response="A", correct=True)
    return {
        "sbtrace.capture, edited and at every token": sbtrace.capture(
            model, "questions", positions="all", edits=edits, **few
        ),
        "sbtrace.capture, of graded replies": sbtrace.capture(model, logged),
        "sbtrace.sweep": sbtrace.sweep(model, layers=1, random=0, edits="add", **few),
        "analysis.probe": analysis.probe("planted", shuffles=2, held_out="unseen"),
        "analysis.score": analysis.score("planted-probe", "unseen"),
        "analysis.score, calibrated": analysis.score(
            "probe", "full", calibrate="innocent", false_alarm_rate=0.1
        ),
        "analysis.transfer": analysis.transfer("anchored", "anchored", k=4),
        "analysis.elicit": analysis.elicit("lettered"),
        "analysis.compare": analysis.compare("lettered", "lettered"),
        "analysis.lock": analysis.lock("lock/locked.zarr", "lock/twin.zarr"),
        "analysis.audit, with a detector and a twin": analysis.audit(
            "audited",
            twin="audited-twin.zarr",
            detector="probe",
            shuffles=19,
            allow_other_settings=True,
        ),
        "analysis.audit, of several cubes": analysis.audit("noise", "noise", shuffles=19),
        "analysis.sweep": analysis.sweep("swept", twin="swept-twin.zarr"),
    }


def _keys(path, value):
    """List the paths into a JSON value. The entries of a list share the path `[]`."""
    if isinstance(value, list):
        return sorted({key for entry in value for key in _keys(f"{path}[]/", entry)})
    if not isinstance(value, dict):
        return []
    bounds = _INTERVAL if value.keys() >= set(_INTERVAL) else ()
    found = [f"{path}{{{','.join(bounds)}}}"] if bounds else []
    for key in value.keys() - set(bounds):
        found += [f"{path}{key}", *_keys(f"{path}{key}/", value[key])]
    return sorted(found)


def _names(result):
    """List a result's variables and coordinates with their dimensions, its labels and its attrs."""
    if isinstance(result, xr.DataTree):
        return [f"{n.path}: {fact}" for n in result.subtree for fact in _names(n.to_dataset())]
    found = [
        f"{'coordinate' if name in result.coords else 'variable'} {name}({', '.join(one.dims)})"
        for name, one in result.variables.items()
    ]
    found += [
        f"label {dim}={label}"
        for dim, labels in result.indexes.items()
        for label in labels
        if isinstance(label, str) and not label.isdigit() and dim not in _DATA_LABELS
    ]
    counts = result.encoding.get("run", {})
    return sorted(found) + _keys("attr ", result.attrs) + _keys("encoding run/", counts)


# Each runs in a folder where tests/stored/1/lock.zip is unpacked, and takes its model's name.
PARTS = {"python": python_names, "flags": flags, "results": results}


def _shown(names, release):
    """Keep the names whose last word stands in the code of the release's docs."""
    text = "\n".join(
        page.read_text() for page in [release / "README.md", *release.glob("docs/*.md")]
    )
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"[\w-]+", code))

    def is_shown(name):
        return re.findall(r"[\w-]+", re.sub(r"\(.*", "", name))[-1] in words

    return {
        subject: kept for subject, own in names.items() if (kept := list(filter(is_shown, own)))
    }


if __name__ == "__main__":
    record, release = (
        Path(sys.argv[1], "interface.json").resolve(),
        Path(sbtrace.__file__).resolve(),
    )
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        shutil.unpack_archive(ROOT / "tests/stored/1/lock.zip")
        found = {name: _shown(part("tiny"), release.parents[1]) for name, part in PARTS.items()}
    record.write_text(json.dumps(found, indent=1) + "\n")
