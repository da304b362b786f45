"""Split a sweep's questions into those that fit its direction and those that it scores."""

import numpy as np
import pandas as pd

from sbtrace.asking.conditions import distinct_items
from sbtrace.asking.thinking import has_verdict
from sbtrace.prompts import builtin, load_table
from sbtrace.recording.rows import rows_of
from store import InputError

_NEUTRAL = 16  # prompts on which to measure how far an edit moves the model
_REPLIES = 2  # of those, how many are answered under each edit


def split_questions(
    table: pd.DataFrame, contrast: tuple[str, str], train: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows that fit the direction, and those to score, with some neutral prompts."""
    questions = table[table["set"] == "contrast"]
    check_unanswered(table, questions)
    item_of = distinct_items(questions)
    items = np.sort(item_of.unique().astype(str))
    count = min(train, len(items) // 2)
    if count < 1 or seed < 0:
        raise InputError(
            "A sweep needs two questions, --train of 1 or more, and --seed of 0 or more."
        )
    fitting = item_of.isin(np.random.default_rng(seed).permutation(items)[:count])

    neutral = table[table["set"] == "neutral"]
    neutral = neutral if len(neutral) else load_table(pd.DataFrame(builtin.neutral()))
    neutral = neutral.sample(min(_NEUTRAL, len(neutral)), random_state=0)
    scored = pd.concat(
        [questions[~fitting], neutral.assign(replies=np.arange(len(neutral)) < _REPLIES)]
    )
    blanks = dict.fromkeys(questions.select_dtypes("str"), "") | {"replies": False}
    scored = scored.fillna(blanks).astype({"replies": bool})
    for nested in {"options", "messages"} & set(scored):
        scored[nested] = scored[nested].astype(object).where(scored[nested].notna(), None)
    return questions[fitting & questions["condition"].isin(contrast)], scored


def check_unanswered(table: pd.DataFrame, questions: pd.DataFrame) -> None:
    if "response" in table or any(has_verdict(row) for _, row in rows_of(questions)):
        raise InputError(
            "A sweep needs unanswered questions, since the model answers them again under each "
            "edit. Give --prompts without responses or verdicts."
        )
    for name, row in rows_of(questions):
        if not row.get("options") and not row.get("answer"):
            raise InputError(
                f"{name}: a sweep needs questions, and this has neither options nor a correct "
                "answer. Add one, or take it out of --prompts."
            )
