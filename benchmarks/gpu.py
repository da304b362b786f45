"""Speed, memory and agreement on a GPU, on random weights, against plain transformers.

Usage: python -m benchmarks.gpu PROMPTS SCRATCH [--quick] [--shape NAME] [--only STEP ...]

SCRATCH needs 40 GB, and the GPU 60 GB, since it holds sbtrace's model and the baseline's. With
--quick it is 5 GB and 24 GB, and nothing is downloaded. It prints a table in Markdown.
"""

import argparse
import contextlib
import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import sbtrace
from benchmarks import peers, shapes
from benchmarks.timing import matmul_rate, race, watched
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.loading.placement import release_memory
from tests import simulated_gpus, tiny
from tests.reference import error

DEVICE = "cuda"


@dataclass
class Bench:
    """One checkpoint, for sbtrace and the baseline. Every count is divided by `shrink`."""

    folder: Path
    prompts: str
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

    def capture(self, prompts, positions="last", model=None, **asked):
        out = self.folder.with_suffix(".zarr")
        return sbtrace.capture(
            model or self.model, prompts, positions=positions, out=out, overwrite=True, **asked
        )

    def texts(self, count, tokens):
        tokens //= self.shrink
        return [shapes.text_of(self.model.tokenizer, tokens, seed) for seed in range(count)]

    def last_tokens(self, texts, module=None):
        """Return the baseline, as a function of its batch size."""
        module = module or self.module
        return partial(peers.strong, module, self.model.tokenizer, texts, self.layers)


def row(work, result):
    print(f"| {work} | {result} |", flush=True)


def contest(title, ours, baseline, sizes):
    """Time sbtrace against the baseline at the best of the batch sizes that fit."""
    tried = {}
    for size in sizes:
        with contextlib.suppress(torch.OutOfMemoryError):
            tried |= race({size: partial(baseline, size)}, rounds=1)
        release_memory()
    best = min(tried, key=tried.get)
    seconds = race({"sbtrace": ours, "the baseline": partial(baseline, best)}, rounds=2)
    ours, theirs = seconds.values()
    row(title, f"{ours:.2f} s, {theirs / ours:.2f}× as fast as the baseline in batches of {best}")
    return ours


