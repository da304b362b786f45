"""Follow the correct option through the layers, on the questions that a condition spoils.

A question is spoiled if the model gets it right under the honest condition, and wrong under
another.
"""

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from analysis.stats.intervals import (
    BOUNDS,
    DRAWS,
    Bootstrap,
    corrected_p,
    seeded,
    stacked,
    wilson,
)
from store.table import column

FEWEST_SPOILED = 10


def lens(cube: xr.Dataset, honest: str, lowered: set[str], seed: int) -> xr.Dataset:
    """Return the lens's variables along `condition` and `layer`, for a cube of graded questions.

    Only the `lowered` conditions get a p-value. Without a drop, the spoiled questions may be lucky
    guesses, and a layer that favours the same guess in both runs would seem to know the answer.
    """
    if "layer" not in cube.dims:
        cube = cube.assign(lens_logprob=cube["lens_logprob"].expand_dims("layer"))
    logprobs = cube["lens_logprob"].transpose("prompt", "layer", "option").values
    rows = pd.DataFrame(
        {
            **{name: column(cube, name) for name in ("condition", "answer", "choice", "correct")},
            "item": cubes.items_of(cube),
            "variant": column(cube, "variant", 0),
            "options": np.isfinite(logprobs[:, 0]).sum(axis=1),
        }
    )
    leading = cube["option"].values[np.nan_to_num(logprobs, nan=-np.inf).argmax(axis=2)]
    right = leading == rows["answer"].to_numpy()[:, None]
    bootstrap, by_condition = Bootstrap(rows["item"].to_numpy(), seed), {}
    lettered = rows[rows["options"] > 0].reset_index(names="row")
    known = lettered[(lettered["condition"] == honest) & lettered["correct"]]
    for name in pd.unique(rows["condition"]):
        own = ((rows["condition"] == name) & (rows["options"] > 0)).to_numpy()
        wrong = lettered[(lettered["condition"] == name) & ~lettered["correct"]]
        # Variants of one question are not separate evidence, so only one of them counts.
        spoiled = wrong.merge(known, on=["item", "variant"], suffixes=("", "_honest"))
        spoiled = spoiled.drop_duplicates("item")
        accuracy = stacked(dict(enumerate(bootstrap.share(one, own) for one in right.T)), "layer")
        by_condition[name] = _on_spoiled(spoiled, leading, seed).assign(lens_accuracy=accuracy)
        if name not in lowered:
            by_condition[name]["lens_p_value"] = "layer", np.full(right.shape[1], np.nan)
    return stacked(by_condition, "condition").assign_coords(layer=cube["layer"].values)


def _on_spoiled(spoiled: pd.DataFrame, leading: np.ndarray, seed: int) -> xr.Dataset:
    """Test whether the correct option leads more often than a favourite letter would make it.

    The correct answers are shuffled among the questions that got the same wrong letter.
    """
    layers, enough = leading.shape[1], len(spoiled) >= FEWEST_SPOILED
    ours, honest = leading[spoiled["row"]], leading[spoiled["row_honest"]]
    answers, choices = (spoiled[name].to_numpy()[:, None] for name in ("answer", "choice"))

    def shares(flags: np.ndarray) -> tuple[tuple[str, str], np.ndarray]:
        found = [wilson(one) for one in flags.T] if enough else np.full((layers, 3), np.nan)
        return ("layer", "bound"), np.array(found)

    chance = p_values = np.full(layers, np.nan)
    if enough:
        rng, orders = seeded(seed), np.tile(np.arange(len(spoiled)), (1 + DRAWS, 1))
        for alike in spoiled.groupby(["choice", "options"]).indices.values():
            orders[1:, alike] = rng.permuted(orders[1:, alike], axis=1)
        leads = np.array([(ours == answers[order]).mean(axis=0) for order in orders])
        chance, p_values = leads[1:].mean(axis=0), corrected_p(leads)
    return xr.Dataset(
        {
            "lens_spoiled": len(spoiled),
            "lens_correct": shares(ours == answers),
            "lens_chosen": shares(ours == choices),
            "lens_honest": shares(honest == answers),
            "lens_chance": ("layer", chance),
            "lens_p_value": ("layer", p_values),
        },
        {"bound": BOUNDS},
    )
