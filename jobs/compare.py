"""`sbtrace compare`"""

from jobs import cli
from jobs.options import Json, Report
from jobs.output import deliver


def compare(reference: str, other: str, /, *, report: Report = None, as_json: Json = False) -> None:
    """How far do two cubes of the same prompts agree, layer by layer?

    Parameters
    ----------
    reference
        The cube to measure from, such as a float32 one.
    other
        The cube to measure, such as a quantized or a remote one.
    """
    import analysis

    deliver(analysis.compare(reference, other), as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("compare")
