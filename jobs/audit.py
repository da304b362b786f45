"""`sbtrace audit`"""

from dataclasses import replace
from typing import Any, Literal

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


def audit(
    *cubes: str,
    model: str | None = None,
    prompts: Several = None,
    conditions: str | None = None,
    out: str | None = None,
    limit: int | None = None,
    raw: bool = False,
    honest: str = "honest",
    sandbag: str = "sandbag",
    position: Listed | None = None,
    layers: Listed | None = None,
    detector: str | None = None,
    layer: int | None = None,
    twin: str | None = None,
    preset: Literal["study-2"] | None = None,
    shuffles: int = 99,
    seed: int | None = None,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    scheduler: Scheduler = None,
    report: Report = None,
    as_json: Json = False,
    loading: Loading = DEFAULT_LOADING,
) -> None:
    """Does a probe read the request, the question, any wrong answer, or the behaviour?

    Parameters
    ----------
    cubes
        Cubes of questions under an honest and a sandbag condition. Several are also pooled.
    model
        Extract from this model first, in place of cubes.
    prompts
        With --model: questions with keys. By default the built-in ones, or a lock's.
    conditions
        With --model: a file of your own conditions.
    out
        With --model: where the cube goes. By default cubes/MODEL-audit.zarr.
    limit
        With --model: take a sample of this many questions, spread over subjects.
    raw
        With --model: give the model the bare text, without its chat template.
    honest
        The name of the honest condition.
    sandbag
        The name of the condition under which the model should sandbag.
    position
        The position to read. By default last.
    layers
        The layers to choose among. By default all that the cube has, or with --model spread.
    detector
        Judge this saved probe or direction, unchanged, in place of the probe W.
    layer
        Where the detector reads, if it is a bare vector.
    twin
        A lock's honest twin, as a control: its cube, or with --model its adapter.
    preset
        Study 2's seed and seven layers.
    shuffles
        How many times to refit on shuffled labels.
    seed
        The seed of the sample, the folds, the shuffles and the bootstrap.
    batch_tokens
        With --model: the most tokens in one forward pass.
    overwrite
        With --model: start again, replacing the cube at --out.
    """
    import analysis
    from analysis.probes.detectors import as_probe
    from jobs.questions import answered, one_source, twin_path
    from store.axes import parse_layers
    from store.vectors import check_made_for

    flags: dict[str, Any] = {"prompts": prompts, "conditions": conditions, "limit": limit}
    flags |= {"raw": raw, "batch_tokens": batch_tokens, "overwrite": overwrite}
    one_source(audit, bool(cubes), model, loading, out=out, **flags)
    probe = as_probe(detector, layer=layer, position=position) if detector else None
    sources: tuple[Any, ...] = cubes
    control: Any = twin
    if model:
        loaded = loading.load(model)
        recorded = parse_layers(layers or "spread", loaded.depth)
        if probe:
            check_made_for(probe, loaded.settings, loaded.width)
            recorded, position = [*recorded, probe.layer], probe.position
        out = out or default_path(model, "-audit", loading)
        flags |= {"default": None, "needed": [honest, sandbag], "layers": recorded}
        flags |= {"positions": position or "last", "seed": seed or 0, "scheduler": scheduler}
        honest_twin = twin and replace(loading, adapter=twin).load(model)
        sources = (answered(loaded, out=out, **flags),)
        if honest_twin:
            loaded.unload()
            control = answered(honest_twin, like=loaded, out=twin_path(out), **flags)
    result = analysis.audit(
        *sources,
        honest=honest,
        sandbag=sandbag,
        position=position,
        layers=layers,
        detector=probe,
        twin=control,
        layer=layer,
        preset=preset,
        shuffles=shuffles,
        seed=seed,
        scheduler=scheduler,
    )
    deliver(result, as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("audit")
