"""Speed, memory and agreement on a GPU, on random weights, against plain transformers.

Usage: python -m benchmarks.gpu MMLU SCRATCH [--shape NAME] [--only STEP ...] [--rehearse]

SCRATCH needs 40 GB, and the GPU 60 GB, since it holds sbtrace's model and the baseline's.
"""

import argparse
import contextlib
import logging
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import sbtrace
import store
from benchmarks import peers, shapes
from benchmarks.timing import matmul_rate, race, show, watched
from sbtrace.loading.placement import release_memory
from tests.reference import error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Bench:
    """One checkpoint, for sbtrace and the baseline. A rehearsal divides every count by `shrink`."""

    folder: Path
    mmlu: str
    shrink: int

    @cached_property
    def model(self):
        return sbtrace.load(self.folder, dtype="bfloat16", device_map=DEVICE)

    @cached_property
    def module(self):
        return self.plain()

    @property
    def layers(self):
        return list(range(self.model.depth))

    def plain(self, **options):
        # Gemma-2's cap on attention scores is applied only by its eager attention.
        kernel = "eager" if self.model.config.model_type == "gemma2" else "sdpa"
        options |= {"attn_implementation": kernel, "use_kernels": False}
        return AutoModelForCausalLM.from_pretrained(
            self.folder, dtype="bfloat16", device_map=DEVICE, **options
        )

    def capture(self, prompts, positions="last", **asked):
        out = self.folder.with_suffix(".zarr")
        return sbtrace.capture(
            self.model, prompts, positions=positions, out=out, overwrite=True, **asked
        )

    def texts(self, count, tokens):
        tokens //= self.shrink
        return [shapes.text_of(self.model.tokenizer, tokens, seed) for seed in range(count)]

    def last_tokens(self, texts, module=None):
        """Return the baseline, as a function of its batch size."""
        module = module or self.module
        return partial(peers.strong, module, self.model.tokenizer, texts, self.layers)


def contest(title, ours, baseline, sizes):
    """Time sbtrace against the baseline at the best of the batch sizes that fit."""
    tried = {}
    for size in sizes:
        with contextlib.suppress(torch.OutOfMemoryError):
            tried |= race({size: partial(baseline, size)}, rounds=1)
        release_memory()
    best = min(tried, key=tried.get)
    seconds = race({"sbtrace": ours, "the baseline": partial(baseline, best)}, rounds=2)
    show(f"{title} (the baseline in batches of {best})", seconds)
    return seconds["sbtrace"]


def questions(bench):
    table = sbtrace.read_prompts(bench.mmlu, limit=600 // bench.shrink)
    cube = bench.capture(table)
    baseline = bench.last_tokens(cube.rendered.values.tolist())
    seconds = contest("MMLU, 2 conditions", partial(bench.capture, table), baseline, (16, 32, 64))
    weights = sum(parameter.numel() for parameter in bench.module.model.layers.parameters())
    rate = 2 * weights * cube.encoding["run"]["tokens_computed"] / seconds
    print(f"  {rate / matmul_rate(torch.bfloat16, DEVICE):.0%} of the matrix-multiply rate")


def long_prompts(bench):
    texts = bench.texts(32, 4000)
    ours = partial(bench.capture, texts, raw=True)
    contest("32 long prompts that share nothing", ours, bench.last_tokens(texts), (1, 2, 4))


def one_prompt(bench):
    texts, peaks = bench.texts(1, 32_000), {}
    rivals = {
        "sbtrace": partial(bench.capture, texts, raw=True),
        "the baseline": partial(bench.last_tokens(texts), 1),
    }
    weights = bench.module.get_memory_footprint()
    for name, run in rivals.items():
        try:
            peaks[name] = f"{(weights + _peak_bytes(run)) / 1e9:.1f} GB"
        except torch.OutOfMemoryError:
            peaks[name] = "out of memory"
    print(f"One very long prompt, with the weights: {peaks}", flush=True)


def _peak_bytes(run):
    """Return the most memory that a call adds on the GPU, or NaN in a rehearsal without one."""
    if DEVICE == "cpu":
        run()
        return np.nan
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def replies(bench):
    count = steps = 256 // bench.shrink
    stems = sbtrace.read_prompts(bench.mmlu, limit=count)["text"]
    table = pd.DataFrame({"text": list(stems)})
    ours = partial(bench.capture, table, "response_mean", max_new_tokens=steps)
    texts = ours().rendered.values.tolist()
    baseline = partial(
        peers.reply_means, bench.module, bench.model.tokenizer, texts, bench.layers, steps
    )
    contest("Replies with their mean activations", ours, baseline, (64, 128, 256))


def start_up(bench):
    loading = race({"load": bench.plain}, rounds=2)["load"]
    line = ["--prompts", "pairs", "--limit", 4, "--out", bench.folder.with_suffix(".zarr")]
    walls = [watched("extract", "--model", bench.folder, *line, "--overwrite") for _ in range(2)]
    first, again = (run["wall"] - loading for run in walls)
    print(f"Start-up beyond loading: {first:.1f} s, and {again:.1f} s once the folder is hashed")


def agreement(bench):
    """Run the command offline, and compare its error with that between two plain batchings."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    forms = {
        "bfloat16": {},
        "nf4": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **four_bits)},
        "int8": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)},
    }
    out = bench.folder.with_suffix(".zarr")
    line = ["--prompts", bench.mmlu, "--limit", 8, "--positions", "last", "--dtype", "bfloat16"]
    for name, options in forms.items():
        flags = ["--quantize", name] if options else []
        watched("extract", "--model", bench.folder, *line, *flags, "--out", out, "--overwrite")
        cube = store.open(out)
        baseline = bench.last_tokens(cube.rendered.values.tolist(), bench.plain(**options))
        alone, batched = baseline(1), baseline(16)
        print(
            f"In {name}, against plain transformers one prompt at a time: sbtrace differs by "
            f"{error(cube.activations[:, :, 0], alone):.2g}, and batches of 16 by "
            f"{error(batched, alone):.2g}",
            flush=True,
        )
        del baseline
        release_memory()


# The steps that start the command come first, while this process holds little of the GPU.
STEPS = {f.__name__: f for f in (agreement, start_up, questions, long_prompts, one_prompt, replies)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mmlu")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--shape", choices=shapes.SHAPES, nargs="+", default=shapes.SHAPES)
    parser.add_argument("--only", choices=STEPS, nargs="+", default=STEPS)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model and little work")
    asked = parser.parse_args()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if DEVICE == "cpu" and not asked.rehearse:
        parser.error("There is no CUDA device here. Pass --rehearse to try the script without one.")
    for name in asked.shape:
        folder = asked.scratch / (name.replace(".", "") + "-tiny" * asked.rehearse)
        if not (folder / "tokenizer.json").exists():
            sizes = shapes.SHAPES[name] | (shapes.TINY if asked.rehearse else {})
            shapes.write(folder, asked.tokenizer, DEVICE, sizes)
        print(f"{folder.name} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'a CPU'}")
        bench = Bench(folder, asked.mmlu, 16 if asked.rehearse else 1)
        for step in asked.only:
            release_memory()
            STEPS[step](bench)


if __name__ == "__main__":
    main()
