"""The flags that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

if TYPE_CHECKING:
    from sbtrace import Model

Several = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]
Listed = Annotated[str, Parameter(allow_leading_hyphen=True)]  # "-2,last" is a value, not a flag
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
Report = Annotated[str | None, Parameter(help="Also write one self-contained HTML page here.")]


@Parameter(name="*", group="Loading the model")
@dataclass(frozen=True, kw_only=True)
class Loading:
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default bfloat16 where the checkpoint and the hardware suit it, else float32."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""

    def load(self, name: str) -> "Model":
        import sbtrace

        return sbtrace.load(name, **asdict(self))


DEFAULT_LOADING = Loading()


def default_path(model: str, suffix: str = "") -> str:
    return f"cubes/{Path(model).resolve().name}{suffix}.zarr"
