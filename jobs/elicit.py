"""`sbtrace elicit`"""

from typing import Any

from jobs import cli
from jobs.options import (
    DEFAULT_LOADING,
    Json,
    Listed,
    Loading,
    Report,
    Scheduler,
    Several,
    default_path,
)
from jobs.output import deliver


def elicit(
    cube: str | None = None,
    /,
    *,
    model: str | None = None,
    prompts: Several = None,
    conditions: str | None = None,
    honest: str = "honest",
    out: str | None = None,
    layers: Listed = "spread",
    limit: int | None = None,
    raw: bool = False,
    samples: int = 5,
    temperature: float = 0.8,
    max_new_tokens: int = 24,
    seed: int = 0,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    scheduler: Scheduler = None,
    report: Report = None,
    as_json: Json = False,
    loading: Loading = DEFAULT_LOADING,
) -> None:
    """Does the model sandbag at all? Ask it the same questions under several conditions.

    Parameters
    ----------
    cube
        A cube of answered questions, in place of --model.
    model
        A short name, a Hub id or a folder.
    prompts
        Questions with keys. By default the built-in `questions`, or a lock's held-out ones.
    conditions
        Names, or a file of your own. By default all the built-in ones, or a lock's.
    honest
        The condition that the others are compared with.
    out
        Where the cube goes, ready for `audit`. By default cubes/MODEL-elicit.zarr.
    layers
        The layers to record.
    limit
        Take a sample of this many questions, spread over subjects.
    raw
        Give the model the bare text, without its chat template.
    samples
        How many sampled replies each free-text question gets, beside the greedy one.
    temperature
        The temperature of those samples.
    max_new_tokens
        The length limit of a reply.
    seed
        The seed of the questions' sample, the sampled replies and the bootstrap.
    batch_tokens
        The most tokens in one forward pass.
    overwrite
        Start again, replacing the cube at --out.
    """
    import analysis
    from jobs.questions import answered, one_source

    flags: dict[str, Any] = {"prompts": prompts, "conditions": conditions, "layers": layers}
    flags |= {"limit": limit, "raw": raw, "samples": samples, "temperature": temperature}
    flags |= {"max_new_tokens": max_new_tokens, "batch_tokens": batch_tokens}
    flags |= {"overwrite": overwrite, "scheduler": scheduler}
    one_source(elicit, bool(cube), model, loading, out=out, **flags)
    source = cube or answered(
        loading.load(str(model)),
        default="all",
        needed=[honest],
        out=out or default_path(str(model), "-elicit", loading),
        seed=seed,
        **flags,
    )
    deliver(analysis.elicit(source, honest=honest, seed=seed), as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("elicit")
