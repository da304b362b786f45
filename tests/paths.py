"""Public data that some tests read. It is other people's work, so it is not in the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PUBLIC = Path(os.environ.get("SBTRACE_TEST_DATA", ROOT.parent / "shared" / "data"))


def public(name):
    """The path of a public sample. Skips the test where it is absent."""
    if not (PUBLIC / name).exists():
        pytest.skip(f"public data {name} is absent; set SBTRACE_TEST_DATA to its folder")
    return PUBLIC / name
