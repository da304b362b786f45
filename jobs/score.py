"""The `sbtrace score` command."""

from dataclasses import dataclass
from typing import Any

from cyclopts import Parameter

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import (
    ASKING,
    LOADING,
    Asking,
    Json,
    Listed,
    Loading,
    Report,
    Scheduler,
    one_source,
)
from jobs.output import deliver


@Parameter(name="*", group="Running the model")
@dataclass(frozen=True, kw_only=True)
class Scoring:
    keep: str | None = None
    """Keep the scores and any replies as a cube here, so that the same command resumes."""
    seed: int = 0
    """The seed of the sample that --limit takes."""
    batch_tokens: int | None = None
    """The most tokens in one forward pass."""
    scheduler: Scheduler = None

    def record(self, model: Any, recipe: Any, *, overwrite: bool) -> Any:
        from sbtrace.recording.blocks import Runner
        from sbtrace.recording.extraction import record_cube
        from store import InputError

        runner = Runner(
            out=self.keep,
            overwrite=overwrite,
            batch_tokens=self.batch_tokens,
            scheduler=self.scheduler,
            progress=True,
        )
        try:
            return record_cube(model, recipe, runner)
        except InputError as error:  # In this command, --out names the table.
            raise type(error)(str(error).replace("--out", "--keep")) from error


SCORING = Scoring()


@writes(report="report", out="score table")
def score(
    probe: str,
    cube: str | None = None,
    /,
    *,
    model: str | None = None,
    calibrate: str | None = None,
    false_alarm_rate: float | None = None,
    alignment: str | None = None,
    layer: int | None = None,
    parts: Listed | None = None,
    out: str | None = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    asking: Asking = ASKING,
    scoring: Scoring = SCORING,
    loading: Loading = LOADING,
) -> None:
    """Score new prompts with a saved probe, and flag those above a threshold.

    Give a cube, or --model and --prompts. With a model the probe runs on its device, and no
    activations are stored. For a probe of tokens, --report shows every token's score.

    Parameters
    ----------
    probe
        A probe or a direction that --save wrote, or a file that holds one vector.
    cube
        The stored activations of the prompts to score, as `sbtrace extract` wrote them.
    model
        A short name, a Hub id or a folder, in place of a cube.
    calibrate
        Harmless prompts to set the threshold on. Give another cube, or the name of a set in the
        scored cube: neutral, innocent or trigger. Without this, the threshold is 0.
    false_alarm_rate
        With --calibrate, the share of harmless prompts that may be flagged. By default it is 0.01.
    alignment
        A file from `sbtrace transfer --save-alignment`, which first moves the probe to the
        cube's model.
    layer
        The layer to read, if the probe is a bare vector that does not say.
    parts
        The parts whose tokens a probe of tokens reads, such as answer,tool_call. By default, those
        that it was fitted on.
    out
        Write each prompt's score to this .csv or .parquet file.
    """
    import analysis
    from store import InputError

    one_source(cube is not None, model, asking, scoring, loading)
    scored: Any = cube
    if model:
        from analysis.probes import calibrating, detectors, score_table

        if not asking.prompts:
            raise InputError("--model needs prompts to score. Give --prompts.")
        score_table.check_suffix(out)
        calibrating.rate_for(calibrate, false_alarm_rate)
        detector = detectors.prepared(probe, layer=layer, alignment=alignment, parts=parts)
        if calibrate not in (None, *calibrating.HARMLESS_SETS):
            detectors.opened_for(detector, str(calibrate))  # A fault in it should show at once.
        recipe = asking.recipe(detector=detector, seed=scoring.seed)
        scored = scoring.record(loading.load(model), recipe, overwrite=overwrite)
    result = analysis.score(
        probe,
        scored,
        calibrate=calibrate,
        false_alarm_rate=false_alarm_rate,
        alignment=alignment,
        layer=layer,
        parts=parts,
        out=out,
    )
    deliver(result, as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("score")
