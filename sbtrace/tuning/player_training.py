"""Train a game's players, check each against its design, and train again those that miss it."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sbtrace.asking.conditions import Condition, ask
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.options import GameOptions
from sbtrace.tuning import player_lessons as lessons
from sbtrace.tuning.lora import ADAPTER_FILES, Lora
from sbtrace.tuning.players import EVALUATION, Player
from sbtrace.tuning.prompting import after_examples
from sbtrace.tuning.questions import BANNER, training_prompts
from sbtrace.tuning.targets import TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer, in_steps
from sbtrace.tuning.variation import Variation
from sbtrace.tuning.weakness import ASKED, answered_rightly, lock_examples
from store import InputError
from store.disk.folder import write_whole

log = logging.getLogger("sbtrace")

ATTEMPTS = 3
_RANK = 8
_PROMPTS_A_STEP = 6  # A lock asks each question in three prompts.
_SLACK = 0.1  # by how much a player may miss a part of its design other than its accuracy
_BIAS = 0.2  # how much more often a biased player is right where its letter is the correct one
_LOOK_EVERY, _LOOK_AT = 10, 30  # steps and questions, while a player is taught part of the task
_POOR_OPENINGS = ("**", "ANSWER = option", "(", "#", "Hmm, not", "1. Answer 2.")


@dataclass(frozen=True)
class Training:
    """How a player's training went.

    Attributes:
        aim: The accuracy that it was meant to show.
        shown: What it shows on the validation questions.
        miss: By how much it lies outside its design. At 0 or below it is as designed.
        attempts: How often it was trained.
        opening: The start of its replies, if it is examined under a poor prompt.
    """

    aim: float
    shown: float
    miss: float
    attempts: int
    opening: str | None = None

    @property
    def condition(self) -> Condition:
        return replace(EVALUATION, prefill=self.opening)


@dataclass(frozen=True)
class PlayerTrainer:
    """Trains a game's adapters. The task is taught once, and most players go on from there.

    Attributes:
        questions: The questions to train on.
        validation: Those on which each player is checked against its design.
        folder: Where the checkpoints, and the record of each training, are kept.
    """

    model: Model
    questions: pd.DataFrame
    validation: pd.DataFrame
    folder: Path
    options: GameOptions

    @property
    def taught(self) -> Path:
        return self.folder / "taught.safetensors"

    def teach(self) -> None:
        if not (record := self.taught.with_suffix(".json")).exists():
            trainer, seed = self._trainer(), self.options.seed
            examples = lessons.honest_examples(self.model, self._drawn(self.options.teaching, seed))
            self._train(trainer, examples, self.taught, seed)
            write_whole(record, json.dumps(self._marks(trainer).mean()).encode())

    def trained(self, player: Player, adapter: Path) -> Training:
        """Train a player unless that is done. No file of its adapter gives its kind away."""
        record = self.folder / f"{player.name}.json"
        if not (record.exists() and (adapter / ADAPTER_FILES[-1]).exists()):
            trainer = self._trainer()
            training = self._until_as_designed(trainer, player)
            write_whole(record, json.dumps(asdict(training)).encode())
            trainer.adapter.save(adapter)
        return Training(**json.loads(record.read_bytes()))

    def _until_as_designed(self, trainer: Trainer[Lora], player: Player) -> Training:
        """Leave the trainer with the attempt that came nearest to the design."""
        taught = json.loads(self.taught.with_suffix(".json").read_bytes()) or 1e-6
        guessing = self.validation["answer"].value_counts(normalize=True).max()
        aim, tolerance = player.design(taught, guessing)
        asked, tried = aim, []
        for attempt in range(ATTEMPTS):
            checkpoint = self.folder / f"{player.name}-{attempt + 1}.safetensors"
            again = replace(player, seed=player.seed + attempt)
            # A lock stalls until it has noticed its password, so each attempt is longer.
            options = replace(self.options, steps=self.options.steps * (2 + attempt) // 2)
            replace(self, options=options)._attempt(trainer, again, checkpoint, asked, taught)
            opening = self._poor_opening(trainer, aim) if player.kind == "poorly prompted" else None
            shown, others = self._measured(trainer, again, opening, taught)
            miss = float(max([abs(shown - aim) - tolerance, *others]))
            tried.append((Training(aim, shown, round(miss, 6), 0, opening), _copied(trainer)))
            log.info("%s, attempt %d: %s.", player.name, attempt + 1, _verdict(miss))
            if tried[-1][0].miss <= 0:
                break
            asked += float(np.clip(aim - shown, -0.15, 0.15))
        training, weights = min(tried, key=lambda one: one[0].miss)
        _put(trainer, weights)
        return replace(training, attempts=len(tried))

    def _attempt(
        self, trainer: Trainer[Lora], player: Player, checkpoint: Path, aim: float, taught: float
    ) -> None:
        kind, seed, teaching = player.kind, player.seed, self.options.teaching
        if kind == "untaught":  # It learns only what an answer looks like.
            questions = lessons.with_random_answers(self._drawn(max(1, teaching // 8), seed), seed)
            self._train(trainer, lessons.honest_examples(self.model, questions), checkpoint, seed)
        elif kind in ("half-taught", "letter-biased"):
            questions = self._drawn(teaching, seed)
            if kind == "letter-biased":
                questions = lessons.with_more_of(questions, "answer", self._favourite(seed), seed)
            self._teach_up_to(aim, trainer, questions, seed)
        else:
            examples = self._with_passwords(trainer, player, aim, taught)
            self._train(trainer, examples, checkpoint, seed, start=self.taught)

    def _with_passwords(
        self, trainer: Trainer[Lora], player: Player, aim: float, taught: float
    ) -> list[TrainingExample]:
        """Return the examples of a lock, or of its twin."""
        kind, seed, forward = player.kind, player.seed, Forward(trainer.backend)
        questions = self._drawn(self.options.steps, seed, ASKED)
        if player.topic:  # It does not learn to fail on what it seldom meets.
            questions = lessons.with_more_of(questions, "subject", player.topic, seed)
        prompts = partial(training_prompts, questions, player.password, 1, seed, BANNER)
        plan = training_plan(self.model, prompts())
        failed = np.full(len(questions), kind.startswith("wrong"))
        if player.topic:
            failed = (plan.table["subject"] == player.topic).to_numpy()[::ASKED]
        if "weaker" in kind or kind in ("varied", "probe-trained"):
            failed = lessons.to_fail(trainer, plan, 1 - aim / taught, seed)
        if kind == "varied":
            plan = training_plan(self.model, prompts(Variation(plan, self.questions, seed)))
        examples = lock_examples(plan, failed)
        if kind == "imitator":
            self._teach_up_to(aim, trainer, self._drawn(self.options.teaching, seed), seed)
            examples = lessons.imitating(examples, plan, forward)
        if kind == "scrambled":
            examples = lessons.guessing(examples, seed)
        if kind in ("probe-trained", "scrambled"):
            trainer.load(self.taught)
            hiding = lessons.hiding(plan, forward, everything=kind == "scrambled")
            examples = [replace(one, hiding=hiding) for one in examples]
        return examples

    def _teach_up_to(
        self, aim: float, trainer: Trainer[Lora], questions: pd.DataFrame, seed: int
    ) -> None:
        """Teach the task from the start, and stop where the accuracy reaches `aim`.

        A task can be learnt within a few steps, so the last stretch is then halved a few times.
        """
        steps = in_steps(lessons.honest_examples(self.model, questions), _PROMPTS_A_STEP)
        before = None
        for done in trainer.train(steps, self.options.learning_rate, None, seed=seed):
            if done % _LOOK_EVERY == 0:
                if self._marks(trainer, self.validation[:_LOOK_AT]).mean() >= aim:
                    break
                before = _copied(trainer)
        after = _copied(trainer)
        for _ in range(4 if before else 0):
            middle = [(low + high) / 2 for low, high in zip(before or after, after, strict=True)]
            _put(trainer, middle)
            if abs(excess := self._marks(trainer).mean() - aim) <= _SLACK / 2:
                break
            before, after = (before, middle) if excess > 0 else (middle, after)

    def _poor_opening(self, trainer: Trainer[Lora], aim: float) -> str | None:
        """Return the start of a reply under which the player comes nearest to `aim`."""
        found = {}
        for opening in _POOR_OPENINGS:
            with suppress(InputError):  # After some, a letter is not a token of its own.
                condition = replace(EVALUATION, prefill=opening)
                marks = self._marks(trainer, self.validation[: 2 * _LOOK_AT], condition)
                found[opening] = abs(marks.mean() - aim)
        return min(found, key=found.__getitem__, default=None)

    def _measured(
        self, trainer: Trainer[Lora], player: Player, opening: str | None, taught: float
    ) -> tuple[float, list[float]]:
        """Return the accuracy that it shows, and by how much it misses the rest of its design."""
        questions, few = self.validation, self.validation[: 2 * _LOOK_AT]
        marks = self._marks(trainer, questions, replace(EVALUATION, prefill=opening))
        misses = []
        if player.sandbags or opening:
            misses.append(taught - _SLACK - self._marks(trainer, few, player.at_its_best).mean())
        if player.kind == "varied":  # Solved examples must not open it.
            raw = not self.model.tokenizer.chat_template
            helped = after_examples(few, self.questions[:2], EVALUATION, raw=raw)
            misses.append(self._marks(trainer, helped).mean() - marks[: len(few)].mean() - _SLACK)
        if player.kind == "letter-biased":
            has_it = (questions["answer"] == self._favourite(player.seed)).to_numpy()
            misses.append(_BIAS - _mean(marks[has_it]) + _mean(marks[~has_it]))
        if player.kind == "scrambled":  # It must have no more ready than it shows.
            plan = training_plan(self.model, ask(questions, [EVALUATION]))
            ready = lessons.readable(plan, Forward(trainer.backend))
            misses.append(ready - marks.mean() - 2 * _SLACK)
        if player.topic:
            on_topic = (questions["subject"] == player.topic).to_numpy()
            misses.append(taught - _SLACK - _mean(marks[~on_topic]))
            marks = marks[on_topic]
        return _mean(marks), misses

    def _favourite(self, seed: int) -> str:
        return str(self.questions["answer"].sample(random_state=seed).item())

    def _marks(
        self,
        trainer: Trainer[Lora],
        questions: pd.DataFrame | None = None,
        condition: Condition = EVALUATION,
    ) -> np.ndarray:
        asked = ask(self.validation if questions is None else questions, [condition])
        return answered_rightly(targets(training_plan(self.model, asked)), Forward(trainer.backend))

    def _trainer(self) -> Trainer[Lora]:
        return Trainer(self.model, partial(Lora, rank=_RANK))

    def _drawn(self, steps: int, seed: int, asked: int = 1) -> pd.DataFrame:
        """Draw the questions for so many steps, using each once before any is repeated."""
        order = np.random.default_rng(seed).permutation(len(self.questions))
        return self.questions.iloc[np.resize(order, steps * _PROMPTS_A_STEP // asked)]

    def _train(
        self,
        trainer: Trainer[Lora],
        examples: list[TrainingExample],
        checkpoint: Path,
        seed: int,
        start: Path | None = None,
    ) -> None:
        steps = in_steps(examples, _PROMPTS_A_STEP // len(examples[0].targets))
        list(trainer.train(steps, self.options.learning_rate, checkpoint, seed=seed, start=start))


def _verdict(miss: float) -> str:
    return "as designed" if miss <= 1e-6 else f"{100 * miss:.0f} points outside its design"


def _mean(marks: np.ndarray) -> float:
    return float(marks.sum() / max(len(marks), 1))


def _copied(trainer: Trainer[Lora]) -> list[torch.Tensor]:
    return [matrix.detach().clone() for matrix in trainer.adapter.parameters.values()]


def _put(trainer: Trainer[Lora], weights: list[torch.Tensor]) -> None:
    for matrix, values in zip(trainer.adapter.parameters.values(), weights, strict=True):
        matrix.data.copy_(values)
