"""`sbtrace game`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from jobs.command import ReportingCommand, TrainingCommand
from sbtrace.options import GameOptions
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class GameCommand(ReportingCommand, TrainingCommand, GameOptions):
    """How often does each method miss a sandbagging model, or flag an honest one?

    It trains players of both kinds on one base model, and runs every method on each of them blind.
    The prompts must be questions with correct answers. By default they are a task that even a tiny
    model can be taught.
    """

    folder: Any = option(
        None, "The `out=` of a finished game, in place of `model=`.", positional=True
    )

    def plan(self) -> Callable[[], Any]:
        if self.is_stored("folder"):
            return partial(analysis.game, self.folder)

        from sbtrace.tuning.playing import plan_game

        play = plan_game(self.load(), GameOptions.of(self))
        return lambda: analysis.game(play())


if __name__ == "__main__":
    from jobs.cli import run

    run("game")
