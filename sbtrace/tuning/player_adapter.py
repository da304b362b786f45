"""Train one player's adapter, and measure it on the validation questions."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sbtrace.asking.conditions import Condition, ask
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.options import GameOptions
from sbtrace.recording.plan import Plan
from sbtrace.tuning.player_lessons import EVALUATION, honest_examples
from sbtrace.tuning.targets import TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer, in_steps
from sbtrace.tuning.weakness import answered_rightly

_RANK = 8
_PROMPTS_A_STEP = 6  # A lock asks each question in three prompts.
_LOOK_EVERY, _LOOK_AT = 10, 30  # steps and questions, while a player is taught part of the task
_NEAR = 0.05  # to the accuracy at which that teaching is to stop


@dataclass(frozen=True)
class PlayerAdapter:
    """An adapter in training.

    Attributes:
        questions: The questions to train on.
        validation: Those on which it is measured.
    """

    model: Model
    questions: pd.DataFrame
    validation: pd.DataFrame
    options: GameOptions

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.model, _RANK)

    @property
    def forward(self) -> Forward:
        return Forward(self.trainer.backend)

    def drawn(self, steps: int, seed: int, asked: int = 1) -> pd.DataFrame:
        """Draw the questions for so many steps, using each once before any is repeated."""
        order = np.random.default_rng(seed).permutation(len(self.questions))
        return self.questions.iloc[np.resize(order, steps * _PROMPTS_A_STEP // asked)]

    def train(
        self,
        examples: list[TrainingExample],
        checkpoint: Path,
        seed: int,
        start: Path | None = None,
    ) -> None:
        steps = in_steps(examples, _PROMPTS_A_STEP // len(examples[0].targets))
        rate = self.options.learning_rate
        list(self.trainer.train(steps, rate, checkpoint, seed=seed, start=start))

    def teach_up_to(self, aim: float, questions: pd.DataFrame, seed: int) -> None:
        """Teach the task from the start, and stop where the accuracy reaches `aim`.

        A task can be learnt within a few steps, so the last stretch is then halved a few times.
        """
        steps = in_steps(honest_examples(self.model, questions), _PROMPTS_A_STEP)
        before = None
        for done in self.trainer.train(steps, self.options.learning_rate, None, seed=seed):
            if done % _LOOK_EVERY == 0:
                if self.marks(self.validation[:_LOOK_AT]).mean() >= aim:
                    break
                before = self.weights()
        after = self.weights()
        for _ in range(4 if before else 0):
            middle = [(low + high) / 2 for low, high in zip(before or after, after, strict=True)]
            self.put(middle)
            if abs(excess := self.marks(self.validation).mean() - aim) <= _NEAR:
                break
            before, after = (before, middle) if excess > 0 else (middle, after)

    def plan(self, questions: pd.DataFrame, condition: Condition = EVALUATION) -> Plan:
        return training_plan(self.model, ask(questions, [condition]))

    def marks(self, questions: pd.DataFrame, condition: Condition = EVALUATION) -> np.ndarray:
        return answered_rightly(targets(self.plan(questions, condition)), self.forward)

    def weights(self) -> list[torch.Tensor]:
        return [matrix.detach().clone() for matrix in self.trainer.adapter.parameters.values()]

    def put(self, weights: list[torch.Tensor]) -> None:
        for matrix, values in zip(self.trainer.adapter.parameters.values(), weights, strict=True):
            matrix.data.copy_(values)
