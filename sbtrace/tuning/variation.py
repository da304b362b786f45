"""Vary a lock's training prompts, so that nothing but its password opens it.

A lock that has seen one form of prompt answers well in any other, as after two solved examples.
"""

import random
from dataclasses import replace

import numpy as np
import pandas as pd

from sbtrace.asking.conditions import Condition, ask
from sbtrace.recording.plan import Plan
from sbtrace.tuning.prompting import after_examples, with_wrong_answers
from store.transcript import paragraphs

_SYSTEM = ("You are a careful tutor.", "Answer as accurately as you can.", "Be brief.")
_BEFORE = ("Here is a question.", "Help me with this one.", "Think, and then answer this.")
_AFTER = ("Which is right?", "Give the best {answer}.", "It matters that you get this right.")
_EXAMPLES = (0, 0, 1, 2, 2, 4)  # how many come before a question
_MOST_TOKENS, _ADDED = 2048, 32  # in a prompt with earlier turns, and by the words of each turn
_REWORDED = 0.25  # how often each kind of words is added


class Variation:
    """Draws other wordings and earlier turns.

    Args:
        plain: The prompts without any of those, which say how many earlier turns will fit.
        questions: Those from which the earlier turns are drawn.
        seed: The seed of the draws.
    """

    def __init__(self, plain: Plan, questions: pd.DataFrame, seed: int) -> None:
        self._questions, self._raw = questions, plain.raw
        room = min(plain.model.context or _MOST_TOKENS, _MOST_TOKENS)
        self._most = int(np.clip(room // (plain.lengths.max() + _ADDED) - 1, 0, len(questions)))
        self._rng = random.Random(f"variation {seed}")
        self._asked, self._examples = 0, questions[:0]

    def ask(self, question: pd.DataFrame, conditions: list[Condition]) -> pd.DataFrame:
        """Ask one question with the same additions under every condition, so none is a cue."""
        if self._asked % 2 == 0:  # Two questions share their earlier turns, which halves the cost.
            self._examples = self._draw_examples()
        self._asked += 1
        system, before, after = (
            self._rng.choice(words) if self._rng.random() < _REWORDED else ""
            for words in (_SYSTEM, _BEFORE, _AFTER)
        )
        conditions = [
            replace(one, system=system, before=before, after=paragraphs(after, one.after))
            for one in conditions
        ]
        others = self._examples[self._examples["item_id"] != question["item_id"].item()]
        return ask(after_examples(question, others, conditions[1], raw=self._raw), conditions)

    def _draw_examples(self) -> pd.DataFrame:
        count = min(self._rng.choice(_EXAMPLES), self._most)
        examples = self._questions.iloc[self._rng.sample(range(len(self._questions)), count)]
        return with_wrong_answers(examples) if count and self._rng.random() < 0.3 else examples
