"""A small store with tokens, written without a model, and the values that it should hold."""

import numpy as np
import xarray as xr

from store.disk.encoding import Layout, placeholder
from store.disk.writer import writing
from store.tokens import blank_tokens

LAYERS, WIDTH, BLOCK = [1, 4], 6, 2
COUNTS = (50, 40, 0, 0, 3, 130, 20, 0, 70)


def prompt_tokens(prompt, count, seed=0):
    rng = np.random.default_rng([prompt, count, seed])
    index = np.arange(count)
    return {
        "activations": rng.normal(size=(count, len(LAYERS), WIDTH)).astype(np.float32),
        "prompt": np.full(count, prompt),
        "index": index + 5,
        "id": rng.integers(1000, size=count),
        "text": np.array([f"é{prompt}.{i} " for i in index], object),
        "part": np.where(index % 3, "answer", "reasoning").astype(object),
        "turn": np.ones(count, int),
        "start": index * 4,
    }


def expected(prompts=None, counts=COUNTS, seed=0):
    prompts = range(len(counts)) if prompts is None else prompts
    each = [prompt_tokens(prompt, counts[prompt], seed) for prompt in prompts]
    return {name: np.concatenate([one[name] for one in each]) for name in each[0]}


def assert_holds(tokens, values):
    assert set(tokens.variables) == {*values, "layer"}
    for name, array in values.items():
        assert tokens[name].values.tolist() == array.tolist(), name


def write(path, counts=COUNTS, *, seed=0, overwrite=False, order=sorted):
    """Write or finish the store, and return it with the blocks that had to be computed."""
    sizes = {"prompt": len(counts), "layer": len(LAYERS), "position": 1, "dim": WIDTH}
    skeleton = xr.Dataset(
        {"activations": placeholder(sizes, np.float32)},
        {"prompt": np.arange(len(counts)), "layer": LAYERS, "position": np.array(["last"], object)},
        {"format_version": 1, "kind": "cube"},
    )
    layout = Layout(skeleton, ("activations",), BLOCK, blank_tokens(["activations"], LAYERS, WIDTH))
    options = {"settings": {"seed": seed}, "environment": dict, "size": 0, "overwrite": overwrite}
    with writing(path, layout, **options) as writer:
        for index in order(writer.missing):
            prompts = range(len(counts))[layout.rows(index)]
            tokens = expected(prompts, counts, seed)
            tokens["prompt"] -= prompts[0]
            values = {f"tokens/{name}": array for name, array in tokens.items()}
            values["activations"] = np.ones((len(prompts), len(LAYERS), 1, WIDTH), np.float32)
            writer.write(index, values)
        return writer.finish(), writer.missing
