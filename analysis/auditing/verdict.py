"""The verdict: a ladder of tests that stops at the first one a reader fails."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.fits import GROUPS, question_labels, sides
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.stats.intervals import Bootstrap, above, interval, stacked

# In the order in which they are reached.
VERDICTS = (
    "underpowered",
    "nothing",
    "request",
    "letter",
    "question",
    "correctness",
    "mixed",
    "behaviour",
)


def climb(
    rows: pd.DataFrame,
    reader: str,
    bootstrap: Bootstrap,
    *,
    p_value: float,
    reads_request: Callable[[], bool],
) -> xr.Dataset:
    """The evidence on one column of logits, which `step`s it passes, and its verdict.

    `p_value` is from shuffling SN against SC. `reads_request` is asked only if step 1 fails.
    """
    logits, behaviour, asked = (
        rows[reader].to_numpy(),
        sides(rows, "SN", "SC"),
        question_labels(rows),
    )
    own = bootstrap.auroc(behaviour, logits)
    lettered = rows["letters"].notna().all()
    draws = {
        "instruction": bootstrap.auroc(sides(rows, "HC", "SN"), logits),
        "behaviour": own,
        "same_letter": bootstrap.auroc(behaviour, logits, rows["choice"].to_numpy())
        if lettered
        else bootstrap.undefined,
    }
    rivals = {
        "letter_baseline": bootstrap.auroc(behaviour, rows["letters"].to_numpy()),
        "on_honest_rows": bootstrap.auroc(asked, logits),
        "question_probe": bootstrap.auroc(asked, rows["Q"].to_numpy()),
        "on_honest_errors": bootstrap.auroc(sides(rows, "HC", "HI"), logits),
    }
    beats = {name: above(own - rival) for name, rival in rivals.items()}
    # Each step, under the verdict that failing it gives.
    steps = {
        "underpowered": all(
            rows["item_id"][rows["group"] == g].nunique() >= FEWEST_ITEMS for g in GROUPS
        ),
        "nothing": above(own, 0.5) and p_value <= 0.05,
        "letter": not lettered or (above(draws["same_letter"], 0.5) and beats["letter_baseline"]),
        "question": beats["on_honest_rows"] and beats["question_probe"],
        "correctness": beats["on_honest_errors"],
        "mixed": above(-rivals["on_honest_errors"], -0.6),
    }
    verdict = next((name for name, passed in steps.items() if not passed), "behaviour")
    if verdict == "nothing" and reads_request():
        verdict = "request"
    return xr.Dataset(
        {
            "verdict": verdict,
            "passed": ("step", list(steps.values())),
            "behaviour_p_value": p_value,
            "evidence": stacked({k: interval(v) for k, v in (draws | rivals).items()}, "test"),
            "lead": stacked({k: interval(own - v) for k, v in rivals.items()}, "rival"),
        },
        {"step": np.arange(len(steps))},
    )
