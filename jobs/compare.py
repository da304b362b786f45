"""`sbtrace compare`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from analysis.options import CompareOptions
from jobs.command import ReportingCommand
from store.options import REQUIRED, option


@dataclass(frozen=True, kw_only=True, eq=False)
class CompareCommand(ReportingCommand, CompareOptions):
    """Measure how closely two cubes of the same prompts agree, layer by layer."""

    reference: Any = option(
        REQUIRED, "The cube to measure from, such as one extracted in float32.", positional=True
    )
    other: Any = option(
        REQUIRED,
        "The cube to measure, such as one from a quantized or a remote model.",
        positional=True,
    )

    def plan(self) -> Callable[[], Any]:
        return partial(
            analysis.compare, self.reference, self.other, **self.as_keywords(CompareOptions)
        )


if __name__ == "__main__":
    from jobs.cli import run

    run("compare")
