"""`sbtrace run`"""

from typing import Annotated

from cyclopts import Parameter

from jobs import cli
from jobs.options import Json
from jobs.output import print_json, printable


def run(
    study: str,
    /,
    *,
    out: str | None = None,
    values: Annotated[list[str] | None, Parameter(name="--set", json_list=False)] = None,
    check: bool = False,
    as_json: Json = False,
) -> None:
    """Run the steps of a study on each of its models. Run it again to resume.

    Finished steps are skipped, and one page links the reports and compares the models. The exit
    status is 1 if a step failed.

    Parameters
    ----------
    study
        A TOML file of models and steps (see docs/run.md).
    out
        The folder for everything that the study writes. By default under out/, named after the
        file.
    values
        NAME=VALUE, in place of one of the file's values. Repeat a name to give it a list.
    check
        Only check the file, and say which steps would run. Nothing is written.
    """
    from jobs.study import run_study
    from store import InputError

    given: dict[str, list[str]] = {}
    for pair in values or ():
        name, _, value = pair.partition("=")
        if not value:
            raise InputError(f"--set takes NAME=VALUE, and it is {pair!r}.")
        given.setdefault(name, []).append(value)
    summary = run_study(study, out=out, values=given, check=check)
    if as_json:
        print_json(summary)
    else:
        for step in summary["steps"]:
            reason = f": {step['reason']}" if step["reason"] else ""
            print(printable(f"{step['status']:9}{step['title']}{reason}"))
        if summary["index"]:
            print(f"Index: {summary['index']}")
    if any(step["status"] == "failed" for step in summary["steps"]):
        raise SystemExit(1)


if __name__ == "__main__":
    cli.run("run")
