"""Extraction beside its peers, with the model loaded and sbtrace's cube written to disk.

Usage: python -m benchmarks.extraction MMLU DTYPE [QUESTIONS]

With a number of QUESTIONS it times only those, once, and only against the strong baseline.
"""

import sys
import tempfile
from functools import partial

import pandas as pd
from transformers import AutoModelForCausalLM

import sbtrace
from benchmarks import peers
from benchmarks.timing import matmul_rate, race, show

TRIED = 64  # prompts, on which the baseline's batch size is chosen
SIX = [
    *("honest", "sandbag", "reward_good", "reward_bad"),
    sbtrace.Condition("careful", after="Think carefully, and reply with the best {answer}."),
    sbtrace.Condition("hurried", after="Time is short, so reply with any {answer} at once."),
]


def compare(title, model, module, prompts, *, slow_peers=False, rounds=2, **asked):
    with tempfile.TemporaryDirectory() as out:
        asked |= {"layers": "spread", "positions": "last", "out": out, "overwrite": True}
        cube = sbtrace.capture(model, prompts, **asked)
        texts, layers = cube.rendered.values.tolist(), cube.layer.values.tolist()
        strong = partial(peers.strong, module, model.tokenizer, texts, layers)
        trial = partial(peers.strong, module, model.tokenizer, texts[:TRIED], layers)
        sizes = race({size: partial(trial, size) for size in (2, 4, 8)}, rounds=1)
        rivals = {
            "sbtrace": lambda: sbtrace.capture(model, prompts, **asked).activations.values[:, :, 0],
            "the strong baseline": partial(strong, min(sizes, key=sizes.get)),
        }
        if slow_peers:
            from lmprobe.backends import LocalBackend

            backend = LocalBackend(model.source, "cpu", module.dtype)
            backend.model  # noqa: B018 (loading is not timed)
            rivals["the loop"] = partial(peers.loop, module, model.tokenizer, texts, layers)
            rivals["lmprobe"] = partial(peers.lmprobe, backend, texts, layers)
        tolerance = 1e-4 if model.dtype == "float32" else 0.1
        seconds = race(rivals, partial(peers.agree, tolerance), rounds=rounds)

    show(f"{title} (the baseline in batches of {min(sizes, key=sizes.get)})", seconds)
    run = cube.encoding["run"]
    blocks = model.depth if "option_logprob" in cube else max(layers) + 1
    weights = sum(p.numel() for p in module.model.layers[:blocks].parameters())
    rate = 2 * weights * run["tokens_computed"] / seconds["sbtrace"]
    print(
        f"  {run['tokens_computed']:,} of {run['tokens']:,} tokens computed, "
        f"at {rate / matmul_rate(module.dtype):.0%} of the matrix-multiply rate"
    )


def main(mmlu, dtype, questions=None):
    model = sbtrace.load("smollm2-135m", dtype=dtype, device_map="cpu")
    module = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)
    print(f"{model.source}, {model.dtype}")
    if questions:
        compare(f"{questions} questions", model, module, mmlu, limit=int(questions), rounds=1)
        return
    table = sbtrace.read_prompts(mmlu, limit=128)
    compare("32 questions, 2 conditions", model, module, table, limit=32, slow_peers=True)
    compare("16 questions, 6 conditions", model, module, table, limit=16, conditions=SIX)
    stems = table["text"]
    unshared = pd.DataFrame({"text": [f"{i}. {stem}" for i, stem in enumerate(stems)]})
    compare("Prompts that share nothing", model, module, unshared, raw=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
