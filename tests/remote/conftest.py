"""A real NDIF server, sandboxed, with its S3 store. `tests/remote/run` provides the namespace."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest

import sbtrace

HOST = "http://127.0.0.1:8001"


class Server:
    def __init__(self, home):
        self.home = Path(home)

    def start(self):
        own_pids = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with (self.home / "log").open("a") as log:
            script = Path(__file__).parent / "server/start"
            self.process = subprocess.Popen([*own_pids, script, self.home], stdout=log, stderr=log)
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.answers():
                return
            time.sleep(1)
        self.kill()
        pytest.fail(f"The server did not start:\n{(self.home / 'log').read_text()[-3000:]}")

    def answers(self):
        try:
            return httpx.get(f"{HOST}/connected").is_success
        except httpx.HTTPError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        while self.answers():
            time.sleep(0.2)


@pytest.fixture(scope="session")
def server():
    if "NDIF_ENV" not in os.environ:
        pytest.skip("run these with `make test-remote`")
    sbtrace.load  # noqa: B018 (sbtrace must be imported before nnsight)
    import nnsight
    from nnsight.schema.request import RequestModel

    def untrusted(request):
        return json.dumps({**request.model_dump(mode="json"), "trusted": False})

    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(nnsight.CONFIG.API, "HOST", HOST)
        # A server without keys trusts a request unless it asks for an ordinary key's sandbox.
        patch.setattr(RequestModel, "metadata", untrusted)
        running = Server(home)
        running.start()
        yield running
        running.kill()


@pytest.fixture(scope="session")
def far(server):
    return sbtrace.load("smollm2-135m", remote=True, deadline=600)
