"""`sbtrace sweep`"""

from dataclasses import replace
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


def sweep(
    store: str | None = None,
    /,
    *,
    model: str | None = None,
    prompts: Several = None,
    direction: Several = None,
    edits: str = "add,ablate,graft",
    layers: Listed | None = None,
    strengths: Listed = "1,2",
    random: int = 20,
    conditions: str | None = None,
    honest: str = "honest",
    sandbag: str = "sandbag",
    train: int = 64,
    limit: int | None = None,
    raw: bool = False,
    twin: str | None = None,
    seed: int = 0,
    out: str | None = None,
    save: str | None = None,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    scheduler: Scheduler = None,
    report: Report = None,
    as_json: Json = False,
    loading: Loading = DEFAULT_LOADING,
) -> None:
    """Does the model use a direction? Add, ablate and graft it, beside random ones.

    Parameters
    ----------
    store
        A finished sweep, in place of --model.
    model
        A short name, a Hub id or a folder.
    prompts
        Multiple-choice questions with keys. By default the built-in ones, or a lock's.
    direction
        Any of: task (the default), saved probes or directions, and .npy vectors.
    edits
        Any of add, ablate, ablate-outputs and graft.
    layers
        Where to fit, add and graft. By default at 50%, 65% and 80% of the depth, and where
        each saved direction was fitted.
    strengths
        How many times the direction to add. Below 0 it is subtracted, to win accuracy back.
    random
        How many random directions to run beside it.
    conditions
        Names, or a file. By default the honest and the sandbag one.
    honest
        The name of the honest condition.
    sandbag
        The name of the condition under which the model should sandbag.
    train
        How many questions fit the task direction, and are never scored. At most half are used.
    limit
        Take a sample of this many questions, those for fitting included.
    raw
        Give the model the bare text, without its chat template.
    twin
        The honest twin's adapter, to get the same edits; or with a store, the twin's store.
    seed
        The seed of the sample, the split, the random directions and the bootstrap.
    out
        Where the sweep goes. By default cubes/MODEL-sweep.zarr; a twin's goes beside it.
    save
        Write the task direction, at its first edit's best layer, to this safetensors file.
    batch_tokens
        The most tokens in one forward pass.
    overwrite
        Start again, replacing the sweep at --out.
    """
    import analysis
    from jobs.questions import one_source, twin_path
    from store import InputError
    from store.disk.folder import check_target

    check_target(save, "--save")
    flags: dict[str, Any] = {"layers": layers, "limit": limit, "raw": raw}
    flags |= {"edits": edits, "strengths": strengths, "random": random, "train": train}
    flags |= {"conditions": conditions, "honest": honest, "sandbag": sandbag}
    flags |= {"batch_tokens": batch_tokens, "overwrite": overwrite, "scheduler": scheduler}
    one_source(
        sweep, bool(store), model, loading, out=out, prompts=prompts, direction=direction, **flags
    )
    if save and direction and "task" not in ",".join(direction).split(","):
        raise InputError("--save writes the task direction. Add task to --direction.")
    sources: list[Any] = [store, twin]
    if model:
        import sbtrace

        out = out or default_path(model, "-sweep", loading)
        loaded, control = loading.load(model), twin and replace(loading, adapter=twin).load(model)
        flags |= {"prompts": prompts, "directions": direction or "task"}
        flags |= {"seed": seed, "progress": True}
        sources = [sbtrace.sweep(loaded, out=out, **flags), None]
        if control:
            loaded.unload()
            sources[1] = sbtrace.sweep(
                control, twin_of=(loaded, sources[0]), out=twin_path(out), **flags
            )
    result = analysis.sweep(sources[0], twin=sources[1], seed=seed)
    if save:
        analysis.task_direction(sources[0]).save(save)
    deliver(result, as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("sweep")
