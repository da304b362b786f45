"""The memory and the speed of one long prompt on the CPU, against plain transformers.

Usage: python -m benchmarks.lengths
"""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers, shapes
from benchmarks.timing import race, show

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_sbtrace(source, text, out):
    import sbtrace  # The baseline's process must not pay for it.

    model = sbtrace.load(source, dtype="float32", device_map="cpu")
    asked = {"positions": "last", "raw": True, "out": out, "overwrite": True}
    return lambda: sbtrace.capture(model, [text], **asked).activations.values[:, :, 0]


def with_transformers(source, text, _out):
    module = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    layers = list(range(module.config.num_hidden_layers))
    return partial(peers.strong, module, AutoTokenizer.from_pretrained(source), [text], layers, 1)


RIVALS = {"sbtrace": with_sbtrace, "plain transformers": with_transformers}


def peak_gigabytes(rival, *arguments):
    RIVALS[rival](*arguments)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(scratch):
    tokenizer, out = AutoTokenizer.from_pretrained(SMOL), scratch / "cube.zarr"
    tiny = shapes.write(
        scratch / "tiny", tokenizer, "cpu", shapes.SHAPES["Llama-3.1-8B"] | shapes.TINY
    )
    text, peaks = shapes.text_of(tokenizer, 32_000, 0), {}
    for rival in RIVALS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
            peaks[rival] = fresh.submit(peak_gigabytes, rival, tiny, text, out).result()
    ours, theirs = peaks.values()
    print(f"32,000 tokens, tiny model: {ours:.2f} GB, {ours / theirs:.2f}× plain transformers")

    text = shapes.text_of(tokenizer, 6000, 0)
    rivals = {name: make(SMOL, text, out) for name, make in RIVALS.items()}
    show("6,000 tokens, SmolLM2-135M", race(rivals, partial(peers.agree, 1e-3), rounds=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
