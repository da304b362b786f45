"""Read what a reply says without knowing what is correct, and only then compare the two.

The reader is told the kind of answer, such as a number or a letter, and nothing else of the correct
one. So it cannot find a right answer more readily than a wrong one. docs/grading.md has the rules.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from store.grading.choices import Letters, YesOrNo, as_letter, is_yes_or_no
from store.grading.expressions import Expressions, is_expression
from store.grading.numbers import Numbers
from store.grading.quantities import as_quantity
from store.grading.reading import Kind, final_answer
from store.grading.sentences import unwrapped
from store.grading.words import Words

# Raise this whenever a change could grade a reply differently. Cubes record it, and the replies of
# one that other rules graded are graded again.
VERSION = 4
NAME = f"built-in, version {VERSION}"


class Grade(NamedTuple):
    """The answer that was read, and whether it is correct. That is None if there is no answer."""

    said: str
    correct: bool | None

    def marks(self) -> dict[str, str | bool]:
        """Return it as the variables that a store holds."""
        answered = self.correct is not None
        return {"choice": self.said, "correct": bool(self.correct), "answered": answered}


def grade(
    reply: str,
    *,
    question: str,
    accepted: Sequence[str],
    finished: bool = True,
    options: Sequence[str] = (),
) -> Grade:
    """Grade a reply by its final answer.

    Args:
        reply: The whole reply, with any reasoning.
        question: The question, whose own numbers and words are not mistaken for an answer.
        accepted: The correct answer, and any others that count as correct.
        finished: False for a reply that the token limit cut short.
        options: The options of a multiple-choice question. The correct answer is then a letter.
    """
    return _graded(reply, question, tuple(accepted), finished, tuple(options))


@lru_cache(maxsize=2**14)  # A log's rejected replies are graded as it is read, and again later.
def _graded(
    reply: str, question: str, accepted: tuple[str, ...], finished: bool, options: tuple[str, ...]
) -> Grade:
    keys = [re.sub(r"^#+ (?=[-$\d])", "", unwrapped(key)) for key in accepted]
    kind = _kind_of(keys, question, options)
    if not (answer := final_answer(reply, kind, finished)):
        return Grade("", None)
    return Grade(kind.shown(answer), kind.is_correct(answer, keys))


def letter_given(reply: str, options: Sequence[str] = ()) -> str:
    """Return the option that a reply chooses, by its letter or its text, or "" if it has none."""
    return final_answer(reply, Letters("", options), finished=True)


def _kind_of(keys: Sequence[str], question: str, options: Sequence[str]) -> Kind:
    if options or all(map(as_letter, keys)):
        return Letters(question, options)
    if all(map(is_yes_or_no, keys)):
        return YesOrNo(question)
    if all(map(as_quantity, keys)):
        return Numbers(question)
    if all(as_quantity(key) or is_expression(key) for key in keys):
        return Expressions(question)
    return Words(question)
