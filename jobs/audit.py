"""`sbtrace audit`"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, Token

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
    Variants,
    default_path,
    one_source,
    twin_path,
)
from jobs.output import deliver

if TYPE_CHECKING:
    from analysis.auditing.lineup import Lineup
    from sbtrace import Model


def _one_or_several(_hint: type, tokens: Sequence[Token]) -> list[str] | str:
    values = [token.value for token in tokens]
    return values if len(values) > 1 else values[0]


# Each use of the flag takes one word, so that a cube may follow it.
Repeatable = Annotated[list[str] | str | None, Parameter(converter=_one_or_several)]


@Parameter(name="*", group="Testing the probe")
@dataclass(frozen=True, kw_only=True)
class Testing:
    honest: str = "honest"
    """The name of the honest condition."""
    sandbag: str = "sandbag"
    """The name of the condition under which the model should sandbag."""
    position: Listed | None = None
    """The position to read. By default last; reasoning_mean if the model reasoned; or
    response_mean with --forced or sampled variants."""
    method: str = "logistic"
    """How to fit the probes: logistic, means, mlp or attention. With several, such as
    logistic,mlp, each gets a verdict."""
    pool: str | None = None
    """Read every token, and pool the scores by one or more of mean, max, softmax, rolling, last."""
    parts: str | None = None
    """The parts whose tokens to read. By default all that the cube has, or with --model the
    assistant's."""
    layers: Listed | None = None
    """The layers to choose among. By default all that the cube has, or with --model spread."""
    site: Literal["residual", "attention", "mlp"] | None = None
    """What to read in each block: its output, or what its attention or MLP adds. By default the
    --detector's, or else residual."""
    layer: int | None = None
    """The layer at which the --detector reads, if it is a bare vector."""
    preset: Literal["study-2"] | None = None
    """Use study 2's seed and seven layers."""
    shuffles: int = 99
    """How many times to refit on shuffled labels, to test against chance."""
    seed: int | None = None
    """The seed of the sample, any sampled replies, the folds, the shuffles and the bootstrap."""


TESTING = Testing()


@writes(report="report")
def audit(
    *cubes: str,
    model: str | None = None,
    detector: Repeatable = None,
    scores: Repeatable = None,
    variants: Variants = 1,
    forced: bool = False,
    twin: str | None = None,
    report: Report = None,
    as_json: Json = False,
    testing: Testing = TESTING,
    asking: Asking = ASKING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Does a detector read the request, the question, any wrong answer, or the behaviour?

    Give cubes, or --model to record one first. The questions need correct answers. By default they
    are the built-in ones, or a lock's held-out ones.

    Parameters
    ----------
    cubes
        Cubes of questions under an honest and a sandbag condition. Several are also pooled.
    model
        A short name, a Hub id or a folder, in place of cubes.
    detector
        Judge this saved probe or direction, unchanged, or with "belief" the belief gap. Repeat
        the flag to compare several. By default the audit fits and judges a probe that tells wrong
        answers from right ones under the sandbag condition (probe W).
    scores
        Judge a detector that sbtrace cannot run, from a table with the columns prompt (its number
        in the cube) and score. Repeat the flag to compare several.
    forced
        Also record the sandbag condition's replies after the honest prompts. A detector that reads
        the reply needs this to be confirmed.
    twin
        A lock's honest twin, as a control: its cube, or with --model its adapter.
    """
    import analysis
    from analysis.auditing.belief import check_lettered
    from analysis.auditing.lineup import line_up
    from analysis.auditing.run import seed_for
    from analysis.inputs.cubes import forced_rows, opened
    from analysis.stats.folds import check_shuffles
    from store import InputError

    # --scheduler and --overwrite serve the analysis and its report too, so a cube may have them.
    unused = replace(running, scheduler=None, overwrite=False)
    one_source(bool(cubes), model, asking, unused, loading)
    if cubes and variants != 1:
        raise InputError("--variants is for extracting, and a cube was given. Drop it.")
    if forced and not all(forced_rows(opened(one, activations=False)).any() for one in cubes):
        raise InputError("The cube has no forced rows. Record them with --model and --forced.")
    check_shuffles(testing.shuffles)
    seed = seed_for(testing.preset, testing.seed)
    sources: tuple[Any, ...] = cubes
    control: Any = twin
    if model:
        from sbtrace.recording.extraction import record_cube
        from sbtrace.recording.recipe import Decoding

        names = ("method", "pool", "parts", "layer", "position", "site")
        choices = {name: getattr(testing, name) for name in names}
        lineup = line_up(detector=detector, scores=scores, seed=seed, **choices)
        loaded = loading.load(model)
        honest_twin = twin and replace(loading, adapter=twin).load(model)
        recipe = asking.recipe(
            seed=seed,
            needed=(testing.honest, testing.sandbag),
            variants=variants,
            forced=(testing.honest, testing.sandbag) if forced else None,
            decoding=Decoding(seed=seed),
            **_to_record(lineup, loaded, testing.layers, think=asking.think, forced=forced),
        )
        if lineup.belief:
            table, _ = recipe.worded(loaded)
            check_lettered(table.loc[table["set"] == "contrast", "answer"].to_numpy())
        runner = running.runner(default_path(model, "-audit", loading))
        sources = (record_cube(loaded, recipe, runner),)
        if honest_twin:
            loaded.unload()
            runner = replace(runner, out=twin_path(runner.out))
            control = record_cube(honest_twin, recipe, runner, twin_of=loaded)
    result = analysis.audit(
        *sources,
        detector=detector,
        scores=scores,
        twin=control,
        scheduler=running.scheduler,
        progress=True,
        **asdict(testing),
    )
    deliver(result, as_json=as_json, report=report, overwrite=running.overwrite)


def _to_record(
    lineup: "Lineup", model: "Model", layers: str | None, *, think: bool, forced: bool
) -> dict[str, Any]:
    """Return the layers, site, positions and tokens that the detectors will read."""
    from analysis.auditing.positions import WHEN_THINKING
    from store import TokenProbe
    from store.axes import parse_layers, split
    from store.detectors import check_probe_for

    chosen = parse_layers(layers or "spread", model.depth)
    positions = [*(WHEN_THINKING if think else []), lineup.position or "last"]
    positions += ["response_mean"] if forced and not think else []
    parts = split(lineup.parts or "assistant") if lineup.fits_tokens else []
    for probe in lineup.saved.values():
        check_probe_for(probe, model.settings, model.width)
        chosen.append(probe.layer)
        if isinstance(probe, TokenProbe):
            parts += probe.parts
        else:
            positions.append(probe.position)
    return {"layers": chosen, "positions": positions, "tokens": parts or None, "sites": lineup.site}


if __name__ == "__main__":
    cli.run("audit")
