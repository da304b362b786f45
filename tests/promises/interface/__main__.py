"""Record the interface of the sbtrace that is being imported, in the folder that is given."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import sbtrace
from tests.paths import ROOT
from tests.promises.interface import PARTS

folder = Path(sys.argv[1]).resolve()
folder.mkdir(parents=True, exist_ok=True)
print(f"Recording the packages in {Path(sbtrace.__file__).parent.parent}")
for part, collect in PARTS.items():
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        shutil.unpack_archive(ROOT / "tests/stored/1/lock.zip")
        (folder / f"{part}.json").write_text(json.dumps(collect("tiny"), indent=1) + "\n")
