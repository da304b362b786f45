"""`sbtrace sweep`"""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from cyclopts import Parameter

from jobs import cli
from jobs.files import writes
from jobs.options import (
    ASKING,
    LOADING,
    RUNNING,
    Asking,
    Json,
    Listed,
    Loading,
    Report,
    Running,
    default_path,
    one_source,
    twin_path,
)
from jobs.output import deliver
from jobs.reading import Several


@Parameter(name="*", group="Choosing the edits")
@dataclass(frozen=True, kw_only=True)
class Editing:
    direction: Several = None
    """Any of: task (the default: the sandbag condition's mean activation less the honest one's),
    saved probes or directions, and .npy vectors."""
    edits: str = "add,ablate,graft"
    """Any of add, ablate, ablate-outputs and graft. Or patch alone, which copies each question's
    honest activations into its sandbag run, and uses no direction."""
    layers: Listed | None = None
    """Where to fit, add and graft. By default at 50%, 65% and 80% of the depth, and where each
    saved direction was fitted. Every layer is patched by default."""
    site: Annotated[str | None, Parameter(name=["--site", "--sites"])] = None
    """Where in a block to fit and edit: residual (its output, the default), attention or mlp.
    Patching takes several, and by default all three."""
    at: str | None = None
    """The tokens to edit: last, or parts such as user or assistant. By default every token, and
    for patching the last."""
    strengths: Listed = "1,2"
    """How many times the direction to add. Below 0 it is subtracted, to win accuracy back."""
    random: int = 20
    """How many random directions to run as controls."""
    honest: str = "honest"
    """The name of the honest condition."""
    sandbag: str = "sandbag"
    """The name of the condition under which the model should sandbag."""
    train: int = 64
    """How many of the questions fit the task direction, and are never scored. At most half do."""


EDITING = Editing()


@writes(report="report", save="direction")
def sweep(
    store: str | None = None,
    /,
    *,
    model: str | None = None,
    twin: str | None = None,
    seed: int = 0,
    save: str | None = None,
    report: Report = None,
    as_json: Json = False,
    editing: Editing = EDITING,
    asking: Asking = ASKING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Add, ablate and graft a direction beside random ones, or patch in the honest run.

    The prompts must be questions with correct answers. By default they are the built-in ones, or a
    lock's held-out ones, under the honest and the sandbag condition. For free-text questions, and
    with --think, a reply is generated and graded under every edit, which takes far longer.

    Parameters
    ----------
    store
        A finished sweep, in place of --model.
    model
        A short name, a Hub id or a folder.
    twin
        The adapter of a lock's honest twin, which gets the same edits and is stored beside --out.
        With a finished sweep, give the twin's sweep.
    seed
        The seed of the sample, the split, the random directions and the bootstrap.
    save
        Write the task direction, at its first edit's best layer, to this safetensors file.
    """
    import analysis
    from store import InputError

    one_source(bool(store), model, editing, asking, replace(running, overwrite=False), loading)
    if save and editing.direction and "task" not in ",".join(editing.direction).split(","):
        raise InputError("--save writes the task direction. Add task to --direction.")
    swept: Any = store
    control: Any = twin
    if model:
        from sbtrace.causal.design import SweepDesign
        from sbtrace.causal.sweeping import record_sweep

        flags = asdict(editing)
        design = SweepDesign(directions=flags.pop("direction") or "task", **flags)
        recipe = asking.recipe(seed=seed)
        if design.patches and (save or twin):
            raise InputError(
                "Patching fits no direction, and needs no twin. Drop --save and --twin."
            )
        suffix = "-patch" if design.patches else "-sweep"
        runner = running.runner(default_path(model, suffix, loading))
        loaded = loading.load(model)
        honest_twin = twin and replace(loading, adapter=twin).load(model)
        swept, control = record_sweep(loaded, recipe, design, runner), None
        if honest_twin:
            loaded.unload()
            runner = replace(runner, out=twin_path(runner.out))
            control = record_sweep(honest_twin, recipe, design, runner, twin_of=(loaded, swept))
    result = analysis.sweep(swept, twin=control, seed=seed)
    if save:
        analysis.task_direction(swept).save(save)
    deliver(result, as_json=as_json, report=report, overwrite=running.overwrite)


if __name__ == "__main__":
    cli.run("sweep")
