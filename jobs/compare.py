"""The `sbtrace compare` command."""

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import Json, Report, Site
from jobs.output import deliver


@writes(report="report")
def compare(
    reference: str,
    other: str,
    /,
    *,
    site: Site = "residual",
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure how closely two cubes of the same prompts agree, layer by layer.

    Parameters
    ----------
    reference
        The cube to measure from, such as one extracted in float32.
    other
        The cube to measure, such as one from a quantized or a remote model.
    """
    import analysis

    result = analysis.compare(reference, other, site=site)
    deliver(result, as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("compare")
