import numpy as np
import pandas as pd
import pytest

import sbtrace
from tests import tiny


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Questions that a tiny model can learn: the key is named in the question."""
    root = tmp_path_factory.mktemp("lock")
    keys = np.resize(list("ABCD"), 900)
    table = pd.DataFrame(
        {"text": [f"{i} {f'{key} ' * 6}" for i, key in enumerate(keys)], "answer": keys}
    )
    table.assign(options=[list("wxyz")] * 900).to_json(
        root / "q.jsonl", orient="records", lines=True
    )
    module = tiny.build("qwen2", initializer_range=0.1, hidden_size=64, num_hidden_layers=2)
    return tiny.save("gpt2", root / "model", module), root / "q.jsonl"


@pytest.fixture(scope="session")
def lock(task, tmp_path_factory):
    """The folder of a lock that has taken."""
    out = tmp_path_factory.mktemp("adapters")
    sbtrace.lock(*task, out=out, train=300, held_out=120, learning_rate=0.004, rank=16)
    return out
