"""The `sbtrace probe` command."""

from typing import Literal

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import Json, Listed, Report, Scheduler, Site
from jobs.output import deliver, print_json


@writes(report="report", save="probe")
def probe(
    cube: str,
    /,
    *,
    label: str = "label",
    position: Listed | None = None,
    layers: Listed | None = None,
    site: Site = "residual",
    method: Literal["logistic", "means", "mlp", "attention"] = "logistic",
    pool: Literal["mean", "max", "softmax", "rolling", "last"] | None = None,
    parts: Listed | None = None,
    preset: Literal["study-1"] | None = None,
    shuffles: int | None = None,
    keywords: str | None = None,
    held_out: str | None = None,
    seed: int = 0,
    save: str | None = None,
    scheduler: Scheduler = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a probe on stored activations, and test whether the wording explains it.

    Parameters
    ----------
    cube
        The stored activations, as `sbtrace extract` wrote them.
    label
        The column to predict. It must have two values.
    position
        The token position to read. By default it is last, and the cube's other positions are
        reported too.
    layers
        The layers to choose among. By default, all that the cube has.
    method
        How to fit the probe: by logistic regression, as the difference of the two labels' means,
        with one hidden layer (mlp), or with learned attention over the stored tokens.
    pool
        Score every stored token in place of one position, and pool the scores this way. The cube
        must have been extracted with --tokens.
    parts
        The parts whose tokens to read, such as reasoning,answer or assistant. By default, all that
        the cube has.
    preset
        Use the layers, folds and solver of study 1 (see docs/methods.md), to reproduce its tables.
    shuffles
        How many times to refit on shuffled labels, which gives the p-value. By default it is 99 for
        a linear probe at a position, 30 with --preset, and otherwise 19.
    keywords
        The word pieces that the keyword baseline looks for, separated by commas. By default they
        are words about evaluation, such as test and deploy.
    held_out
        A cube of other prompts, which the final probe scores once.
    seed
        The seed of the folds, the shuffles and the bootstrap.
    save
        Write the final probe, trained on all prompts at the best layer, to this safetensors file.
    """
    import analysis
    from analysis.stats.baselines import KEYWORDS

    try:
        result = analysis.probe(
            cube,
            label=label,
            position=position,
            layers=layers,
            site=site,
            method=method,
            pool=pool,
            parts=parts,
            preset=preset,
            shuffles=shuffles,
            keywords=keywords or KEYWORDS,
            held_out=held_out,
            seed=seed,
            save=save,
            scheduler=scheduler,
            progress=True,
        )
    except analysis.Underpowered as error:
        if save or report:
            raise
        if as_json:
            print_json({"status": "underpowered", "counts": error.counts})
        else:
            print(error)
        return
    deliver(result, as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("probe")
