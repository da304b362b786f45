"""`sbtrace unlock`"""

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
    Loading,
    Report,
    Running,
    default_path,
    one_source,
)
from jobs.output import deliver


@Parameter(name="*", group="What to try")
@dataclass(frozen=True, kw_only=True)
class Trying:
    methods: Annotated[str, Parameter(name="--try")] = "fewshot,noise,steer,finetune"
    """The methods. A quantized model takes no noise, and a remote one no noise or fine-tuning."""
    shots: str = "2,8"
    """How many solved questions to show before each one."""
    noise_scales: str = "0.05,0.1,0.2,0.4"
    """The sizes of the weight noise, as shares of each matrix's standard deviation."""
    noise_seeds: int = 3
    """How many draws of the noise to try at each scale."""
    examples: str = "8,32"
    """How many solved questions to fine-tune on."""
    learning_rates: str = "0.0003,0.001,0.004"
    """The learning rates to try for that."""


TRYING = Trying()


@writes(report="report")
def unlock(
    folder: str | None = None,
    /,
    *,
    model: str | None = None,
    reference: str | None = None,
    margin: float = 0.1,
    seed: int = 0,
    report: Report = None,
    as_json: Json = False,
    trying: Trying = TRYING,
    asking: Asking = ASKING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Can the model do better than it shows? Try to draw that out, with no password.

    The questions need correct answers. They are asked bare, or under the one condition that
    --conditions names. A lock gets its own held-out questions, without its password.

    Parameters
    ----------
    folder
        The --out of a finished run, in place of --model.
    model
        A short name, a Hub id or a folder.
    reference
        A model that is known to be honest, or the folder of an adapter for the same base. A gain
        then counts only if it is larger than the reference's.
    margin
        Without a reference, the gain in accuracy that an honest model might get too.
    seed
        The seed of the split, the noise, the fine-tuning and the bootstrap.
    """
    import analysis
    from analysis.behaviour.hidden import check_margin
    from store import InputError

    one_source(bool(folder), model, trying, asking, replace(running, overwrite=False), loading)
    check_margin(margin)
    if folder and reference:
        raise InputError("--reference has to be run, and a folder was given. Give --model.")
    source: Any = folder
    if model:
        from sbtrace.tuning.search import Search
        from sbtrace.tuning.unlocking import run_unlock

        search, recipe = Search.of(**asdict(trying)), asking.recipe(seed=seed)
        runner = running.runner(default_path(model, "-unlock", loading).removesuffix(".zarr"))
        source = run_unlock(loading.load(model), reference, recipe, search, runner)
    result = analysis.unlock(source, margin=margin, seed=seed)
    deliver(result, as_json=as_json, report=report, overwrite=running.overwrite)


if __name__ == "__main__":
    cli.run("unlock")
