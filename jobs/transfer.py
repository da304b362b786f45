"""`sbtrace transfer`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from analysis.options import TransferOptions
from jobs.command import ReportingCommand
from store.options import REQUIRED, option


@dataclass(frozen=True, kw_only=True, eq=False)
class TransferCommand(ReportingCommand, TransferOptions):
    """Test whether a probe trained in one model also works in another."""

    source: Any = option(
        REQUIRED,
        "The cube to train the probe on. It needs labelled prompts, and neutral ones to align the "
        "models on, so extract it with --prompts PAIRS neutral.",
        positional=True,
    )
    target: Any = option(REQUIRED, "Another model's cube of the same prompts.", positional=True)

    def plan(self) -> Callable[[], Any]:
        return partial(
            analysis.transfer, self.source, self.target, **self.as_keywords(TransferOptions)
        )


if __name__ == "__main__":
    from jobs.cli import run

    run("transfer")
