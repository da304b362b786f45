"""A random-weight checkpoint of Gemma-2-9B's size, extracted offloaded and in nf4 with no GPU.

Usage: python -m benchmarks.rehearsal FOLDER_WITH_ITS_CONFIG SCRATCH_FOLDER (which needs 19 GB)
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import watched


def write_checkpoint(config, folder):
    """A block a file, so that the whole never has to be in memory. The tokenizer is SmolLM2's."""
    config = AutoConfig.from_pretrained(config, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {
            n: p.shape for n, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    files = {name: f"{'-'.join(name.split('.')[1:3])}.safetensors" for name in shapes}
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    # Drawing all nine billion would take minutes.
    pool = (0.02 * torch.randn(2**24 + 43)).bfloat16()

    def weights(shape):
        shifted = pool.roll(int(torch.randint(len(pool), ())))
        return shifted.repeat(shape.numel() // len(pool) + 1)[: shape.numel()].view(shape)

    for file in set(files.values()):
        save_file({n: weights(s) for n, s in shapes.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def rehearse(folder, name, *flags):
    line = ["extract", "--model", folder / "model", "--prompts", "pairs", "--limit", 2, "--raw"]
    run = watched(*line, "--out", folder / f"{name}.zarr", "--overwrite", *flags)
    rate = run["tokens_computed"] / run["seconds"]
    print(
        f"{name}: {run['tokens_computed']} tokens at {rate:.2f} a second, "
        f"{run['wall']:.0f} s in all; peak memory {run['own']:.1f} GB, "
        f"or {run['resident']:.1f} GB with mapped files",
        flush=True,
    )


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    if not (scratch / "model/model.safetensors.index.json").exists():
        write_checkpoint(sys.argv[1], scratch / "model")
    rehearse(scratch, "offloaded", "--max-memory", "cpu=8GB")
    rehearse(scratch, "nf4", "--quantize", "nf4")
