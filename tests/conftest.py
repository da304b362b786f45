import functools
import gc
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.paths import ROOT

# nnsight's default is the public NDIF service, which no test may reach.
os.environ["NDIF_HOST"] = "http://127.0.0.1:9"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Freeing a model collects garbage, which is slow among the libraries' objects.


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The folder of a family's tiny random model."""
    from tests import tiny

    return functools.cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def model(folder):
    """A family's tiny random model, loaded."""
    import sbtrace

    return functools.cache(lambda family: sbtrace.load(folder(family), dtype="float32"))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A family's tiny random model, loaded, with a context that holds `tiny.transcript`."""
    import sbtrace
    from tests import tiny

    @functools.cache
    def load(family):
        module = tiny.build(family, max_position_embeddings=tiny.LONG)
        path = tiny.save(family, tmp_path_factory.mktemp(family), module)
        return sbtrace.load(path, dtype="float32")

    return load


@pytest.fixture(scope="session")
def smol():
    import sbtrace

    return sbtrace.load("smollm2-135m", dtype="float32")


@pytest.fixture(scope="module")
def client():
    """A client of two Dask workers on loopback."""
    from distributed import Client, LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def browser_page():
    """A page in Chromium, with no network."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(offline=True)


@pytest.fixture(scope="session")
def inspect_logs(tmp_path_factory):
    """A folder of agents' logs, which the real Inspect writes with its mock model."""
    if not importlib.util.find_spec("inspect_ai"):
        pytest.skip("inspect-ai is not installed")
    folder = tmp_path_factory.mktemp("inspect")
    line = [sys.executable, "-m", "tests.sbtrace.prompts.inspect_runs", folder]
    subprocess.run(line, check=True, cwd=ROOT)
    return folder


@pytest.fixture
def command(capsys):
    """Runs `sbtrace` in this process, and returns its exit code, stdout and stderr."""
    from jobs.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
