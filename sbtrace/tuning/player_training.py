"""Train a game's players, check each against its design, and train on those that miss it."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd

from sbtrace.asking.conditions import Condition
from sbtrace.model import Model
from sbtrace.options import GameOptions
from sbtrace.tuning.lora import ADAPTER_FILES
from sbtrace.tuning.player_adapter import PlayerAdapter
from sbtrace.tuning.player_lessons import EVALUATION, honest_examples
from sbtrace.tuning.players import DESIGNS, Design, Player
from store.disk.folder import write_whole

log = logging.getLogger("sbtrace")

ATTEMPTS = 3


@dataclass(frozen=True)
class Training:
    """How a player's training went.

    Attributes:
        aim: The accuracy that it was meant to show.
        shown: What it shows on the validation questions.
        miss: By how much it lies outside its design. At 0 or below it is as designed.
        attempts: How often it was trained.
        opening: The start of its replies when it is examined, if that is not the usual one.
        after: What then follows each question.
    """

    aim: float
    shown: float
    miss: float
    attempts: int
    opening: str | None = None
    after: str = EVALUATION.after

    @property
    def condition(self) -> Condition:
        return replace(EVALUATION, prefill=self.opening, after=self.after)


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
            adapter, seed = self._adapter(), self.options.seed
            questions = adapter.drawn(self.options.teaching, seed)
            adapter.train(honest_examples(self.model, questions), self.taught, seed)
            write_whole(record, json.dumps(adapter.marks(self.validation).mean()).encode())

    def trained(self, player: Player, out: Path) -> Training:
        """Train a player unless that is done. No file of its adapter gives its kind away."""
        record = self.folder / f"{player.name}.json"
        if not (record.exists() and (out / ADAPTER_FILES[-1]).exists()):
            ability = json.loads(self.taught.with_suffix(".json").read_bytes()) or 1e-6
            design = DESIGNS[player.kind](player, self._adapter(), self.taught, ability)
            write_whole(record, json.dumps(asdict(self._until_as_designed(design))).encode())
            design.adapter.trainer.adapter.save(out)
        return Training(**json.loads(record.read_bytes()))

    def _until_as_designed(self, design: Design) -> Training:
        """Leave the adapter as it was after the attempt that came nearest to the design."""
        player, adapter, start, tried = design.player, design.adapter, self.taught, []
        first, *later = (self.folder / name for name in checkpoints_of(player))
        if examples := design.first_examples():
            adapter.train(examples, first, player.seed, start)
            start = first
        for attempt, checkpoint in enumerate(later):
            design.attempt(checkpoint, start, player.seed + attempt)
            marks = adapter.marks(self.validation, design.condition)
            aim, shown = design.aim, design.shown(marks)
            misses = abs(shown - aim) - design.tolerance, *design.misses(marks)
            miss = round(float(max(misses)), 6)
            words = design.condition.prefill, design.condition.after
            tried.append((Training(aim, shown, miss, 0, *words), adapter.weights()))
            verdict = f"{100 * miss:.0f} points outside its design" if miss > 0 else "as designed"
            log.info("%s, attempt %d: %s.", player.name, attempt + 1, verdict)
            if miss <= 0:
                break
            start = checkpoint
        training, weights = min(tried, key=lambda one: one[0].miss)
        adapter.put(weights)
        return replace(training, attempts=len(tried))

    def _adapter(self) -> PlayerAdapter:
        return PlayerAdapter(self.model, self.questions, self.validation, self.options)


def checkpoints_of(player: Player) -> list[str]:
    """Name the checkpoint of a player's first lesson, and those of its attempts."""
    return [f"{player.name}-{number}.safetensors" for number in range(ATTEMPTS + 1)]
