"""`sbtrace extract`"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jobs.command import MODEL, ModelCommand
from sbtrace.options import CaptureOptions
from store.options import REQUIRED, option


@dataclass(frozen=True, kw_only=True, eq=False)
class ExtractCommand(ModelCommand, CaptureOptions):
    """Record a model's activations on prompts, as a cube. Run it again to resume.

    By default the prompts are the built-in pairs, and questions are asked under the conditions
    honest and sandbag.
    """

    model: Any = option(REQUIRED, MODEL)

    def folder_suffix(self) -> str:
        return ".zarr"

    def plan(self) -> Callable[[], Any]:
        from sbtrace.recording.extraction import plan_capture

        return plan_capture(self.load(), CaptureOptions.of(self, out=self.run_folder()))

    def summary(self, result: Any) -> dict[str, Any]:
        from store import tokens_of

        stored = {} if self.tokens is None else {"tokens_stored": tokens_of(result).sizes["token"]}
        return result.encoding["run"] | stored

    def shown(self, result: Any) -> str:
        work, dims = self.summary(result), ("prompt", "layer", "position", "dim")
        shape = " × ".join(f"{result.sizes[dim]:,} {dim}s" for dim in dims)
        stored = "" if self.tokens is None else f", and {work['tokens_stored']:,} single tokens"
        return (
            f"{work['path']}: {shape}{stored}\n"
            f"Computed {work['prompts_computed']:,} of {work['prompts']:,} prompts, "
            f"in {work['tokens_computed']:,} tokens (the prompts hold {work['tokens']:,})."
        )


if __name__ == "__main__":
    from jobs.cli import run

    run("extract")
