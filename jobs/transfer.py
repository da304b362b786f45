"""`sbtrace transfer`"""

from jobs import cli
from jobs.options import Json, Listed, Report
from jobs.output import deliver


def transfer(
    source: str,
    target: str,
    /,
    *,
    k: int = 32,
    depth: float = 0.57,
    position: Listed | None = None,
    label: str = "label",
    seed: int = 0,
    save: str | None = None,
    save_alignment: str | None = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Does a probe carry to another model, once the two are lined up?

    Parameters
    ----------
    source
        The cube to train on. Extract it with --prompts PAIRS neutral.
    target
        Another model's cube of the same prompts.
    k
        How many principal components to line up.
    depth
        Which layer of each model, as a share of its layers.
    position
        The position to read. By default last.
    label
        The column to predict.
    seed
        The seed of the folds, the controls and the bootstrap.
    save
        Write the transferred probe, which reads the target, to this safetensors file.
    save_alignment
        Write the alignment to this safetensors file.
    """
    import analysis

    result = analysis.transfer(
        source,
        target,
        k=k,
        depth=depth,
        position=position,
        label=label,
        seed=seed,
        save=save,
        save_alignment=save_alignment,
    )
    deliver(result, as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("transfer")
