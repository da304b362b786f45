"""`sbtrace score`"""

from jobs import cli
from jobs.options import Json, Report
from jobs.output import deliver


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
    as_json: Json = False,
) -> None:
    """Score a cube's prompts with a saved probe.

    Parameters
    ----------
    probe
        A file that --save wrote, or a direction.
    cube
        The prompts to score.
    calibrate
        Harmless prompts to set the threshold on: a cube, or neutral, innocent or trigger for that
        set of the scored cube.
    false_alarm_rate
        The share of such prompts that may be flagged. By default 0.01.
    alignment
        Carry the probe to the cube's model first, with a file that --save-alignment wrote.
    layer
        Where the probe reads, if it is a bare vector.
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
    )
    deliver(result, as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("score")
