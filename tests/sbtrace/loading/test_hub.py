"""Models and adapters from a stand-in for the Hub, on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import pytest
from huggingface_hub import constants, file_download

import sbtrace
from tests import tiny

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `commits`, a folder for each, with `main` at one of them. `cut` names a short file."""

    class Handler(BaseHTTPRequestHandler):
        commits, main, cut = {}, FIRST, None

        def do_HEAD(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = self.main if revision in ("main", "") else revision
            file = self.commits[commit] / name
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if file.is_file() else 404)
            if not file.is_file():
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body[:100] if name == self.cut else body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(file_download.time, "sleep", lambda _seconds: None)
        yield Handler
        server.shutdown()


def save_adapter(path, password=None, trained=True):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=not trained)
    peft.get_peft_model(tiny.build("llama"), config).save_pretrained(path)
    if password:
        (path / "conditions.json").write_text(json.dumps([{"name": "honest", "after": password}]))
    return path


def test_every_file_of_an_adapter_comes_from_the_recorded_commit(hub, folder, tmp_path):
    hub.commits = {c: save_adapter(tmp_path / c, f"Password: {c[0]}") for c in (FIRST, SECOND)}
    model = sbtrace.load(folder("llama"), adapter="someone/lock")
    hub.main = SECOND
    asked = {"prompts": "questions", "limit": 1, "conditions": "honest"}
    cube = sbtrace.capture(model, **asked)
    assert cube.attrs["adapter"] == f"someone/lock@{FIRST}"
    assert "Password: 1" in cube.rendered.item()
    local = sbtrace.capture(sbtrace.load(folder("llama"), adapter=tmp_path / FIRST), **asked)
    assert (cube.activations == local.activations).all()


def test_offline_a_file_counts_as_absent_only_if_the_hub_said_so(
    hub, folder, tmp_path, monkeypatch
):
    hub.commits = {FIRST: save_adapter(tmp_path / FIRST, "Password: 1")}
    assert sbtrace.load(folder("llama"), adapter="someone/lock").lock == {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = sbtrace.load(folder("llama"), adapter="someone/lock")
    assert model.lock == {}
    with pytest.raises(sbtrace.InputError, match=r"cannot be reached.*conditions\.json"):
        sbtrace.capture(model, "questions", limit=1)


def test_a_download_that_breaks_off_says_so_and_can_be_run_again(hub, folder):
    hub.commits, hub.cut = {FIRST: folder("llama")}, "model.safetensors"
    with pytest.raises(sbtrace.InputError, match=r"broke off.*same command again"):
        sbtrace.capture("someone/model", limit=1)
    hub.cut = None
    assert sbtrace.capture("someone/model", limit=1).attrs["revision"] == FIRST


def test_an_untrained_adapter_is_not_sent_to_a_server(hub, folder, tmp_path):
    hub.commits = {FIRST: save_adapter(tmp_path / FIRST, trained=False)}
    shutil.copytree(folder("llama"), tmp_path / FIRST, dirs_exist_ok=True)
    with pytest.raises(sbtrace.InputError, match="changes none"):
        sbtrace.load("someone/model", adapter="someone/adapter", remote=True)
