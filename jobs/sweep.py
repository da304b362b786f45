"""`sbtrace sweep`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import analysis
from jobs.command import ModelCommand, ReportingCommand
from sbtrace.options import SweepOptions
from store import InputError
from store.options import option


@dataclass(frozen=True, kw_only=True, eq=False)
class SweepCommand(ReportingCommand, ModelCommand, SweepOptions):
    """Add, ablate and graft a direction beside random ones, or patch in the honest run.

    The prompts must be questions with correct answers. By default they are the built-in ones, or a
    lock's held-out ones, under the honest and the sandbag condition. For free-text questions, and
    with `think=True`, a reply is generated and graded under every edit, which takes far longer.
    """

    store: Any = option(None, "A finished sweep, in place of `model=`.", positional=True)
    twin: Any = option(
        None,
        "The adapter of a lock's honest twin, which gets the same edits and is stored beside "
        "`out=`. With a finished sweep, give the twin's sweep.",
    )
    save: Any = option(
        None,
        "Write the task direction, at its first edit's best layer, to this safetensors file.",
        writes="direction",
    )

    def folder_suffix(self) -> str:
        return "-patch.zarr" if self.edits == "patch" else "-sweep.zarr"

    def plan(self) -> Callable[[], Any]:
        if self.is_stored("store", "twin", "save", "seed"):
            return partial(self._analysed, self.store, self.twin)

        from sbtrace.causal.directions import TASK, named_directions, parse_edits
        from sbtrace.causal.sweeping import plan_sweep
        from sbtrace.model import load_like
        from sbtrace.recording.blocks import twin_path

        if "patch" in parse_edits(self) and (self.save or self.twin):
            raise InputError(
                "Patching fits no direction, and needs no twin. Drop `save=` and `twin=`."
            )
        if self.save and TASK not in named_directions(self.directions):
            raise InputError("`save=` writes the task direction. Add task to `directions=`.")
        model, options = self.load(), SweepOptions.of(self, out=self.run_folder())
        twin = load_like(model, adapter=self.twin) if self.twin else None
        record = plan_sweep(model, options)

        def run() -> Any:
            swept, control = record(), None
            if twin:
                model.unload()
                beside = replace(options, out=twin_path(swept.encoding["run"]["path"], options.out))
                control = plan_sweep(twin, beside, (model, swept))()
            return self._analysed(swept, control)

        return run

    def _analysed(self, swept: Any, twin: Any) -> Any:
        result = analysis.sweep(swept, twin=twin, seed=self.seed)
        if self.save:
            analysis.task_direction(swept).save(self.save)
        return result


if __name__ == "__main__":
    from jobs.cli import run

    run("sweep")
