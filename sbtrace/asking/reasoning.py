"""Recognise the marks with which models set their reasoning apart from their answer."""

import re

_NAME = r"(?:\w{1,12}[:_])?(?:think|thinking|thoughts?|reason|reasoning|scratchpad|analysis)"
_OPENS = [
    rf"<{_NAME}>",
    r"\[THINK\]",
    r"◁think▷",
    r"<\|(?:begin_of_thought|START_THINKING|inner_prefix)\|>",
    r"<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?",
    r"<\|channel>thought",
    # This and "assistantfinal" are what is left of harmony's headers without special tokens.
    r"\A(?-i:analysis(?=[A-Z0-9]))",
]
_CLOSES = [
    rf"</{_NAME}>",
    r"\[/THINK\]",
    r"◁/think▷",
    r"<\|(?:end_of_thought|END_THINKING|inner_suffix)\|>",
    r"<\|channel\|>final(?:[^\n]{0,40}?<\|message\|>)?",
    r"<channel\|>",
    r"assistantfinal",
    r"\[BEGIN FINAL RESPONSE\]",
]
OPENING = re.compile("|".join(_OPENS), re.IGNORECASE)
CLOSING = re.compile("|".join(_CLOSES), re.IGNORECASE)


def is_reasoning(text: str) -> bool:
    """Return whether the text ends inside a block of reasoning."""
    return bool(OPENING.search(CLOSING.split(text)[-1]))


def after_reasoning(reply: str) -> str:
    """Return what follows a reply's reasoning, or "" if the reasoning never ends.

    A closing mark is enough, because a chat template may have written the opening one.
    """
    return "" if is_reasoning(reply) else CLOSING.split(reply)[-1]
