import shutil

import pytest

from sbtrace.loading import checkpoint
from tests.paths import ROOT


@pytest.fixture
def stored_model(tmp_path, monkeypatch):
    """The name of the tiny model that the first release stored, unpacked in the working folder.

    A model's path is part of a cube's identity, so it gets a short name with a relative path.
    """
    shutil.unpack_archive(ROOT / "tests/stored/1/lock.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(checkpoint.SHORT_NAMES, "tiny", "tiny")
    return "tiny"
