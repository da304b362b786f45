"""How far two cubes of the same prompts agree: what quantizing, or going remote, cost."""

import numpy as np
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.stats.intervals import Bootstrap, interval, stacked
from store import InputError
from store.axes import position_of
from store.table import column


def compare(reference: Cube, other: Cube) -> xr.Dataset:
    """At each layer and position that both have, `other`'s cosine with `reference`, and its error.

    An error is the distance between two vectors as a share of the reference's length.
    `centred_cosine` first takes away each cube's mean, and so compares what a probe can use.
    """
    first, second = cubes.shared([cubes.opened(reference), cubes.opened(other)])
    layers, positions = (
        [v for v in first[dim].values.tolist() if v in second[dim]] for dim in ("layer", "position")
    )
    if first.sizes["dim"] != second.sizes["dim"] or not layers or not positions:
        raise InputError(
            "The cubes must have one width, and a layer and a position in common. "
            "For different models, use `sbtrace transfer`."
        )
    bootstrap = Bootstrap(cubes.items_of(first), 0)

    def at(layer: int, position: str) -> xr.Dataset:
        a, b = (cubes.raw_features(cube, layer, position).astype(float) for cube in (first, second))
        # `--positions all` pads short prompts with NaN.
        there, also = (np.isfinite(values).all(axis=1) for values in (a, b))
        if not position_of(position).numbered and (there != also).any():
            raise InputError(
                f"At layer {layer}, {(there != also).sum()} prompts are finite in only one cube, "
                "which may have overflowed. Extract it again in a wider dtype."
            )
        there &= also
        if not there.any():
            raise InputError(f"No shared prompt has position {position}. Select other positions.")
        error = np.linalg.norm(a - b, axis=1) / np.maximum(np.linalg.norm(a, axis=1), 1e-30)
        centred = _cosine(a - a[there].mean(axis=0), b - b[there].mean(axis=0))
        return xr.Dataset(
            {
                "cosine": interval(bootstrap.mean(_cosine(a, b), there)),
                "centred_cosine": interval(bootstrap.mean(centred, there)),
                "error": interval(bootstrap.mean(error, there)),
                "worst_error": error[there].max(),
            }
        )

    result = stacked(
        {p: stacked({n: at(n, p) for n in layers}, "layer") for p in positions}, "position"
    )
    choices = [column(cube, "choice", "") for cube in (first, second)]
    if (asked := (choices[0] != "") | (choices[1] != "")).any():
        result["same_answer"] = interval(bootstrap.mean(choices[0] == choices[1], asked))
    return result.assign_attrs(
        kind="compare",
        prompts=first.sizes["prompt"],
        reference=cubes.recipe(first),
        other=cubes.recipe(second),
    )


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
