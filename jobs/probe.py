"""`sbtrace probe`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import analysis
from analysis.options import ProbeOptions
from jobs.command import ReportingCommand
from store.options import REQUIRED, option


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeCommand(ReportingCommand, ProbeOptions):
    """Train a probe on stored activations, and test whether the wording explains it."""

    cube: Any = option(
        REQUIRED, "The stored activations, as `sbtrace extract` wrote them.", positional=True
    )

    def plan(self) -> Callable[[], Any]:
        return self._probe

    def _probe(self) -> Any:
        try:
            return analysis.probe(self.cube, **self.as_keywords(ProbeOptions))
        except analysis.Underpowered as finding:
            if self.save:  # What follows would need that file.
                raise
            return finding


if __name__ == "__main__":
    from jobs.cli import run

    run("probe")
