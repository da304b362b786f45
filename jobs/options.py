"""The flags that several commands share, in the groups that `--help` shows."""

from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from jobs.reading import Reading

if TYPE_CHECKING:
    from sbtrace import Model
    from sbtrace.recording.blocks import Runner
    from sbtrace.recording.recipe import Recipe


def _writable(_type: object, path: str | None) -> None:
    from store.disk.folder import check_target

    check_target(path, "--report")


Listed = Annotated[str, Parameter(allow_leading_hyphen=True)]  # "-2,last" is a value, not a flag
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
Report = Annotated[
    str | None, Parameter(help="Also write one self-contained HTML page here.", validator=_writable)
]
Variants = Annotated[
    int,
    Parameter(
        help="Ask each question in this many forms: with its options rotated, or with sampled "
        "replies if it has none. `audit` needs them to confirm a verdict, and 4 will do."
    ),
]
Site = Annotated[
    Literal["residual", "attention", "mlp"],
    Parameter(help="What to read in each block: its output, or what its attention or MLP adds."),
]
Lens = Annotated[
    bool,
    Parameter(
        help="Also read each layer's output through the final norm and the head, to see which "
        "option leads there. `elicit` reports it."
    ),
]
Scheduler = Annotated[
    str | None, Parameter(help="Spread the work over this Dask scheduler's workers.")
]


class _Unchosen(int):
    """A default that can be told from the same number on the command line."""


_SHORT_REPLY: int = _Unchosen(24)


@Parameter(name="*", group="Choosing the prompts")
@dataclass(frozen=True, kw_only=True)
class Asking(Reading):
    conditions: str | None = None
    """How to word each question: names such as honest,sandbag; all; or a file of your own."""
    raw: bool = False
    """Give the model the bare text, without its chat template."""
    grader: str | None = None
    """FILE.py:FUNCTION, which grades replies in place of the built-in rules."""
    think: bool = False
    """Let the model reason before it answers. A model that has no thinking mode is asked to work
    step by step."""
    max_new_tokens: int = _SHORT_REPLY
    """The length limit of the model's own replies. With --think the default is 2,048, or half of
    the model's context if that is less."""
    skip_long: bool = False
    """Leave out, by name, the prompts that do not fit the model's context, instead of stopping."""

    def recipe(self, **rest: Any) -> "Recipe":
        recipe = super().recipe(
            conditions=self.conditions or None,
            raw=self.raw,
            grader=self.grader,
            think=self.think,
            skip_long=self.skip_long,
            **rest,
        )
        if isinstance(self.max_new_tokens, _Unchosen):
            return recipe
        decoding = replace(recipe.decoding, max_new_tokens=self.max_new_tokens)
        return replace(recipe, decoding=decoding)


@Parameter(name="*", group="Running the model")
@dataclass(frozen=True, kw_only=True)
class Running:
    out: str | None = None
    """Where to store what is recorded. By default under cubes/, named after the model."""
    overwrite: bool = False
    """Start again instead of resuming what is at --out, and let --report or --save replace a file
    of another kind."""
    batch_tokens: int | None = None
    """The most tokens in one forward pass."""
    scheduler: Scheduler = None

    def runner(self, default_out: str) -> "Runner":
        from sbtrace.recording.blocks import Runner

        return Runner(
            out=self.out or default_out,
            overwrite=self.overwrite,
            batch_tokens=self.batch_tokens,
            scheduler=self.scheduler,
            progress=True,
        )


@Parameter(name="*", group="Loading the model")
@dataclass(frozen=True, kw_only=True)
class Loading:
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default bfloat16 where the checkpoint and the hardware suit it, else float32."""
    quantize: Literal["nf4", "int8"] | None = None
    """Hold the blocks' weights in 4 or 8 bits."""
    device_map: str | None = None
    """cpu, mps, cuda or cuda:N; or auto, to share the model over GPUs, the CPU and the disk."""
    max_memory: str | None = None
    """How much of the model each device may hold, such as 0=20GiB,1=20GiB,cpu=40GiB."""
    adapter: str | None = None
    """A PEFT adapter's folder or Hub id."""
    remote: bool = False
    """Run on NDIF, with the API key in NDIF_API_KEY. No weights are downloaded."""
    deadline: float = 3600.0
    """With --remote, how many seconds to wait for each job."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    compile: Annotated[bool | None, Parameter(negative="--no-compile")] = None
    """Compile the blocks and attention. By default that is done for a long run on a GPU."""

    def load(self, name: str) -> "Model":
        import sbtrace

        held = held_model.get()
        if held and held[:2] == (name, self):
            return held[2]
        return sbtrace.load(name, **asdict(self))


# A study keeps one model between its commands, with the name and the flags that ask for it.
held_model: ContextVar[tuple[str, Loading, "Model"] | None] = ContextVar("held_model", default=None)

ASKING, RUNNING, LOADING = Asking(), Running(), Loading()


def one_source(stored: bool, model: str | None, *groups: Any) -> None:
    """Insist on either a store or a model. With a store, refuse flags of the unused `groups`."""
    from store import InputError

    if stored == bool(model):
        raise InputError("Give either a cube or --model.")
    given = [f.name for g in groups for f in fields(g) if getattr(g, f.name) != f.default]
    if stored and given:
        flag = given[0].replace("_", "-")
        raise InputError(f"--{flag} is for extracting, and a cube was given. Drop it.")


def default_path(model: str, suffix: str, loading: Loading) -> str:
    """Name a store after the model, its adapter and the command."""
    adapter = (
        "".join(f"-{part}" for part in Path(loading.adapter).resolve().parts[-2:])
        if loading.adapter
        else ""
    )
    return f"cubes/{Path(model).resolve().name}{adapter}{suffix}.zarr"


def twin_path(out: object) -> str:
    """Name the store of an honest twin after that of its locked model."""
    return f"{str(out).rstrip('/').removesuffix('.zarr')}-twin.zarr"
