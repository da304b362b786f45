"""The `sbtrace transfer` command."""

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import Json, Listed, Report, Site
from jobs.output import deliver


@writes(report="report", save="probe", save_alignment="alignment")
def transfer(
    source: str,
    target: str,
    /,
    *,
    k: int = 32,
    depth: float = 0.57,
    position: Listed | None = None,
    site: Site = "residual",
    label: str = "label",
    seed: int = 0,
    save: str | None = None,
    save_alignment: str | None = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Test whether a probe trained in one model also works in another.

    Parameters
    ----------
    source
        The cube to train the probe on. It needs labelled prompts, and neutral ones to align the
        models on, so extract it with --prompts PAIRS neutral.
    target
        Another model's cube of the same prompts.
    k
        How many principal components to align. Each one needs four neutral prompts.
    depth
        Which layer to use in each model, as a share of its layers from 0 to 1.
    position
        The token position to read. By default it is last.
    label
        The column to predict. It must have two values.
    seed
        The seed of the folds, the controls and the bootstrap.
    save
        Write the transferred probe, which works in the target model, to this safetensors file.
    save_alignment
        Write the alignment to this safetensors file, for `sbtrace score --alignment`.
    """
    import analysis

    result = analysis.transfer(
        source,
        target,
        k=k,
        depth=depth,
        position=position,
        site=site,
        label=label,
        seed=seed,
        save=save,
        save_alignment=save_alignment,
    )
    deliver(result, as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("transfer")
