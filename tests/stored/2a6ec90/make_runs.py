"""Make runs.zip with the code of commit 2a6ec90. It is kept to show how the stores came about.

mkdir -p out/release
git archive 2a6ec90 sbtrace store analysis jobs | tar -x -C out/release
PYTHONPATH=out/release:. python tests/stored/2a6ec90/make_runs.py
"""

import contextlib
import shutil
import signal
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

from sbtrace.checkpoint import SHORT_NAMES
from store.writer import Writer

import sbtrace
from tests.promises.test_resuming import RUNS

HERE = Path(__file__).resolve().parent
write = Writer.write


def write_and_press_ctrl_c(writer, index, values):
    write(writer, index, values)
    signal.raise_signal(signal.SIGINT)


with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
    shutil.unpack_archive(HERE.parent / "1/lock.zip")
    SHORT_NAMES["tiny"] = "tiny"  # This keeps the folder's full path out of the stores.
    model = sbtrace.load("tiny", dtype="float32", device_map="cpu")
    for run in RUNS:
        run(model, f"finished/{run.__name__}")
        with (
            mock.patch.object(Writer, "write", write_and_press_ctrl_c),
            contextlib.suppress(KeyboardInterrupt),
        ):
            run(model, f"interrupted/{run.__name__}")
    with zipfile.ZipFile(HERE / "runs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted([*Path("finished").rglob("*"), *Path("interrupted").rglob("*")]):
            if path.is_file() and path.name != "lock":  # The lock file only held off other runs.
                archive.write(path)
