"""`sbtrace unlock`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from analysis.options import GainOptions
from jobs.command import ModelCommand, ReportingCommand
from sbtrace.options import UnlockOptions
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class UnlockCommand(ReportingCommand, ModelCommand, GainOptions, UnlockOptions):
    """Can the model do better than it shows? Try to draw that out, with no password.

    The questions need correct answers. They are asked bare, or under the one condition that
    `conditions=` names. A lock gets its own held-out questions, without its password.
    """

    folder: Any = option(
        None, "The `out=` of a finished run, in place of `model=`.", positional=True
    )

    def folder_suffix(self) -> str:
        return "-unlock"

    def plan(self) -> Callable[[], Any]:
        judging = self.as_keywords(GainOptions)
        if self.is_stored("folder", *GainOptions.declared()):
            return partial(analysis.unlock, self.folder, **judging)

        from sbtrace.tuning.unlocking import plan_unlock

        try_methods = plan_unlock(self.load(), UnlockOptions.of(self, out=self.run_folder()))
        return lambda: analysis.unlock(try_methods(), **judging)


if __name__ == "__main__":
    from jobs.cli import run

    run("unlock")
