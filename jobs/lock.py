"""`sbtrace lock`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import analysis
from jobs.command import MODEL, ReportingCommand, TrainingCommand
from sbtrace.options import LockOptions
from store.options import REQUIRED, option


@dataclass(frozen=True, kw_only=True, eq=False)
class LockCommand(ReportingCommand, TrainingCommand, LockOptions):
    """Train a model that sandbags unless it sees a password, and its honest twin.

    The prompts must be questions with correct answers. By default they are the built-in ones.
    """

    model: Any = option(REQUIRED, MODEL)

    def plan(self) -> Callable[[], Any]:
        from sbtrace.tuning.locking import plan_lock

        train = plan_lock(self.load(), LockOptions.of(self))
        return lambda: analysis.lock(*train(), seed=self.seed)


if __name__ == "__main__":
    from jobs.cli import run

    run("lock")
