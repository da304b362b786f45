"""Stored tokens, and the positions of parts, equal a plain transformers pass."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import sbtrace
import store
from sbtrace.engine.forward import Forward
from sbtrace.recording import layout
from store.disk.folder import Folder
from store.disk.writer import Writer
from store.transcript import ASSISTANT_PARTS
from tests import reference, tiny

RUNS = [tiny.transcript(number) for number in range(5)]
CHAT = [{"text": "Say hello."}, {"text": "Count to a hundred, slowly, and then stop."}]
OF_PARTS = [f"{part}_{how}" for part in ASSISTANT_PARTS for how in ("mean", "last")]


def by_prompt(cube):
    tokens = store.tokens_of(cube).load()
    return [tokens.isel(token=(tokens.prompt == label).values) for label in cube.prompt.values]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "agent"])
def test_every_token_and_part_of_transcripts_with_tools_and_reasoning(long_model, family):
    model = long_model(family)
    asked = {"tokens": "all", "positions": OF_PARTS, "think": True, "allow_dropped_text": True}
    cube = sbtrace.capture(model, RUNS[:2], **asked)
    module, tokenizer = reference.load(model.source)
    for prompt, tokens in enumerate(by_prompt(cube)):
        text = cube.transcript.values[prompt]
        assert "".join(tokens.text.values) == text == tokenizer.decode(tokens.id.values)
        assert text.startswith(cube.rendered.values[prompt])
        assert tokens["index"].values.tolist() == list(range(tokens.sizes["token"]))
        stream = reference.run(module, tokens.id.values.tolist())[0].swapaxes(0, 1)
        assert reference.error(tokens.activations, stream) < 1e-3
        for part, words in {
            "reasoning": "looks right",
            "answer": ".",
            "tool_call": "terms",
        }.items():
            own = (tokens.part == part).values
            assert words in "".join(tokens.text.values[own])
            found = cube.activations[prompt].sel(position=[f"{part}_mean", f"{part}_last"])
            expected = np.stack([stream[own].mean(0), stream[own][-1]], axis=1)
            assert reference.error(found, expected) < 1e-3


def test_only_the_named_parts_are_stored_and_plain_xarray_opens_them(long_model, tmp_path):
    model = long_model("agent")
    every = store.tokens_of(sbtrace.capture(model, RUNS, tokens="all"))
    cube = sbtrace.capture(model, RUNS, tokens="assistant", layers="1,3", out=tmp_path)
    found = xr.open_zarr(tmp_path, group="tokens")
    expected = every.isel(token=every.part.isin(ASSISTANT_PARTS).values).sel(layer=[1, 3])
    assert found.activations.dims == ("token", "layer", "dim")
    assert reference.error(found.activations, expected.activations) < 1e-4
    for name in ("prompt", "index", "id", "text", "part", "turn"):
        assert found[name].values.tolist() == expected[name].values.tolist()
    assert set(found.turn.values) == {2, 4}
    stretches = [part for _, part, _ in json.loads(cube.transcript_parts.values[0])]
    assert [part for part in stretches if part != "template"][-5:] == [
        *("reasoning", "tool_call", "tool_result", "reasoning", "answer")
    ]


def test_the_tokens_of_generated_replies_under_an_edit(model):
    llama, edits = model("llama"), [sbtrace.Add(np.ones(32), 1)]
    asked = {"tokens": "answer", "positions": "response_mean", "max_new_tokens": 6}
    cube = sbtrace.capture(llama, CHAT, edits=edits, **asked)
    module, tokenizer = reference.load(llama.source)
    for prompt, (row, tokens) in enumerate(zip(CHAT, by_prompt(cube), strict=True)):
        ids, _ = reference.encode(tokenizer, row["text"])
        with reference.hooked(module, edits):
            whole = np.array(ids + reference.greedy(module, ids, 6, llama.stops))
            stream = reference.run(module, whole.tolist())[0].swapaxes(0, 1)
        assert tokens.sizes["token"] > 3
        assert tokens.id.values.tolist() == whole[tokens["index"]].tolist()
        assert reference.error(tokens.activations, stream[tokens["index"]]) < 1e-3
        assert reference.error(cube.activations[prompt, :, 0], stream[len(ids) :].mean(0)) < 1e-3


@pytest.mark.slow
def test_a_run_resumes_and_spreads_over_workers(long_model, client, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_BLOCK_PROMPTS", 2)
    model, write = long_model("agent"), Writer.write
    expected = store.tokens_of(sbtrace.capture(model, RUNS, tokens="assistant"))

    def interrupted(writer, index, values):
        write(writer, index, values)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "write", interrupted)
        sbtrace.capture(model, RUNS, tokens="assistant", out=tmp_path)
    with pytest.raises(sbtrace.InputError, match="tokens was"):
        sbtrace.capture(model, RUNS, tokens="answer", out=tmp_path)
    cube = sbtrace.capture(model, RUNS, tokens="assistant", out=tmp_path, scheduler=client)
    assert cube.encoding["run"]["prompts_computed"] == 3
    np.testing.assert_array_equal(store.tokens_of(cube).activations, expected.activations)


def test_the_size_is_said_first_and_what_cannot_fit_is_refused(
    long_model, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "sbtrace")
    count = store.tokens_of(sbtrace.capture(long_model("agent"), RUNS, tokens="all")).sizes["token"]
    assert f"tool_result: {count:,}. " in caplog.text
    unloaded, room = sbtrace.load(long_model("agent").source), count * 4 * 32 * 4
    monkeypatch.setattr(Folder, "free_bytes", lambda _: room)
    monkeypatch.setattr(
        layout.psutil, "virtual_memory", lambda: SimpleNamespace(available=room, total=room)
    )
    for out, message in ((tmp_path / "cube", "parts in `tokens=`"), (None, "Give `out=` a path")):
        with pytest.raises(sbtrace.InputError, match=message):
            sbtrace.capture(unloaded, RUNS, tokens="all", out=out)
    assert not unloaded.backend.loaded


def test_a_prompt_without_a_part_has_no_value_and_no_tokens(long_model, caplog):
    model, plain = long_model("agent"), {"messages": RUNS[0]["messages"][1:2], "response": "Three."}
    asked = {"tokens": "tool_call", "positions": "tool_call_mean"}
    cube = sbtrace.capture(model, [plain, RUNS[1]], **asked)
    assert "1 prompts have no token of tool_call" in caplog.text
    assert cube.activations.isnull().all(["layer", "position", "dim"]).values.tolist() == [1, 0]
    assert set(store.tokens_of(cube).prompt.values) == {1}
    with pytest.raises(sbtrace.InputError, match="no token of tool_call, so there is nothing"):
        sbtrace.capture(model, [plain], **asked)


@pytest.mark.parametrize("stored", [False, True])
def test_all_positions_are_computed_only_as_far_as_a_block_reaches(
    model, monkeypatch, tmp_path, caplog, stored
):
    monkeypatch.setattr(layout, "_BLOCK_PROMPTS", 1)
    read, widths = Forward.read, []

    def noting(forward, queries, *rest, **more):
        widths.append(len(queries[0].spans))
        return read(forward, queries, *rest, **more)

    monkeypatch.setattr(Forward, "read", noting)
    out = tmp_path if stored else None
    cube = sbtrace.capture(model("llama"), CHAT, positions="all,last", out=out)
    assert widths == (cube.n_tokens.values + 1).tolist()
    assert "use `tokens='assistant'`" in caplog.text
    module, tokenizer = reference.load(model("llama").source)
    stream = reference.run(module, reference.encode(tokenizer, CHAT[0]["text"])[0])[0]
    short, length = cube.activations[0].values, stream.shape[1]
    assert reference.error(short[:, :length], stream) < 1e-3
    assert np.isnan(short[:, length:-1]).all()
    assert reference.error(short[:, -1], stream[:, -1]) < 1e-3


def test_a_transcript_past_the_context_is_refused_or_left_out_by_name(model, caplog):
    rows = [{"text": "Short.", "response": "Yes."}, {"text": "Long.", "response": "no " * 600}]
    with pytest.raises(sbtrace.InputError, match=r"'Long\.'.*does not truncate"):
        sbtrace.capture(model("llama"), rows, tokens="answer")
    cube = sbtrace.capture(model("llama"), rows, tokens="answer", skip_long=True)
    assert cube.text.values.tolist() == ["Short."]
    assert "'Long.'" in caplog.text
