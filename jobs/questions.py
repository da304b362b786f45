"""What `elicit` and `audit` share: a cube of answered questions, given or made on the spot."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jobs.options import DEFAULT_LOADING, Loading
from store import InputError

if TYPE_CHECKING:
    import xarray as xr

    from sbtrace import Model


def one_source(
    command: Callable[..., None], cubes: bool, model: str | None, loading: Loading, **flags: object
) -> None:
    """Insist on either cubes or a model, and refuse the `flags` that a cube would leave unused."""
    if cubes == bool(model):
        raise InputError("Give either a cube or --model.")
    defaults = (command.__kwdefaults__ or {}) | vars(DEFAULT_LOADING)
    given = [name for name, value in (flags | vars(loading)).items() if value != defaults[name]]
    if cubes and given:
        flag = given[0].replace("_", "-")
        raise InputError(f"--{flag} is for extracting, and a cube was given. Drop it.")


def twin_path(out: str) -> str:
    return f"{out.rstrip('/').removesuffix('.zarr')}-twin.zarr"


def answered(
    model: "Model",
    *,
    prompts: list[str] | None,
    conditions: str | None,
    default: str | None,
    needed: list[str],
    positions: str = "last",
    like: "Model | None" = None,
    **options: Any,
) -> "xr.Dataset":
    """`like` is the model whose questions and conditions are the defaults, if not this one."""
    import sbtrace
    from sbtrace.asking.conditions import conditions_for
    from sbtrace.prompts import load_table

    like = like or model
    table = load_table(
        prompts or like.questions, limit=options.pop("limit"), seed=options.get("seed", 0)
    )
    named = conditions_for(table, conditions, default=default, needed=needed, known=like.conditions)
    return sbtrace.capture(
        model, table, conditions=named, positions=positions, progress=True, **options
    )
