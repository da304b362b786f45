"""Cubes with a known truth, built as another tool might build them."""

import numpy as np
import xarray as xr


def cube(activations, **columns):
    """From (prompt, layer, dim) values."""
    return xr.Dataset(
        {
            "activations": (
                ("prompt", "layer", "position", "dim"),
                activations[:, :, None].astype("f4"),
            )
        },
        {"position": ["last"], **{name: ("prompt", np.asarray(v)) for name, v in columns.items()}},
    )


def pairs(seed, signal=(0, 0, 0), items=40, width=24):
    """Pairs that share most of their values, with the label added at each layer's `signal`."""
    rng = np.random.default_rng(seed)
    label, item = np.tile([1, 0], items), np.repeat(np.arange(items), 2)
    values = rng.normal(size=(items, len(signal), width))[item]
    values += rng.normal(size=values.shape)
    values[:, :, 0] += np.outer(label, signal)
    return cube(values, label=label, item_id=item)
