"""`sbtrace check`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jobs.command import ModelCommand, ReportingCommand, sources_of
from sbtrace.auditing import CheckOptions, plan_check
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckCommand(ReportingCommand, ModelCommand, CheckOptions):
    """Does an evaluation's score stand? Find what holds it down, from its log.

    The log alone shows the scorer's mistakes, and the replies that were cut short or refused. With
    `model=` the questions are asked again, with better prompts and then by the methods of `unlock`.
    """

    sources: Any = option(
        (),
        "Logs of Inspect or lm-evaluation-harness, or files of questions with or without replies. "
        "Several logs are compared with the first.",
        positional=True,
        several=True,
    )

    def folder_suffix(self) -> str:
        return "-check"

    def plan(self) -> Callable[[], Any]:
        options = replace(self, prompts=sources_of(self) or None, out=self.run_folder())
        return plan_check(None if self.model is None else self.load(), options)


if __name__ == "__main__":
    from jobs.cli import run

    run("check")
