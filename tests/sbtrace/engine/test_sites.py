"""Sites, edits of chosen tokens and the lens equal plain forward hooks."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch

import sbtrace
import store
from sbtrace import Ablate, Add, Graft
from sbtrace.engine import trace
from sbtrace.engine.edit_targets import EditTargets, PatchSource, PatchSpec, Selection
from tests import reference, tiny

R = np.random.default_rng(0).normal(size=32)
UNIT = torch.tensor(R / np.linalg.norm(R)).float()
# The first prompt's raw text is the start of the second's, and the third outgrows any window.
TEXTS = ["What is the time?", "What is the time? And the date?", "Count: " + "7, " * 30 + "and?"]
QUESTIONS = pd.DataFrame({"text": TEXTS, "options": [["x", "y"]] * 3, "answer": "A"})
VARIABLES = {"residual": "activations", "attention": "attention", "mlp": "mlp"}


def ids_of(model, cube):
    tokenizer = reference.load(model.source)[1]
    return [tokenizer.encode(text, add_special_tokens=False) for text in cube.rendered.values]


def assert_sites_and_lens_equal_hooks(model, cube):
    module = reference.load(model.source)[0]
    for prompt, ids in enumerate(ids_of(model, cube)):
        row = cube.isel(prompt=prompt)
        for site, name in VARIABLES.items():
            expected = reference.at_site(module, ids, site)[row.layer][:, [-1, 2]]
            assert reference.error(row[name], expected) < 1e-3
        expected = reference.lens(module, ids)[row.layer][:, cube.option_token]
        np.testing.assert_allclose(row.lens_logprob, expected, atol=1e-3)


def everything(model, **more):
    asked = {"sites": "mlp,residual,attention", "lens": True, "positions": "last,2"}
    return sbtrace.capture(model, QUESTIONS, conditions="honest", **asked, **more)


@pytest.mark.parametrize("family", tiny.cases(tiny.FAMILIES, quick=["gemma2", "bloom"]))
def test_every_site_and_the_lens_equal_hooks(model, family, tmp_path):
    cube = everything(model(family), out=tmp_path / "cube")
    assert_sites_and_lens_equal_hooks(model(family), cube)
    np.testing.assert_allclose(cube.lens_logprob[:, -1], cube.option_logprob, atol=1e-5)
    assert cube.attention.dims == cube.mlp.dims == cube.activations.dims


def test_the_lens_of_some_layers_still_goes_through_the_whole_model(model):
    assert_sites_and_lens_equal_hooks(model("gemma2"), everything(model("gemma2"), layers="0,2"))


def test_a_branch_that_is_scaled_after_its_module_is_recorded_as_it_is_added(tmp_path):
    module = tiny.build("granite", **tiny.GROUPED, residual_multiplier=0.22)
    granite = sbtrace.load(tiny.save("granite", tmp_path, module), dtype="float32")
    assert_sites_and_lens_equal_hooks(granite, everything(granite))


def test_branches_that_do_not_add_up_to_the_block_are_refused(tmp_path):
    module = tiny.build("opt", ffn_dim=48, word_embed_proj_dim=32, do_layer_norm_before=False)
    normed_after = sbtrace.load(tiny.save("opt", tmp_path, module), dtype="float32")
    with pytest.raises(sbtrace.InputError, match=r"do not add up.*Use the site residual"):
        sbtrace.capture(normed_after, TEXTS, sites="mlp")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sites_are_reached_where_a_sandbox_hands_writes_back_on_the_first_gpu(
    folder, monkeypatch, family
):
    through = trace._edit_block

    def on_two_gpus(block, layer, anatomy, job, read):
        if layer >= 2 and "mlp" in read and not job.get("by_inputs"):
            raise RuntimeError("Expected all tensors to be on the same device")
        return through(block, layer, anatomy, job, read)

    monkeypatch.setattr(trace, "_edit_block", on_two_gpus)
    spread = sbtrace.load(folder(family), dtype="float32")
    assert_sites_and_lens_equal_hooks(spread, everything(spread))
    assert spread.backend.findings.by_inputs


def test_single_tokens_and_replies_are_stored_at_each_site(model, tmp_path):
    asked = {"sites": "attention,mlp", "tokens": "all", "positions": "response_mean"}
    sbtrace.capture(model("llama"), TEXTS[:2], max_new_tokens=3, out=tmp_path, **asked)
    cube = store.open(tmp_path)
    module, tokens = reference.load(model("llama").source)[0], store.tokens_of(cube)
    own = tokens.isel(token=tokens.prompt == 1)
    assert "activations" not in {*cube, *tokens}
    for site in ("attention", "mlp"):
        expected = reference.at_site(module, own.id.values.tolist(), site)
        assert reference.error(own[site].transpose("layer", ...), expected) < 1e-4
        assert reference.error(cube[site][1, :, 0], expected[:, -3:].mean(1)) < 1e-4


def hooks_of(module, edit, chosen):
    """Hook an edit at the tokens for which `chosen(index)` is true."""

    def change(x):
        if isinstance(edit, Add):
            changed = x + edit.strength * torch.tensor(R).float()
        else:
            changed = x + (getattr(edit, "level", 0) - x @ UNIT)[:, None] * UNIT
        return torch.where(torch.tensor([[chosen(i)] for i in range(len(x))]), changed, x)

    stack = ExitStack()
    for layer in range(4) if isinstance(edit, Ablate) else [edit.layer]:
        stack.enter_context(reference.changing(module, edit.site, layer, change))
    return stack


EDITS = [
    Add(R, 1, 2.0, site="attention"),
    Add(R, 0, 2.0, tokens="last"),
    Add(R, 1, 2.0, site="mlp", tokens="assistant"),
    Graft(R, 2, 5.0, site="attention", tokens="user"),
    Ablate(R, site="mlp", tokens="user,last"),
]
WAYS = [("llama", "transformers"), ("gemma2", "inputs")]


@pytest.mark.parametrize(
    ("family", "way"),
    tiny.cases([(family, "") for family in tiny.FAMILIES] + WAYS, quick=WAYS),
)
def test_edits_of_a_site_or_of_some_tokens_equal_hooks_also_in_replies(folder, family, way):
    model = sbtrace.load(folder(family), dtype="float32")
    model.backend.findings.has_slots = False if way == "transformers" else None
    model.backend.findings.ablation_route = "inputs" if way == "inputs" else None
    module, tokenizer = reference.load(model.source)
    asked = {"positions": "last,response_last", "max_new_tokens": 3}
    for edit in EDITS:
        cube = sbtrace.capture(model, TEXTS, edits=[edit], **asked)
        for text, row in zip(TEXTS, (cube.isel(prompt=i) for i in range(3)), strict=True):
            ids, own = reference.encode(tokenizer, text)
            last, user = [len(ids) - 1], range(own.start, own.stop)
            tokens = {
                None: range(999),
                "last": last,
                "assistant": range(len(ids), 999),
                "user": user,
                "user,last": [*user, *last],
            }[edit.tokens]
            with hooks_of(module, edit, tokens.__contains__):
                reply = reference.greedy(module, ids, 3, [2])
                stream = reference.run(module, ids + reply)[0]
            assert row.response == tokenizer.decode(reply)
            assert reference.error(row.activations, stream[:, [*last, -1]]) < 1e-3


def test_a_token_that_is_edited_in_one_prompt_is_not_shared_with_another(model):
    asked = {"raw": True, "positions": "all"}
    cube = sbtrace.capture(model("llama"), TEXTS[:2], edits=[EDITS[1]], **asked)
    plain = sbtrace.capture(model("llama"), TEXTS[:2], **asked)
    here = {"position": str(int(cube.n_tokens[0]) - 1)}
    edited, unedited = (one.activations.sel(here).values for one in (cube, plain))
    np.testing.assert_allclose(edited[0, 0] - unedited[0, 0], 2 * R, atol=1e-4)
    np.testing.assert_allclose(edited[1], unedited[1], atol=1e-4)
    assert len(set(plain.context_hash.sel(here).values)) == 1
    assert len(set(cube.context_hash.sel(here).values)) == 2


def test_the_digest_of_a_patchs_source_is_the_one_in_stored_context_hashes():
    source = PatchSource(
        (5, 6, 7), EditTargets((Selection("user", (1, 2)), Selection("answer", (), 3)))
    )
    patched = EditTargets(patches=(PatchSpec("mlp", 2, ((4, 1),), source),))
    digest = "9814a4992c89f8c317a3650d9867111d9261a4002c7c4b2dd4d448918cc741cc"
    assert list(patched.changes(5)) == [(4, ("mlp", 2, digest, 1))]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"sites": "heads"}, "no site 'heads'"),
        ({"edits": [sbtrace.Patch(1, tokens=None)]}, "must name its tokens"),
        ({"lens": True}, "multiple-choice"),
        ({"edits": [Add(R, 1, site="attention,mlp")]}, "one site at a time"),
        ({"edits": [Add(R, 1, tokens="first")]}, "cannot apply to the tokens 'first'"),
        ({"edits": [Add(R, 1, tokens="tool_call")]}, "nothing is edited"),
        (
            {"edits": [Add(R, 1, tokens="reasoning")], "think": True, "positions": "answer_mean"},
            "`at='assistant'`",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(model, asked, message):
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.capture(model("llama"), TEXTS[:1], **asked)


def test_a_cube_is_not_resumed_with_other_sites_or_tokens(model, tmp_path):
    sbtrace.capture(model("llama"), QUESTIONS, edits=[Add(R, 1)], out=tmp_path)
    for other in ({"sites": "mlp"}, {"lens": True}, {"edits": [Add(R, 1, tokens="last")]}):
        with pytest.raises(sbtrace.InputError, match="`overwrite=True`"):
            sbtrace.capture(
                model("llama"), QUESTIONS, out=tmp_path, **{"edits": [Add(R, 1)]} | other
            )
