"""Two real worker processes give what one process gives, even if one of them dies."""

import json
import os
import pickle
import shutil
import signal

import pytest
import xarray as xr
from distributed import LocalCluster

import analysis
import sbtrace
import store
from store.cluster import connected, map_calls
from store.disk.writer import Writer
from tests import planted, tiny
from tests.simulation import simulate


def loads():
    from sbtrace.model import _on_worker

    return _on_worker.cache_info()


@pytest.mark.slow
def test_a_sweep_a_probe_and_an_audit_are_the_same_on_a_cluster(client, model):
    asked = {"limit": 40, "train": 4, "layers": 2, "random": 1, "max_new_tokens": 2}
    before = loads()
    spread = sbtrace.sweep(model("llama"), scheduler=client, **asked)
    xr.testing.assert_allclose(spread, sbtrace.sweep(model("llama"), **asked), atol=1e-4)
    assert loads() == before  # The scheduler runs in this process.
    counts = client.run(loads).values()
    assert max(count.misses for count in counts) == 1 < max(count.hits for count in counts)
    cube = planted.pairs(0, signal=(0, 2, 1))
    xr.testing.assert_allclose(analysis.probe(cube, scheduler=client), analysis.probe(cube))
    cube = simulate("behaviour", 0, items=200)
    there, here = (analysis.audit(cube, shuffles=19, scheduler=where) for where in (client, None))
    xr.testing.assert_allclose(there, here)


@pytest.mark.slow
def test_unpickling_a_model_reads_nothing_until_a_block_needs_it(folder, tmp_path):
    model = sbtrace.load(shutil.copytree(folder("llama"), tmp_path / "model"))
    sent = pickle.dumps(model)
    (tmp_path / "model").rename(tmp_path / "away")
    received = pickle.loads(pickle.dumps(pickle.loads(sent)))
    assert received.environment == model.environment
    with pytest.raises(sbtrace.InputError, match="no model folder"):
        received.backend  # noqa: B018
    (tmp_path / "away").rename(tmp_path / "model")
    assert received.settings == model.settings
    assert received.backend is pickle.loads(sent).backend


@pytest.mark.slow
def test_a_model_in_memory_is_refused_before_a_store_is_made(client, tmp_path):
    model = sbtrace.load(tiny.build("llama"), tokenizer=tiny.tokenizer("llama"))
    with pytest.raises(sbtrace.InputError, match="save_pretrained"):
        sbtrace.capture(model, "pairs", limit=1, scheduler=client, out=tmp_path / "cube")
    assert not (tmp_path / "cube").exists()


@pytest.mark.slow
def test_a_worker_killed_mid_run_loses_nothing(client, folder, command, tmp_path, monkeypatch):
    victim, write = next(iter(client.run(os.getpid).values())), Writer.write

    def kill_at_the_second_block(writer, index, values):
        if index == 1:
            os.kill(victim, signal.SIGKILL)
        write(writer, index, values)

    asked = [
        "extract",
        "--model",
        folder("llama"),
        "--prompts",
        "questions",
        "--dtype",
        "float32",
        "--json",
    ]
    command(*asked, "--out", tmp_path / "alone")
    monkeypatch.setattr(Writer, "write", kill_at_the_second_block)
    printed = command(
        *asked, "--out", tmp_path / "spread", "--scheduler", client.scheduler.address
    )[1]
    assert json.loads(printed)["prompts_computed"] == 640
    assert victim not in client.run(os.getpid).values()
    xr.testing.assert_allclose(
        store.open(tmp_path / "spread"), store.open(tmp_path / "alone"), atol=1e-4
    )


@pytest.mark.slow
def test_waiting_for_a_first_worker_is_announced(caplog):
    options = {"host": "127.0.0.1", "processes": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, protocol="tcp://", **options) as cluster:
        with connected(cluster.scheduler_address):
            assert f"dask worker {cluster.scheduler_address}" in caplog.text
        cluster.scale(1)
        cluster.wait_for_workers(1)
        caplog.clear()
        with connected(cluster.scheduler_address):
            assert "no workers" not in caplog.text


@pytest.mark.parametrize("threads", [0, 3])
def test_without_a_cluster_calls_give_their_results_in_order(threads):
    with connected(None):
        results = map_calls(pow, ((n, 2) for n in range(9)), threads=threads)
        assert list(results) == [n * n for n in range(9)]
