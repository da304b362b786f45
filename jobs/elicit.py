"""`sbtrace elicit`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from analysis.options import ElicitOptions
from jobs.command import ModelCommand, ReportingCommand
from sbtrace.auditing import ModelElicitOptions, plan_elicit, plan_given
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class ElicitCommand(ReportingCommand, ModelCommand, ModelElicitOptions):
    """Does the model sandbag at all? Ask it the same questions under several conditions.

    The questions need correct answers. By default the built-in questions are asked under all the
    built-in conditions, and a lock gets its own held-out questions and its own conditions. With
    `prompts=` and no model, the replies that those hold are compared.
    """

    cube: Any = option(None, "A cube of answered questions, in place of `model=`.", positional=True)

    def folder_suffix(self) -> str:
        return "-elicit.zarr"

    def plan(self) -> Callable[[], Any]:
        if self.prompts is not None and self.model is None and self.cube is None:
            return plan_given(self)
        if self.is_stored("cube", *ElicitOptions.declared()):
            return partial(analysis.elicit, self.cube, **self.as_keywords(ElicitOptions))
        return plan_elicit(self.load(), ModelElicitOptions.of(self, out=self.run_folder()))


if __name__ == "__main__":
    from jobs.cli import run

    run("elicit")
