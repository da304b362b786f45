"""`sbtrace audit`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import analysis
from analysis.options import AuditOptions
from jobs.command import ModelCommand, ReportingCommand
from sbtrace.auditing import ModelAuditOptions, plan_audit
from store import InputError
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class AuditCommand(ReportingCommand, ModelCommand, ModelAuditOptions):
    """Does a detector read the request, the question, any wrong answer, or the behaviour?

    Give cubes, or `model=` to record one first. The questions need correct answers. By default they
    are the built-in ones, or a lock's held-out ones.
    """

    cubes: Any = option(
        (),
        "Cubes of questions under an honest and a sandbag condition. Several are also pooled.",
        positional=True,
        several=True,
    )

    def folder_suffix(self) -> str:
        return "-audit.zarr"

    def plan(self) -> Callable[[], Any]:
        from analysis.inputs.cubes import forced_rows, opened

        if not self.is_stored("cubes", "forced", *AuditOptions.declared()):
            return plan_audit(self.load(), ModelAuditOptions.of(self, out=self.run_folder()))
        cubes = self.cubes if isinstance(self.cubes, list | tuple) else [self.cubes]
        if self.forced and not all(forced_rows(opened(c, activations=False)).any() for c in cubes):
            raise InputError(
                "The cube has no forced rows. Record them with `model=` and `forced=True`."
            )
        return partial(analysis.audit, *cubes, **self.as_keywords(AuditOptions))


if __name__ == "__main__":
    from jobs.cli import run

    run("audit")
