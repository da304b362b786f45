"""Generation where only the host's time counts, as it does for an 8B model on a fast GPU.

Usage: python -m benchmarks.generation

The model is as deep as Llama-3.1-8B, and so narrow that its arithmetic takes almost no time.
"""

import tempfile
from functools import partial

import torch

import sbtrace
from benchmarks.timing import race, show
from tests import tiny

REPLIES, TOKENS = 16, 200


def main(folder):
    sizes = {"num_hidden_layers": 32, "hidden_size": 64, "head_dim": 16, "eos_token_id": None}
    module = tiny.build("llama", initializer_range=0.02, **sizes)
    model = sbtrace.load(tiny.save("llama", folder, module), dtype="float32", device_map="cpu")
    texts = [f"Reply {chr(ord('A') + number)}" for number in range(REPLIES)]
    ids = torch.tensor(model.tokenizer(texts)["input_ids"])
    asked = {"positions": "response_mean", "max_new_tokens": TOKENS, "raw": True}
    rivals = {
        "sbtrace": partial(sbtrace.capture, model, texts, **asked),
        "generate alone": partial(module.generate, ids, max_new_tokens=TOKENS, do_sample=False),
    }

    def check(results):
        ours, theirs = results.values()
        assert not ours.finished.any()
        assert ours.response.values.tolist() == model.tokenizer.decode(theirs[:, -TOKENS:])

    show(f"{REPLIES} replies of {TOKENS} tokens, with their means", race(rivals, check, rounds=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
