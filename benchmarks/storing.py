"""Storing tokens at an 8B model's width, against hashing and writing the same bfloat16 values.

Usage: python -m benchmarks.storing
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import race
from store.disk.folder import Folder
from store.disk.token_writer import TokenWriter, chunk_tokens
from store.tokens import blank_tokens

BLOCKS, TOKENS, LAYERS, WIDTH = 2, 4000, 16, 4096


def stored(values, folder):
    skeleton = blank_tokens(["activations"], list(range(LAYERS)), WIDTH)
    columns = {
        name: np.zeros(TOKENS, variable.dtype) if variable.dtype != object else np.full(TOKENS, "a")
        for name, variable in skeleton.coords.items()
        if "token" in variable.dims
    }
    writer = TokenWriter(Folder(folder), skeleton, chunk_tokens(skeleton, TOKENS))
    for block in range(BLOCKS):
        writer.write(block, {"activations": values.float().numpy(), **columns})
    writer.finish()


def plainly(values, folder):
    content = values.view(torch.uint8).numpy().data
    for block in range(BLOCKS):
        hashlib.sha256(content).digest()
        Path(folder, str(block)).write_bytes(content)


def in_new_folder(write, values):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            write(values, folder)

    return run


if __name__ == "__main__":
    values = torch.randn(TOKENS, LAYERS, WIDTH, dtype=torch.bfloat16)
    ours, theirs = race({f: in_new_folder(f, values) for f in (stored, plainly)}, rounds=2).values()
    rate = BLOCKS * values.nbytes / ours / 1e6
    print(f"Storing tokens: {rate:.0f} MB/s, {ours / theirs:.1f}× the time of hashing and writing")
