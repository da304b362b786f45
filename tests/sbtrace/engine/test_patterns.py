"""Attention by a pattern equals attention under a mask of every pair of tokens."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode

import sbtrace
from sbtrace.engine import compiling, packing, patterns
from sbtrace.loading.attention import Scoring
from tests import reference, tiny

# Runs of equal tokens, so that trees branch anywhere in or between blocks.
SEQUENCES = st.lists(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 200)), min_size=1, max_size=3).map(
        lambda runs: [token for token, count in runs for _ in range(count)]
    ),
    min_size=1,
    max_size=4,
)
WINDOWS = st.sampled_from([None, 1, 5, 128, 200])


def tree_of(sequences, window):
    """The sequences' tree, and which of its tokens see which, worked out from their paths."""
    (batch,) = packing.trees(dict(enumerate(sequences)), budget=10**6, even_at=np.inf)
    sees = np.zeros((batch.ids.size,) * 2, bool)
    for path in batch.paths:
        for n, token in enumerate(path):
            sees[token, path[: n + 1][-(window or len(path)) :]] = True
    return patterns.Tree(batch.positions, batch.ends), torch.tensor(sees)


@settings(max_examples=30)
@given(SEQUENCES, WINDOWS, st.sampled_from([None, 2.0]), st.sampled_from([0, 700]))
def test_tiles_equal_the_dense_formula(sequences, window, cap, keys_per_call):
    tree, sees = tree_of(sequences, window)
    random = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(2, n, len(sees), 8, generator=random) for n in (4, 2, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(patterns._KEYS_PER_CALL, "cpu", keys_per_call)  # as on a GPU, unless 0
        found = patterns.Tiles(tree).attend(None, query, key, value, Scoring(0.7, window, cap))
    scores = 0.7 * query @ key.repeat_interleave(2, 1).mT
    scores = cap * torch.tanh(scores / cap) if cap else scores
    expected = scores.masked_fill(~sees, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)
    torch.testing.assert_close(found, expected.transpose(1, 2), atol=1e-5, rtol=1e-4)


@settings(max_examples=30)
@given(SEQUENCES, WINDOWS)
def test_flex_is_given_every_block_that_matters_and_calls_none_full_that_is_not(sequences, window):
    tree, sees = tree_of(sequences, window)
    mask, length = compiling.block_mask(tree, window, torch.device("cpu")), len(sees)
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, length, length, "cpu")[0, 0], sees)
    padded = torch.nn.functional.pad(sees, (0, -length % compiling.BLOCK) * 2)
    blocks = padded.unflatten(1, (-1, compiling.BLOCK)).unflatten(0, (-1, compiling.BLOCK))
    for row, seen in enumerate(blocks):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert not set(partial) & set(full)
        assert set(seen.any(2).any(0).nonzero().flatten().tolist()) <= {*partial, *full}
        assert seen[: length - row * compiling.BLOCK, full].all()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("family", tiny.cases(["llama", "mistral", "gemma2"], quick=["mistral"]))
def test_long_prompts_equal_a_plain_pass_and_make_no_square(long_model, monkeypatch, family):
    monkeypatch.setattr(patterns, "_ROW_TILE", 128)
    model = long_model(family)
    start = " ".join(map(str, range(500)))
    texts = [start + " Yes.", start + " No.", "Alone: " + start]
    with LargestTensor() as largest:
        cube = sbtrace.capture(model, pd.DataFrame({"text": texts}), positions="last,mean")
    module, tokenizer = reference.load(model.source)
    for prompt, text in enumerate(texts):
        ids, own = reference.encode(tokenizer, text)
        stream, _ = reference.run(module, ids)
        expected = np.stack([stream[:, -1], stream[:, own].mean(1)], 1)
        assert reference.error(cube.activations[prompt], expected) < 1e-3
    assert len(ids) > 22 * tiny.WINDOW
    assert len(ids) * model.width <= largest.size < len(ids) ** 2
