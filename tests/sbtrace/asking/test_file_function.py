"""A user's file runs once for each time that it is named, in each process that calls it."""

import pickle
import sys

import pytest

from sbtrace.asking.file_function import FileFunction

SOURCE = """
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
with (FOLDER / "runs.txt").open("a") as runs:
    runs.write("x")


@dataclass
class Limit:
    value: "int" = int((FOLDER / "limit.txt").read_text())


def limit():
    return Limit().value
"""


@pytest.fixture
def address(tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)
    (tmp_path / "limit.txt").write_text("1")
    return f"{tmp_path / 'own.py'}:limit"


def test_a_file_that_the_function_loads_is_read_again(address, tmp_path):
    first = FileFunction.at(address, "grader")
    (tmp_path / "limit.txt").write_text("2")
    second = FileFunction.at(address, "grader")
    assert [first(), second(), first()] == [1, 2, 1]
    assert (tmp_path / "runs.txt").read_text() == "xx"


def test_a_worker_needs_no_file_and_runs_the_source_once(address, tmp_path):
    function = FileFunction.at(address, "grader")
    sent = pickle.dumps(function)
    (tmp_path / "own.py").unlink()
    del sys.modules[function.module_name]  # Another process would not have it.
    assert [pickle.loads(sent)() for _ in range(3)] == [1, 1, 1]
    assert (tmp_path / "runs.txt").read_text() == "xx"


def test_a_run_that_failed_on_a_worker_is_not_kept(address, tmp_path):
    function = FileFunction.at(address, "grader")
    del sys.modules[function.module_name]
    (tmp_path / "limit.txt").write_text("many")
    with pytest.raises(ValueError, match="many"):
        function()
    (tmp_path / "limit.txt").write_text("3")
    assert function() == 3
