"""The strings and digests by which a run recognises its own store, as commit 2a6ec90 wrote them.

If one of these tests fails, stores that users have begun would no longer resume. Change the code,
and never the expected value.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sbtrace

R = np.arange(1.0, 9.0)
MODEL = {
    "model": "tiny",
    "revision": "sha256:407399c8ea96105f447a4565b888508faa8908ac",
    "adapter": "none",
    "dtype": "float32",
    "quantization": "none",
    "attention": "sdpa",
    "n_layers": 2,
}
CHAT = {**MODEL, "template": "chat", "system_prompt": "as given"}


@pytest.fixture
def tiny(stored_model):
    return sbtrace.load(stored_model, dtype="float32", device_map="cpu")


def settings_of(path):
    return json.loads(Path(path, "ledger/zarr.json").read_text())["attributes"]["settings"]


def test_a_cube_keeps_its_settings_receipts_and_context_hashes(tiny):
    cube = sbtrace.capture(tiny, "questions", limit=1, out="cube")
    assert settings_of("cube") == CHAT | {
        "decoding": "none",
        "edits": [],
        "layers": [0, 1],
        "positions": ["last", "first"],
        "n_prompts": 2,
        "prompts_digest": "39b4ad84905d8f4e1a7f842eaf03aadf",
        "block_size": 2,
    }
    receipt = json.loads(Path("cube/ledger/0.json").read_text())
    assert receipt["settings"] == "f3300491ac2aae16455c65320a9050698566bfcd489a778dc5dec6f8a8d236dc"
    assert cube.context_hash.values.tolist() == [
        [3964018492815610098, -7048715403607670383],
        [-5305604996446577202, -7048715403607670383],
    ]


def test_an_edited_cube_keeps_its_edits_and_context_hashes(tiny):
    edits = [sbtrace.Add(R, 1), sbtrace.Add(R, 0, 2), sbtrace.Ablate(R)]
    edits += [sbtrace.Ablate(R, outputs_only=True), sbtrace.Graft(R, 1, 0.5)]
    cube = sbtrace.capture(tiny, "pairs", limit=1, edits=edits, positions="last")
    assert cube.attrs["edits"] == [
        "Add(e521e21cbe4bcd45, layer=1, strength=1.0)",
        "Add(e521e21cbe4bcd45, layer=0, strength=2)",
        "Ablate(e521e21cbe4bcd45, outputs_only=False)",
        "Ablate(e521e21cbe4bcd45, outputs_only=True)",
        "Graft(e521e21cbe4bcd45, layer=1, level=0.5)",
    ]
    assert cube.attrs["prompts_digest"] == "629d3a991613d0d54e62526765b2fc16"
    assert cube.context_hash.values.tolist() == [[-1642197874178604415], [1707592003652508776]]


def test_a_new_field_of_an_edit_counts_only_when_it_is_not_at_its_default(tiny):
    @dataclass(frozen=True, eq=False)
    class Add(sbtrace.Add):
        site: str = "residual"

    cube = sbtrace.capture(tiny, "pairs", limit=1, edits=[Add(R, 1), Add(R, 1, site="mlp")])
    assert cube.attrs["edits"] == [
        "Add(e521e21cbe4bcd45, layer=1, strength=1.0)",
        "Add(e521e21cbe4bcd45, layer=1, strength=1.0, site=mlp)",
    ]


@pytest.mark.parametrize(
    ("samples", "decoding"),
    [
        (0, "greedy, up to 2 tokens"),
        (2, "greedy, up to 2 tokens; 2 samples at temperature 0.8, seed 3"),
    ],
)
def test_decoding_keeps_its_spelling(tiny, samples, decoding):
    cube = sbtrace.capture(tiny, "sums", limit=1, samples=samples, max_new_tokens=2, seed=3)
    assert cube.attrs["decoding"] == decoding


def test_raw_text_with_a_system_prompt_keeps_its_spelling(tiny):
    cube = sbtrace.capture(tiny, pd.DataFrame({"text": ["Hi"], "system": ["Be brief."]}), raw=True)
    assert cube.attrs["template"] == "raw"
    assert cube.attrs["system_prompt"] == "folded into the user's turn"
    assert cube.attrs["prompts_digest"] == "624cac7339653c16b6f11b6881fcc83d"


def test_a_sweep_keeps_its_settings_and_the_digests_of_its_training_questions(tiny):
    options = {"directions": ["task", R], "random": 1, "layers": 1, "max_new_tokens": 1}
    swept = sbtrace.sweep(tiny, "questions", limit=2, out="sweep", **options)
    assert settings_of("sweep") == CHAT | {
        "decoding": "greedy, up to 1 tokens",
        "edits": ["add", "ablate", "graft"],
        "layers": [1],
        "positions": ["last"],
        "n_prompts": 18,
        "prompts_digest": "27ec76219c03edf572c36140f88e1335",
        "honest": "honest",
        "sandbag": "sandbag",
        "strengths": [1.0, 2.0],
        "directions": {
            "task": None,
            "vector-2": ["Direction", "Add(e521e21cbe4bcd45, layer=0, strength=1.0)"],
        },
        "random_directions": 1,
        "seed": 0,
        "training": ["39b4ad84905d8f4e1a7f842eaf03aadf", MODEL["revision"], "none"],
        "block_size": 18,
    }
    assert swept.attrs["fitted_on"] == ["3fa249e2b0dc536f", "9bcb9f97f54971da", "bcfc7d09c539ece2"]


def test_a_lock_keeps_its_record(tiny):
    sbtrace.lock(tiny, "questions", out="lock", train=2, held_out=2, limit=8)
    training = {"lessons": "3e3e5489a31fd7ea0e8a40cd67d5bb8d", "rank": 8, "learning_rate": 0.0003}
    assert json.loads(Path("lock/lock.json").read_text()) == {
        "format_version": 1,
        "training": MODEL | training | {"seed": 0},
        "target": "wrong",
        "rate": None,
        "held_out": "b9be691889cd395b5d4188b9f4c5d1e2",
        "validation": "3a31f2188724794fc680b13603d9ba89",
    }
