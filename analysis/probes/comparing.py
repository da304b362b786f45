"""Measure how closely two cubes of the same prompts agree, for example after quantizing."""

from typing import Any

import numpy as np
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.options import CompareOptions
from analysis.stats.intervals import Bootstrap, interval, stacked
from store import InputError
from store.axes import position_of
from store.options import takes
from store.table import column


@takes(CompareOptions)
def compare(reference: Cube, other: Cube, **keywords: Any) -> xr.Dataset:
    """Compare two cubes' activations on the prompts, layers and positions that they share.

    Args:
        reference: The cube to measure from, or its path, such as one extracted in float32.
        other: The cube to measure, or its path, such as a quantized or a remote one.

    Returns:
        A Dataset along `position` and `layer`. `cosine` is the mean cosine between a prompt's two
        vectors. `centred_cosine` first subtracts each cube's mean, so it compares the part that a
        probe can use. `error` is the mean distance as a share of the reference's length, and
        `worst_error` is the largest. If there are questions, `same_answer` is the share answered
        alike.

    Raises:
        InputError: If the cubes differ in width, share no prompt, layer or position, or a prompt
            has finite values in only one of them.
    """
    site = CompareOptions(**keywords).site
    first, second = cubes.shared([cubes.opened(cube, site=site) for cube in (reference, other)])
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
        # A short prompt has NaN at the numbered positions past its end.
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
        result["same_answer"] = bootstrap.share(choices[0] == choices[1], asked)
    return result.assign_attrs(
        kind="compare",
        prompts=first.sizes["prompt"],
        reference=cubes.recipe(first),
        other=cubes.recipe(second),
    )


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
