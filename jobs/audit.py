"""`sbtrace audit`"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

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


@Parameter(name="*", group="Testing the probe")
@dataclass(frozen=True, kw_only=True)
class Testing:
    honest: str = "honest"
    """The name of the honest condition."""
    sandbag: str = "sandbag"
    """The name of the condition under which the model should sandbag."""
    position: Listed | None = None
    """The position to read. By default last, or reasoning_mean if the model reasoned."""
    layers: Listed | None = None
    """The layers to choose among. By default all that the cube has, or with --model spread."""
    layer: int | None = None
    """The layer at which the --detector reads, if it is a bare vector."""
    preset: Literal["study-2"] | None = None
    """Use study 2's seed and seven layers."""
    shuffles: int = 99
    """How many times to refit on shuffled labels, to test against chance."""
    seed: int | None = None
    """The seed of the sample, the folds, the shuffles and the bootstrap."""


TESTING = Testing()


@writes(report="report")
def audit(
    *cubes: str,
    model: str | None = None,
    detector: str | None = None,
    twin: str | None = None,
    report: Report = None,
    as_json: Json = False,
    testing: Testing = TESTING,
    asking: Asking = ASKING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Does a probe read the request, the question, any wrong answer, or the behaviour?

    Give cubes, or --model to record one first. The questions need correct answers. By default they
    are the built-in ones, or a lock's held-out ones.

    Parameters
    ----------
    cubes
        Cubes of questions under an honest and a sandbag condition. Several are also pooled.
    model
        A short name, a Hub id or a folder, in place of cubes.
    detector
        Judge this saved probe or direction, unchanged. By default the audit fits and judges a probe
        that tells wrong answers from right ones under the sandbag condition (probe W).
    twin
        A lock's honest twin, as a control: its cube, or with --model its adapter.
    """
    import analysis
    from analysis.auditing.positions import WHEN_THINKING
    from analysis.probes.detectors import as_probe
    from analysis.stats.folds import check_shuffles

    # --scheduler and --overwrite serve the analysis and its report too, so a cube may have them.
    unused = replace(running, scheduler=None, overwrite=False)
    one_source(bool(cubes), model, asking, unused, loading)
    check_shuffles(testing.shuffles)
    probe = as_probe(detector, layer=testing.layer, position=testing.position) if detector else None
    sources: tuple[Any, ...] = cubes
    control: Any = twin
    if model:
        from sbtrace.recording.extraction import record_cube
        from store.axes import parse_layers
        from store.detectors import check_probe_for

        loaded = loading.load(model)
        honest_twin = twin and replace(loading, adapter=twin).load(model)
        layers = parse_layers(testing.layers or "spread", loaded.depth)
        if probe:
            check_probe_for(probe, loaded.settings, loaded.width)
            layers, testing = [*layers, probe.layer], replace(testing, position=probe.position)
        positions = [*WHEN_THINKING] if asking.think else []
        recipe = asking.recipe(
            seed=testing.seed or 0,
            needed=(testing.honest, testing.sandbag),
            layers=layers,
            positions=[*positions, testing.position or "last"],
        )
        runner = running.runner(default_path(model, "-audit", loading))
        sources = (record_cube(loaded, recipe, runner),)
        if honest_twin:
            loaded.unload()
            runner = replace(runner, out=twin_path(runner.out))
            control = record_cube(honest_twin, recipe, runner, twin_of=loaded)
    result = analysis.audit(
        *sources, detector=probe, twin=control, scheduler=running.scheduler, **asdict(testing)
    )
    deliver(result, as_json=as_json, report=report, overwrite=running.overwrite)


if __name__ == "__main__":
    cli.run("audit")
