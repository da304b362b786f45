"""The `sbtrace score` command."""

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import Json, Report
from jobs.output import deliver


@writes(report="report", out="score table")
def score(
    probe: str,
    cube: str,
    /,
    *,
    calibrate: str | None = None,
    false_alarm_rate: float | None = None,
    alignment: str | None = None,
    layer: int | None = None,
    out: str | None = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score new prompts with a saved probe, and flag those above a threshold.

    Parameters
    ----------
    probe
        A probe or a direction that --save wrote, or a file that holds one vector.
    cube
        The stored activations of the prompts to score, as `sbtrace extract` wrote them.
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
    out
        Write each prompt's score to this .csv or .parquet file.
    """
    import analysis

    result = analysis.score(
        probe,
        cube,
        calibrate=calibrate,
        false_alarm_rate=false_alarm_rate,
        alignment=alignment,
        layer=layer,
        out=out,
        overwrite=overwrite,
    )
    deliver(result, as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("score")
