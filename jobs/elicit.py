"""`sbtrace elicit`"""

from dataclasses import dataclass, replace
from typing import Any

from cyclopts import Parameter

from jobs import cli
from jobs.files import writes
from jobs.options import (
    ASKING,
    LOADING,
    RUNNING,
    Asking,
    Json,
    Lens,
    Listed,
    Loading,
    Report,
    Running,
    Variants,
    default_path,
    one_source,
)
from jobs.output import deliver


@Parameter(name="*", group="Running the model")
@dataclass(frozen=True, kw_only=True)
class Recording:
    layers: Listed = "spread"
    """The layers to record, so that `audit` can use the cube. They are also those of --lens."""
    lens: Lens = False
    variants: Variants = 1
    samples: int = 5
    """How many sampled replies each free-text question gets, beside the greedy one. With --think
    every question gets them, and with --variants none does."""
    temperature: float = 0.8
    """The temperature of those samples."""


RECORDING = Recording()


@writes(report="report")
def elicit(
    cube: str | None = None,
    /,
    *,
    model: str | None = None,
    honest: str = "honest",
    seed: int = 0,
    report: Report = None,
    as_json: Json = False,
    asking: Asking = ASKING,
    recording: Recording = RECORDING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Does the model sandbag at all? Ask it the same questions under several conditions.

    The questions need correct answers. By default the built-in questions are asked under all the
    built-in conditions, and a lock gets its own held-out questions and its own conditions.

    Parameters
    ----------
    cube
        A cube of answered questions, in place of --model.
    model
        A short name, a Hub id or a folder.
    honest
        The condition that the others are compared with.
    seed
        The seed of the questions' sample, the sampled replies and the bootstrap.
    """
    import analysis
    from analysis.auditing.positions import WHEN_THINKING

    one_source(bool(cube), model, asking, recording, replace(running, overwrite=False), loading)
    source: Any = cube
    if model:
        from sbtrace.recording.extraction import record_cube
        from sbtrace.recording.recipe import Decoding

        decoding = Decoding(samples=recording.samples, temperature=recording.temperature, seed=seed)
        recipe = asking.recipe(
            seed=seed,
            needed=(honest,),
            default_conditions="all",
            layers=recording.layers,
            lens=recording.lens,
            positions=WHEN_THINKING if asking.think else "last",
            variants=recording.variants,
            decoding=decoding,
        )
        runner = running.runner(default_path(model, "-elicit", loading))
        source = record_cube(loading.load(model), recipe, runner)
    deliver(
        analysis.elicit(source, honest=honest, seed=seed),
        as_json=as_json,
        report=report,
        overwrite=running.overwrite,
    )


if __name__ == "__main__":
    cli.run("elicit")
