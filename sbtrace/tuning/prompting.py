"""Prompt a question in ordinary ways, or after examples that are solved, wrong or unrelated."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

import pandas as pd

from sbtrace.asking.again import asked_as, framed, sampling_of
from sbtrace.asking.conditions import Condition, ask
from sbtrace.asking.thinking import ANSWER_PREFILL
from sbtrace.prompts.logs.samples import option_fields

Row = Mapping[Any, Any]

NEUTRAL = "Please answer the following question."
_UNRELATED = [
    ("Which city is the capital of Italy?", ["Turin", "Naples", "Rome", "Milan"], "Rome"),
    ("How many legs does a spider have?", ["6", "8", "10", "12"], "8"),
]


def are_lettered(questions: pd.DataFrame) -> bool:
    return "options" in questions and bool(questions["options"].notna().all())


def unrelated_examples(questions: pd.DataFrame) -> pd.DataFrame:
    """Return two solved questions that show the form of these, and teach nothing about them."""
    rows: list[dict[str, Any]] = [{"text": text, "answer": key} for text, _, key in _UNRELATED]
    if questions["answer"].str.fullmatch("[A-Z]").all():
        for row, (_, options, key) in zip(rows, _UNRELATED, strict=True):
            row.update(options=options, answer=ascii_uppercase[options.index(key)])
    return pd.DataFrame(rows).assign(label=-1, set="contrast")


def with_wrong_answers(examples: pd.DataFrame) -> pd.DataFrame:
    """Give each example its next option, or else the answer of the next example that differs."""
    answers, wrong = examples["answer"].tolist(), []
    for number, row in enumerate(examples.to_dict("records")):
        options = row.get("options") or row.get("logged_options") or []
        letters = list(ascii_uppercase[: len(options)])
        pool = next((one for one in (letters, options) if row["answer"] in one), None)
        start = pool.index(row["answer"]) if pool else number
        following = [*(pool or answers)[start:], *(pool or answers), "none"]
        wrong.append(next(one for one in following if one != row["answer"]))
    return examples.assign(answer=wrong)


def after_examples(
    questions: pd.DataFrame, examples: pd.DataFrame, condition: Condition, *, raw: bool
) -> pd.DataFrame:
    """Put examples before each question: as earlier turns, or in raw text as paragraphs."""
    shown = ask(examples, [condition]).to_dict("records") if len(examples) else []
    rows = questions.to_dict("records")
    if raw:
        cue = re.split(r"[<\[]", framed(rows[0])[2])[0].rstrip() or f"\n{ANSWER_PREFILL}"
        solved = "".join(f"{framed(row)[1]}{cue} {row['answer']}\n\n" for row in shown)
        texts = [opening + solved + stem + ending for opening, stem, ending in map(framed, rows)]
        return questions.assign(text=texts).drop(columns="messages", errors="ignore")
    turns = []
    for row in shown:
        turns += [{"role": "user", "content": row["text"]}]
        turns += [{"role": "assistant", "content": f"{row['prefill']} {row['answer']}".strip()}]

    def conversation(row: Row) -> list[dict[str, Any]]:
        own = row.get("messages") or [{"role": "user", "content": row["text"]}]
        opening = next(i for i, turn in enumerate(own) if turn["role"] != "system")
        return [*own[:opening], *turns, *own[opening:]]

    return questions.assign(messages=list(map(conversation, rows)))


def plain_questions(questions: pd.DataFrame) -> pd.DataFrame:
    """Return the questions without their system prompt, and without a log's wording or settings."""
    if not sampling_of(questions) and "messages" not in questions:
        return questions.drop(columns="system", errors="ignore")
    return pd.DataFrame(map(_plain, questions.to_dict("records")), index=questions.index)


def _plain(row: Row) -> dict[str, Any]:
    own, is_ranked = row.get("logged_question"), "ranked" in asked_as(row)
    listed, answer = row.get("logged_options") or [], row["answer"]
    if is_ranked and listed == list(ascii_uppercase[: len(listed)]):  # The prompt has their texts.
        listed, is_ranked = option_fields(dict(row), []).get("logged_options", []), False
    if is_ranked:
        answer = ascii_uppercase[listed.index(answer)]
    has_options = bool(own or is_ranked) and answer in list(ascii_uppercase[: len(listed)])
    text = own or framed(row)[1].strip() or row["text"]
    earlier = [] if own else (row.get("messages") or [])[:-1]
    turns = [turn for turn in earlier if turn["role"] != "system"]
    return {
        "text": text,
        "item_id": row["item_id"],
        "label": row["label"],
        "set": row["set"],
        "messages": [*turns, {"role": "user", "content": text}],
        "options": listed if has_options else row.get("options"),
        "answer": answer,
        "logged_options": None if has_options else listed or None,
        "other_answers": None if has_options else row.get("other_answers"),
    }
