"""Check the files that a command is to write, before it starts any work."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, is_dataclass
from typing import Annotated, Any, TypeVar, cast

from cyclopts import Parameter

Command = TypeVar("Command", bound=Callable[..., None])

Overwrite = Annotated[
    bool, Parameter(help="Replace an existing file even if it is not of the kind being written.")
]


def writes(**kinds: str) -> Callable[[Command], Command]:
    """Declare which of a command's flags name a file to write, and of what kind.

    Every other argument that names an existing file or folder counts as an input of the run.
    """

    def guarded(command: Command) -> Command:
        @functools.wraps(command)
        def run(*positional: Any, **keywords: Any) -> None:
            from store.outputs import check_output

            flags: dict[str, Any] = {}
            for name, value in keywords.items():
                flags |= asdict(cast(Any, value)) if is_dataclass(value) else {name: value}
            for name, kind in kinds.items():
                if flags.get(name):
                    check_output(flags[name], kind, _flag(name))
            command(*positional, **keywords)

        vars(run)["written"] = kinds
        return cast(Command, run)

    return guarded


def written_by(command: Callable[..., None]) -> dict[str, str]:
    """Return the kind of file that each of a command's parameters names, as `writes` was told."""
    return getattr(command, "written", {})


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def possible_paths(value: object) -> Iterator[str]:
    """Yield each argument, and the paths inside forms such as a,b or NAME=FILE#SCORER."""
    if isinstance(value, list | tuple):
        for part in value:
            yield from possible_paths(part)
    elif isinstance(value, str):
        for word in (value, *value.split(",")):
            for rest in (word.strip(), word.partition("=")[2].strip()):
                yield from (rest, re.sub(r"[#:][^#:]*$", "", rest))
