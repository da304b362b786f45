from distributed import LocalCluster

from store.cluster import connected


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
