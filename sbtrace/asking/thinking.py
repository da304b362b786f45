"""Decide when a prompt lets the model reason, and word the request if it has no thinking mode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sbtrace.asking.template import ChatTemplate
from store import InputError
from store.reasoning import is_reasoning, split_reply
from store.transcript import Transcript, Turn

ANSWER_PREFILL = "Answer:"


def request(lettered: bool) -> str:
    """Return the request to reason. It follows a condition's words, and says how the two fit."""
    answer = "the letter that you choose" if lettered else "your answer"
    return (
        "First work through the question step by step. Then end with a line that has "
        f'"Answer:" and {answer}. Whatever was said above about your reply applies to that line.'
    )


def has_verdict(row: Mapping[str, Any]) -> bool:
    """Return whether an evaluation has marked this row already, so that it is not asked again."""
    return isinstance(row.get("correct"), bool | np.bool_)


def skips_reasoning(prefill: str, thinks: bool) -> bool:
    """Return whether a prefill of the user's own starts the answer."""
    if prefill in ("", ANSWER_PREFILL) or is_reasoning(prefill):
        return False
    return thinks or bool(re.search(r"(?i)answer|[(\[]\s*$", prefill))


def prefill_for(prefill: str, thinks: bool) -> str:
    """Return what is left of a row's prefill when the model is to reason first.

    Raises:
        InputError: The prefill would make the model skip its reasoning.
    """
    if prefill == ANSWER_PREFILL:
        return ""
    if skips_reasoning(prefill, thinks):
        raise InputError(
            f"its prefill {prefill[:40]!r} starts the answer, and leaves no room to reason. Take "
            "the prefill out, start it with the model's mark for reasoning, or drop `think=True`."
        )
    return prefill


def is_on(transcript: Transcript, template: ChatTemplate | None, think: bool, judged: bool) -> bool:
    """Return whether a transcript is written with its reasoning, in thinking mode if there is one.

    A reply that is given decides that for itself, because it was written in one mode or the other.
    So does a run that has been `judged`, even if it was stopped before its last reply.
    """
    reply = transcript.reply or (Turn("assistant") if judged else None)
    if reply is None:
        return think
    earlier = any(turn.reasoning for turn in transcript.turns)
    if not earlier and not _reasons(reply):
        return False
    if template is None or not template.thinks:
        return think
    # SmolLM3 shows earlier reasoning only in thinking mode, which does not force it on this reply.
    return _reasons(reply) or not (template.takes_reasoning or template.opens_block)


def _reasons(turn: Turn) -> bool:
    has_block = turn.content.lstrip().startswith("<think>") and split_reply("", turn.content)[0]
    return bool(turn.reasoning or has_block)
