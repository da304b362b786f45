"""Make runs.zip with the code of commit 8780c61. It is kept to show how the samples came about.

mkdir -p out/release
git archive 8780c61 sbtrace store analysis jobs | tar -x -C out/release
PYTHONPATH=out/release:. python -P tests/stored/8780c61/make_runs.py
"""

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import analysis
import sbtrace
import store
from jobs.cli import main
from sbtrace.loading.adapters import Adapter
from sbtrace.loading.checkpoint import SHORT_NAMES
from sbtrace.tuning.training import Trainer
from tests.promises.test_run_folders import COMMANDS, COMPARED, STUDY, relative_identity, words

HERE = Path(__file__).resolve().parent
save = Trainer._save


def save_and_press_ctrl_c(trainer, checkpoint, *state):
    save(trainer, checkpoint, *state)
    if "locked" in checkpoint.name:
        raise KeyboardInterrupt


with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
    shutil.unpack_archive(HERE.parent / "1/lock.zip")
    SHORT_NAMES["tiny"] = "tiny"  # This keeps the folder's full path out of the stores.
    Adapter.identity = relative_identity
    Path("study.toml").write_text(STUDY)
    expected = {}
    for name in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main(words(name, f"finished/{name}"))
        expected[name] = json.loads(printed.getvalue())[COMPARED[name]]
    with (
        mock.patch.object(Trainer, "_save", save_and_press_ctrl_c),
        contextlib.suppress(SystemExit),
    ):
        main(words("lock", "interrupted/lock"))

    model = sbtrace.load("tiny", dtype="float32", device_map="cpu")
    cube = sbtrace.capture(model, "pairs", limit=8, layers=1, tokens="user", out="finished/pairs")
    ways = {"mlp": {"method": "mlp"}, "rolling": {"pool": "rolling"}}
    for name, way in (ways | {"attention": {"method": "attention"}}).items():
        probe = analysis.fit_probe(cube, layer=1, **way)
        probe.save(f"finished/{name}.safetensors")
        expected[name] = analysis.score(probe, cube).logit.values.tolist()
    swept = store.open("finished/sweep")
    expected["sweep values"] = {name: swept[name].values.tolist() for name in swept.variables}
    Path("finished/expected.json").write_text(json.dumps(expected))

    with zipfile.ZipFile(HERE / "runs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted([*Path("finished").rglob("*"), *Path("interrupted").rglob("*")]):
            if path.is_file():
                archive.write(path)