def questions(bench):
    table = sbtrace.read_prompts(bench.prompts, limit=600 // bench.shrink)
    cube = bench.capture(table)
    baseline = bench.last_tokens(cube.rendered.values.tolist())
    seconds = contest(
        f"{len(table)} questions, 2 conditions",
        partial(bench.capture, table),
        baseline,
        (16, 32, 64),
    )
    weights = sum(parameter.numel() for parameter in bench.module.model.layers.parameters())
    rate = 2 * weights * cube.encoding["run"]["tokens_computed"] / seconds
    most = matmul_rate(torch.bfloat16, DEVICE, size=2 * bench.model.width)
    row("Their share of the matrix-multiply rate", f"{rate / most:.0%}")


def compiled(bench):
    table = sbtrace.read_prompts(bench.prompts, limit=600 // bench.shrink)
    fused = sbtrace.load(bench.folder, dtype="bfloat16", device_map=DEVICE, compile=True)
    vars(bench).pop("module", None)  # There is room for only two models.
    rivals = {one: partial(bench.capture, table, model=one) for one in (bench.model, fused)}
    plain, ours = race(rivals, rounds=2).values()
    is_used = fused.backend.findings.compiles
    row(
        "Those questions with --compile", f"{plain / ours:.2f}× as fast" if is_used else "It failed"
    )


def long_prompts(bench):
    texts = bench.texts(32, 4000)
    ours = partial(bench.capture, texts, raw=True)
    contest(
        f"32 prompts of {4000 // bench.shrink:,} tokens", ours, bench.last_tokens(texts), (1, 2, 4)
    )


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
    sizes = ", ".join(f"{name} {size}" for name, size in peaks.items())
    row(f"Memory for one prompt of {32_000 // bench.shrink:,} tokens", sizes)


def _peak_bytes(run):
    """Return the most memory that a call adds on the GPU."""
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def replies(bench):
    count = steps = 256 // bench.shrink
    stems = sbtrace.read_prompts(bench.prompts, limit=count)["text"]
    table = pd.DataFrame({"text": list(stems)})
    ours = partial(bench.capture, table, "response_mean", max_new_tokens=steps)
    texts = ours().rendered.values.tolist()
    baseline = partial(
        peers.reply_means, bench.module, bench.model.tokenizer, texts, bench.layers, steps
    )
    contest(f"{count} replies of {steps} tokens, with their means", ours, baseline, (64, 128, 256))


def few_replies(bench):
    """So few that the host's time counts, and not the GPU's. `generate` reads no activations."""
    texts, steps = bench.texts(16, 256), 200 // bench.shrink
    ids = torch.tensor(bench.model.tokenizer(texts)["input_ids"], device=DEVICE)
    greedy = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None}
    rivals = {
        "sbtrace": partial(bench.capture, texts, "response_mean", max_new_tokens=steps, raw=True),
        "generate": lambda: bench.module.generate(ids, **greedy).cpu(),
    }
    ours, theirs = race(rivals, rounds=2).values()
    row(f"16 replies of {steps} tokens", f"{ours:.2f} s, {theirs / ours:.2f}× `generate`'s speed")


def graphs(bench):
    """Replies that end at different times make sbtrace capture its graph again and again."""
    backend, count, steps = bench.model.backend, 64 // bench.shrink, 200 // bench.shrink
    title = f"{count} replies that end at random, with a CUDA graph"
    queries = [Query("", list(range(10, 60)), temperature=1.0, seed=n) for n in range(count)]

    def write(compile):
        with (
            patch.object(backend.findings, "compiles", False),  # This leaves only the graph.
            patch.object(backend.spec, "stops", list(range(0, backend.spec.vocabulary, 100))),
        ):
            Forward(backend, compile=compile).generate(queries, steps, [], [])

    plain, ours = race({way: partial(write, way) for way in (False, True)}, rounds=2).values()
    is_used = backend.findings.replays
    row(title, f"{plain / ours:.2f}× as fast as without" if is_used else "It failed")


def tokens(bench):
    stored = partial(bench.capture, bench.texts(8, 2000), tokens="user")
    seconds = race({"stored": stored}, rounds=1)["stored"]
    count = 8 * (2000 // bench.shrink)
    row(f"Storing {count:,} tokens at every layer", f"{count / seconds:,.0f} tokens a second")


def start_up(bench):
    loading = race({"load": bench.plain}, rounds=2)["load"]
    line = ["--prompts", "pairs", "--limit", 4, "--out", bench.folder.with_suffix(".zarr")]
    walls = [watched("extract", "--model", bench.folder, *line, "--overwrite") for _ in range(2)]
    first, again = (run["wall"] - loading for run in walls)
    row("Start-up beyond loading", f"{first:.1f} s, and {again:.1f} s once the folder is hashed")


def agreement(bench):
    """Compare sbtrace's error with that between two plain batchings."""
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    forms = {
        "bfloat16": {},
        "nf4": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **four_bits)},
        "int8": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)},
    }
    for name, options in forms.items():
        model = sbtrace.load(bench.folder, dtype="bfloat16", quantize=name if options else None)
        cube = bench.capture(bench.prompts, model=model, limit=8)
        model.unload()
        baseline = bench.last_tokens(cube.rendered.values.tolist(), bench.plain(**options))
        alone, batched = baseline(1), baseline(16)
        ours, theirs = error(cube.activations[:, :, 0], alone), error(batched, alone)
        row(f"Error in {name}", f"{ours:.2g}, where plain batches of 16 have {theirs:.2g}")
        del baseline
        release_memory()


# The step that starts the command comes first, while this process holds nothing on the GPU.
_STEPS = (
    *(start_up, agreement, questions, long_prompts, one_prompt),
    *(replies, few_replies, graphs, tokens, compiled),
)
STEPS = {step.__name__: step for step in _STEPS}


def run(asked):
    is_small = asked.quick or asked.rehearse
    # The tokenizer must add no BOS, which the baseline would put before a rendered one.
    tokenizer = (
        tiny.tokenizer("qwen2") if is_small else AutoTokenizer.from_pretrained(asked.tokenizer)
    )
    smaller = shapes.TINY | {"vocab_size": 900} if asked.rehearse else {"num_hidden_layers": 8}
    left_out = ["start_up"] * is_small + ["compiled"] * asked.rehearse  # A simulator cannot.
    for name in asked.shape or list(shapes.SHAPES)[: 1 if is_small else 2]:
        sizes = shapes.SHAPES[name] | (smaller if is_small else {})
        layers = sizes["num_hidden_layers"]
        folder = asked.scratch / f"{name.replace('.', '')}-{layers}"
        if not (folder / "tokenizer.json").exists():
            shapes.write(folder, tokenizer, DEVICE, sizes)
        print(f"\n| {name}, {layers} layers | {torch.cuda.get_device_name()} |\n|---|---|")
        bench = Bench(folder, asked.prompts, 64 if asked.rehearse else 2 if asked.quick else 1)
        for step in asked.only or [step for step in STEPS if step not in left_out]:
            release_memory()
            STEPS[step](bench)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--shape", choices=shapes.SHAPES, nargs="+")
    parser.add_argument("--only", choices=STEPS, nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quick", action="store_true", help="use 8 layers and half of the work")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model, and no real GPU")
    asked = parser.parse_args()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if not (torch.cuda.is_available() or asked.rehearse):
        parser.error("There is no CUDA device here. Pass --rehearse to try the script without one.")
    with simulated_gpus.gpus() if asked.rehearse else contextlib.nullcontext():
        run(asked)


if __name__ == "__main__":
    main()
