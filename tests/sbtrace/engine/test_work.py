"""The forward pass leaves out the work that it says it does."""

import gc
import subprocess
import sys
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sbtrace
from sbtrace.engine import checks, packing, trace
from sbtrace.engine.backend import Findings, TreeSupport
from tests import reference, tiny
from tests.paths import public


@contextmanager
def watching(module):
    """The shapes that reach a module."""
    shapes = []
    hook = module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    yield shapes
    hook.remove()


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=20),
    st.integers(1, 40),
)
def test_in_a_tree_each_token_sees_exactly_its_own_prefix(sequences, budget):
    arranged = packing.trees(dict(enumerate(sequences)), budget=budget, even_at=48)
    assert sorted(i for batch in arranged for i in batch.members) == list(range(len(sequences)))
    for batch in arranged:
        own = [sequences[i] for i in batch.members]
        assert batch.ids.size <= budget or len(own) == 1
        assert batch.ids.size == len({tuple(s[: n + 1]) for s in own for n in range(len(s))})
        for sequence, path in zip(own, batch.paths, strict=True):
            for n, i in enumerate(path):
                seen = [j for j in range(i + 1) if i < batch.ends[j]]
                assert batch.ids[0, seen].tolist() == sequence[: n + 1]
                assert batch.positions[i] == n


@pytest.mark.slow
def test_600_mmlu_questions_under_two_conditions_need_under_60_percent_of_their_tokens(
    smol, tmp_path
):
    # SmolLM2's tokenizer, template and width decide the batches; one thin block keeps this quick.
    sizes = {"hidden_size": smol.width, "vocab_size": len(smol.tokenizer), "num_hidden_layers": 1}
    tiny.build("llama", max_position_embeddings=8192, **sizes).save_pretrained(tmp_path)
    smol.tokenizer.save_pretrained(tmp_path)
    cube = sbtrace.capture(tmp_path, public("mmlu"), limit=600, conditions="honest,sandbag")
    run = cube.encoding["run"]
    assert run["prompts"] >= 1200
    assert run["tokens_computed"] <= 0.6 * run["tokens"]


def test_the_count_of_computed_tokens_is_what_the_model_saw(model):
    llama = model("llama")
    sbtrace.capture(llama, "pairs", limit=1)
    with watching(llama.net._module.model.layers[0].mlp) as shapes:
        run = sbtrace.capture(llama, "pairs", limit=10).encoding["run"]
    assert sum(shape[:2].numel() for shape in shapes) == run["tokens_computed"] < run["tokens"]


def test_later_blocks_and_the_head_run_only_for_answers(model):
    llama = model("llama")
    sbtrace.capture(llama, "pairs", limit=1)
    question = pd.DataFrame({"text": ["Which?"], "options": [["x", "y"]], "answer": ["A"]})
    with watching(llama.net._module.model.layers[2].mlp) as shapes:
        sbtrace.capture(llama, "pairs", limit=2, layers="0-1")
    assert not shapes
    heads = []
    hook = llama.net._module.lm_head.register_forward_hook(
        lambda *call: heads.append(call[2].shape)
    )
    sbtrace.capture(llama, "pairs", limit=2)
    sbtrace.capture(llama, question, layers=0)
    hook.remove()
    assert [shape[1] for shape in heads if shape[-1] == 900] == [2]


def test_a_model_that_misreads_the_tree_is_found_out_and_runs_padded(folder, monkeypatch, caplog):
    honest = trace._feed

    def without_positions(decoder, job):
        honest(
            decoder,
            job | ({"positions": torch.arange(job["ids"].numel())} if "ends" in job else {}),
        )

    expected = sbtrace.capture(sbtrace.load(folder("llama")), limit=3)
    monkeypatch.setattr(trace, "_feed", without_positions)
    found = sbtrace.capture(sbtrace.load(folder("llama")), limit=3)
    assert "padded batches" in caplog.text
    assert reference.error(found.activations, expected.activations) < 1e-4


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bloom"])
def test_the_usual_families_take_every_optimisation(model, family):
    backend = model(family).backend
    assert checks.tree_limit(backend) == float("inf")
    assert backend.findings.patterns
    assert checks.has_slots(backend)


def test_a_check_runs_once_and_only_for_a_run_that_needs_it(folder, monkeypatch):
    llama, trials, run = sbtrace.load(folder("llama")), [], checks._run
    monkeypatch.setattr(checks, "_run", lambda *args: trials.append(args) or run(*args))
    for _ in range(2):
        sbtrace.capture(llama, "pairs", limit=1)
    assert llama.backend.findings == Findings(tree_support=TreeSupport(float("inf"), True))
    assert len(trials) == 2  # in rows, and in a tree


def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_start_from_there(folder):
    llama = sbtrace.load(folder("llama"))
    expected = sbtrace.capture(llama, "pairs", limit=10)
    room, refused = [int(expected.n_tokens.max())], []

    def allocate(_module, inputs):
        if inputs[0].shape[:2].numel() > room[0]:
            refused.append(room[0])
            raise torch.OutOfMemoryError("CUDA out of memory")

    hook = llama.net._module.model.layers[1].mlp.register_forward_pre_hook(allocate)
    try:
        found = sbtrace.capture(llama, "pairs", limit=10)
        before = len(refused)
        sbtrace.capture(llama, "pairs", limit=10)
        assert len(refused) == before
        room[0] = 5
        with pytest.raises(sbtrace.InputError, match="single prompt"):
            sbtrace.capture(llama, "pairs", limit=10)
    finally:
        hook.remove()
    assert refused[0] > 5
    assert reference.error(found.activations, expected.activations) < 1e-4


@pytest.mark.slow
def test_no_tensor_outlives_its_block(model, tmp_path):
    def held(name, limit):
        sbtrace.capture(model("llama"), "pairs", limit=limit, batch_tokens=100, out=tmp_path / name)
        gc.collect()
        tensors = (o for o in gc.get_objects() if type(o) is torch.Tensor)
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    assert held("few", 2) >= held("many", 72)


@pytest.mark.slow
def test_http_clients_still_import_after_sbtrace():
    script = (
        "import sbtrace; sbtrace.capture; import anyio.streams.tls, anyio.streams.file; "
        "from anyio.abc import SocketAttribute; anyio.run(anyio.sleep, 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_on_a_cpu_most_hidden_pairs_of_a_row_are_never_scored(model, monkeypatch):
    kernel, scored = torch.nn.functional.scaled_dot_product_attention, []

    def counting(query, key, *rest, **options):
        scored.append(query.shape[2] * key.shape[2])
        return kernel(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    llama = sbtrace.load(model("llama").source, device_map="cpu")
    with watching(llama.net._module.model.embed_tokens) as shapes:
        sbtrace.capture(llama, "pairs", limit=16, layers=0, raw=True)
    assert 0 < sum(scored) < 0.3 * sum(tokens**2 for _, tokens in shapes)
