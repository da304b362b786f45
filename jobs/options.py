"""The flags that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

if TYPE_CHECKING:
    from sbtrace import Model


def _writable(_type: object, path: str | None) -> None:
    from store.disk.folder import check_target

    check_target(path, "--report")


Several = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]
Listed = Annotated[str, Parameter(allow_leading_hyphen=True)]  # "-2,last" is a value, not a flag
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
Report = Annotated[
    str | None, Parameter(help="Also write one self-contained HTML page here.", validator=_writable)
]
Scheduler = Annotated[
    str | None, Parameter(help="Spread the work over this Dask scheduler's workers.")
]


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
    """What each device may hold of it, such as 0=20GiB,1=20GiB,cpu=40GiB."""
    adapter: str | None = None
    """A PEFT adapter's folder or Hub id."""
    remote: bool = False
    """Run on NDIF, with the key in NDIF_API_KEY. No weights are downloaded."""
    deadline: float = 3600.0
    """With --remote, how many seconds to wait for each job."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""

    def load(self, name: str) -> "Model":
        import sbtrace

        return sbtrace.load(name, **asdict(self))


DEFAULT_LOADING = Loading()


def default_path(model: str, suffix: str, loading: Loading) -> str:
    adapter = (
        "".join(f"-{part}" for part in Path(loading.adapter).resolve().parts[-2:])
        if loading.adapter
        else ""
    )
    return f"cubes/{Path(model).resolve().name}{adapter}{suffix}.zarr"
