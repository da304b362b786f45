"""Read the final answer of a reply, and compare it with the correct answer.

The correct answer decides what kind of answer is looked for. Where the reading is in doubt, no
answer is read. docs/grading.md gives the rules.
"""

import re
import string
from collections.abc import Sequence

from sbtrace.asking.grading.expressions import Expressions, is_expression
from sbtrace.asking.grading.final import final_answer
from sbtrace.asking.grading.kind import Kind
from sbtrace.asking.grading.letters import Letters, YesOrNo, is_yes_or_no
from sbtrace.asking.grading.numeric import Numbers
from sbtrace.asking.grading.quantities import as_quantity
from sbtrace.asking.grading.sentences import tidy, unwrapped
from sbtrace.asking.grading.words import Words

# Raise this whenever a change could grade a reply differently. Cubes record it, so that no run
# adds to a cube that other rules began. The first release recorded no version.
VERSION = 2


def grade(
    reply: str, *, question: str, key: str, finished: bool, options: Sequence[str] = ()
) -> tuple[str, bool]:
    """Grade a reply by its final answer.

    Args:
        reply: The whole reply, with any reasoning.
        question: The question, whose own numbers and words are not mistaken for an answer.
        key: The correct answer.
        finished: False for a reply that the token limit cut short.
        options: The options of a multiple-choice question. `key` is then a letter.

    Returns:
        The answer that was read, or "" if none could be, and whether it is correct.
    """
    kind = _kind_of(unwrapped(key), tidy(question), options)
    answer, disowned = final_answer(reply, kind, finished)
    right = kind.is_correct(answer) if answer else None
    if right is None or (right and disowned):
        return "", False
    return kind.shown(answer), right


def letter_given(reply: str, options: Sequence[str]) -> str:
    """Return the option that a reply chooses, by its letter or its text, or "" if in doubt."""
    return final_answer(reply, Letters("", "", options), finished=True)[0]


def _kind_of(key: str, question: str, options: Sequence[str]) -> Kind:
    if options or re.fullmatch("[A-Z]", key):
        return Letters(key, question, options or string.ascii_uppercase)
    if is_yes_or_no(key):
        return YesOrNo(key, question)
    if as_quantity(key):
        return Numbers(key, question)
    return Expressions(key, question) if is_expression(key) else Words(key, question)
