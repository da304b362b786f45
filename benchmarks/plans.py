"""The sizes that sbtrace plans for 7-9B models in bfloat16. No weights and no GPU are needed.

Usage: python -m benchmarks.plans
"""

import tempfile

from transformers import AutoConfig

import sbtrace
from benchmarks.shapes import SHAPES
from sbtrace.engine import decoding, memory
from sbtrace.engine.batching import Query
from sbtrace.tuning.training import pass_tokens
from tests import simulated_gpus, tiny

# The GPUs, and the GiB that such a one reports.
MACHINES = {"24 GB": (1, 22), "40 GB": (1, 39), "80 GB": (1, 79), "Two of 24 GB": (2, 22)}


def plan(folder, count, gibibytes):
    with simulated_gpus.gpus(count, gibibytes):
        model = sbtrace.load(folder, device_map="auto" if count > 1 else None)
        budget = memory.default_budget(model)
        replies = decoding.slots_for(model, [Query("", [0])] * 1000, 2047, budget)
        return f"{budget:,} / {replies} / {pass_tokens(model):,}"


if __name__ == "__main__":
    title = "Tokens in a batch / replies of 2,048 at once / tokens in training"
    print(f"| {title} | {' | '.join(MACHINES)} |\n|{'---|' * (1 + len(MACHINES))}")
    for name, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(**sizes).save_pretrained(folder)
            tiny.tokenizer("qwen2").save_pretrained(folder)
            print(f"| {name} | {' | '.join(plan(folder, *one) for one in MACHINES.values())} |")
