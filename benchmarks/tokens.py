"""What storing tokens costs beside the forward pass, and how that cost grows with the tokens.

Usage: python -m benchmarks.tokens
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import sbtrace
from benchmarks import peers, shapes
from benchmarks.lengths import SMOL
from benchmarks.timing import race, show, watched
from tests import tiny


def conversations(tokenizer, count, length):
    """Short questions that share nothing, each with a reply of `length` tokens."""
    return [
        [
            {"role": "user", "content": shapes.text_of(tokenizer, 20, n)},
            {"role": "assistant", "content": shapes.text_of(tokenizer, length, count + n)},
        ]
        for n in range(count)
    ]


def beside_the_pass(scratch):
    model, layers = sbtrace.load(SMOL, dtype="float32", device_map="cpu"), [7, 14, 21, 29]
    module, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), model.tokenizer
    chats = conversations(tokenizer, 32, 250)
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    asked = {"layers": layers, "positions": "response_last", "overwrite": True}
    prompts = [{"messages": chat} for chat in chats]
    capture = partial(sbtrace.capture, model, prompts, out=scratch / "cube.zarr", **asked)
    rivals = {
        "sbtrace": partial(capture, tokens="assistant"),
        "sbtrace without tokens": capture,
        "the plain forward pass": partial(peers.strong, module, tokenizer, texts, layers, 8),
    }
    show("Every token of 32 replies of 250, at 4 layers", race(rivals, rounds=2))


def more_tokens(scratch):
    """The model is hollow, with SmolLM2-135M's width, so what is timed is sbtrace's own work."""
    tokenizer, model, first = AutoTokenizer.from_pretrained(SMOL), scratch / "hollow", None
    sizes = {"hidden_size": 576, "num_hidden_layers": 4, "max_position_embeddings": 8192}
    tiny.build("llama", vocab_size=len(tokenizer), **sizes).save_pretrained(model)
    tokenizer.save_pretrained(model)
    runs = {
        "200 replies of 250": (200, 250),
        "10× as long": (200, 2500),
        "10× as many": (2000, 250),
    }
    for title, shape in runs.items():
        rows = [json.dumps({"messages": chat}) for chat in conversations(tokenizer, *shape)]
        (scratch / "chats.jsonl").write_text("\n".join(rows))
        line = ["extract", "--model", model, "--prompts", scratch / "chats.jsonl", "--overwrite"]
        run = watched(*line, "--tokens", "assistant", "--out", scratch / "cube.zarr")
        first = first or run
        ratios = (
            f"{key} {run[key]:.2f} {unit} ({run[key] / first[key]:.2f}×)"
            for key, unit in (("wall", "s"), ("seconds", "s"), ("own", "GB"))
        )
        print(f"Extract, {title}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        beside_the_pass(Path(folder))
        more_tokens(Path(folder))
