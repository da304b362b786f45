"""How time and memory grow with the prompts and with the cube, and how fast the command starts.

Usage: python -m benchmarks.scaling MMLU

The models are hollow: a real width around almost no weights. So what is timed is sbtrace's own
work, which a real model's would hide.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from transformers import AutoTokenizer

import sbtrace
from benchmarks.timing import race, watched
from tests import tiny


def start():
    line = [Path(sys.executable).with_name("sbtrace"), "--help"]
    rival = {"help": lambda: subprocess.run(line, check=True, capture_output=True)}
    print(f"sbtrace --help: {race(rival, rounds=5)['help']:.2f} s", flush=True)


def more_prompts(mmlu, scratch):
    """The cube is that of SmolLM2-135M at 7 layers."""
    tokenizer = AutoTokenizer.from_pretrained(sbtrace.load("smollm2-135m").source)
    sizes = {"hidden_size": 576, "num_hidden_layers": 7, "max_position_embeddings": 8192}
    tiny.build("llama", vocab_size=len(tokenizer), **sizes).save_pretrained(scratch / "narrow")
    tokenizer.save_pretrained(scratch / "narrow")
    line = ["extract", "--model", scratch / "narrow", "--prompts", mmlu, "--positions", "last"]
    questions = len(sbtrace.read_prompts(mmlu))
    tenth = watched(*line, "--out", scratch / "tenth.zarr", "--limit", questions // 10)
    whole = watched(*line, "--out", scratch / "whole.zarr")
    for name, run in (("A tenth of MMLU", tenth), ("All of it", whole)):
        print(
            f"{name}: {run['prompts']:,} prompts, {run['tokens_computed']:,} tokens computed, "
            f"{run['wall']:.0f} s ({run['seconds']:.0f} s in blocks), {run['own']:.2f} GB"
        )
    ratios = (f"{whole[key] / tenth[key]:.2f}× {key}" for key in ("wall", "seconds", "own"))
    print(f"Ten times the prompts: {', '.join(ratios)}", flush=True)


def more_layers(scratch):
    layers, cube = 192, scratch / "deep.zarr"
    module = tiny.build("llama", hidden_size=8192, num_hidden_layers=layers, intermediate_size=8)
    prompts = pd.DataFrame({"text": map(str, range(320)), "label": [0, 1] * 160})
    model = tiny.save("llama", scratch / "deep", module)
    sbtrace.capture(model, prompts, positions="last", raw=True, out=cube)
    for count in (4, layers):
        run = watched("probe", cube, "--layers", f"0-{count - 1}", "--method", "means")
        size = 4 * len(prompts) * count * 8192 / 1e9
        print(f"Probing {size:.2f} GB of activations: {run['own']:.2f} GB of memory", flush=True)


if __name__ == "__main__":
    start()
    with tempfile.TemporaryDirectory() as folder:
        more_prompts(sys.argv[1], Path(folder))
        more_layers(Path(folder))
