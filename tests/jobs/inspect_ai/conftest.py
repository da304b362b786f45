import importlib.util

import numpy as np
import pytest

import store

collect_ignore_glob = [] if importlib.util.find_spec("inspect_scout") else ["test_*.py"]


@pytest.fixture(scope="session")
def probe_for():
    """Makes a random probe of the assistant's tokens, and saves it."""

    def make(path, width=32, pool="rolling", **more):
        outputs = 2 if pool == "attention" else 1
        weight = np.random.default_rng(0).normal(size=(outputs, width))
        arrays = {"centre": np.zeros(width), "weight": weight, "bias": np.zeros(outputs)}
        probe = store.TokenProbe(**arrays, layer=2, parts="assistant", pool=pool, **more)
        probe.save(path)
        return probe

    return make
