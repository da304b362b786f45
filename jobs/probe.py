"""`sbtrace probe`"""

from typing import Literal

from jobs import cli
from jobs.options import Json, Listed, Report, Scheduler
from jobs.output import deliver, print_json


def probe(
    cube: str,
    /,
    *,
    label: str = "label",
    position: Listed | None = None,
    layers: Listed | None = None,
    method: Literal["logistic", "means"] = "logistic",
    preset: Literal["study-1"] | None = None,
    shuffles: int | None = None,
    keywords: str | None = None,
    held_out: str | None = None,
    seed: int = 0,
    save: str | None = None,
    scheduler: Scheduler = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Score a linear probe on a cube, beside baselines that need no model.

    Parameters
    ----------
    cube
        A cube that `extract` wrote.
    label
        The column to predict.
    position
        The position to read. By default last, with the cube's other positions beside it.
    layers
        The layers to choose among. By default all that the cube has.
    method
        Logistic regression, or the difference of the two means.
    preset
        Follow study 1's own protocol, to rerun its tables.
    shuffles
        How many times to refit on shuffled labels. By default 99, or 30 in the preset.
    keywords
        Word pieces for the keyword rule, separated by commas. By default study 1's.
    held_out
        A cube of other prompts, to be scored once by the final probe.
    seed
        The seed of the folds, the shuffles and the bootstrap.
    save
        Write the final probe to this safetensors file.
    """
    import analysis
    from analysis.stats.baselines import KEYWORDS

    try:
        result = analysis.probe(
            cube,
            label=label,
            position=position,
            layers=layers,
            method=method,
            preset=preset,
            shuffles=shuffles,
            keywords=keywords or KEYWORDS,
            held_out=held_out,
            seed=seed,
            save=save,
            scheduler=scheduler,
        )
    except analysis.Underpowered as error:
        if save or report:
            raise
        if as_json:
            print_json({"status": "underpowered", "counts": error.counts})
        else:
            print(error)
        return
    deliver(result, as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("probe")
