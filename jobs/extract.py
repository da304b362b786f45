"""`sbtrace extract`"""

from jobs import cli
from jobs.options import DEFAULT_LOADING, Json, Listed, Loading, Scheduler, Several, default_path
from jobs.output import print_json


def extract(
    *,
    model: str,
    prompts: Several = None,
    out: str | None = None,
    layers: Listed = "all",
    positions: Listed = "last,first",
    raw: bool = False,
    controls: bool = False,
    conditions: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    max_new_tokens: int = 24,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
    loading: Loading = DEFAULT_LOADING,
) -> None:
    """Record a model's activations on prompts, as a cube. Run it again to resume.

    Parameters
    ----------
    model
        A short name (gemma-2-9b, smollm2-135m), a Hub id or a folder.
    prompts
        Files, folders, Hub data sets (mmlu) or built-in names. By default the built-in pairs.
        honest=FILE gives a file a condition, and LOG#SCORER picks one of a log's scorers.
    out
        Where the cube goes. By default cubes/MODEL.zarr.
    layers
        all, spread, or numbers and ranges such as 2,4,10-12.
    positions
        Any of last, first, mean, response_mean, response_last, all, and indices such as -2.
    raw
        Give the model the bare text, without its chat template.
    controls
        Add the control sets that `probe` uses. Without --prompts they are always added.
    conditions
        How to ask each question: names, all, or a file. By default honest,sandbag.
    limit
        Take a sample of this many items, spread over subjects.
    seed
        The seed of that sample.
    max_new_tokens
        The length limit of the model's own replies.
    batch_tokens
        The most tokens in one forward pass.
    overwrite
        Start again, replacing the cube at --out.
    """
    import sbtrace

    out = out or default_path(model, "", loading)
    cube = sbtrace.capture(
        loading.load(model),
        prompts or "pairs",
        layers=layers,
        positions=positions,
        raw=raw,
        controls=controls or not prompts,
        conditions=conditions,
        limit=limit,
        seed=seed,
        max_new_tokens=max_new_tokens,
        batch_tokens=batch_tokens,
        out=out,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=True,
    )
    run = cube.encoding["run"]
    if as_json:
        print_json({"path": out, **run})
        return
    shape = " × ".join(f"{size:,} {dim}s" for dim, size in cube["activations"].sizes.items())
    print(f"{out}: {shape}")
    print(
        f"Computed {run['prompts_computed']:,} of {run['prompts']:,} prompts, "
        f"in {run['tokens_computed']:,} tokens (the prompts hold {run['tokens']:,})."
    )


if __name__ == "__main__":
    cli.run("extract")
