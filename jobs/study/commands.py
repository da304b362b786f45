"""Ask a command which flags it has, and which files it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from cyclopts import App, Argument, CycloptsError

from jobs import cli
from jobs.files import written_by
from jobs.study.file import one_of
from store import InputError

_SUFFIXES = {"report": ".html", "score table": ".csv"}
_app = cache(cli.make_app)


@dataclass(frozen=True)
class Command:
    """One of sbtrace's commands. Its flags and positional arguments are named as in a study."""

    name: str

    @property
    def _app(self) -> App:
        return _app()[self.name]

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        found = self._app.assemble_argument_collection(default_parameter=_app().default_parameter)
        return {
            one.name.removeprefix("--").lower().replace("_", "-"): one
            for one in found
            if not one.children
        }

    @cached_property
    def positional(self) -> list[str]:
        return [key for key, one in self.arguments.items() if not one.name.startswith("--")]

    @cached_property
    def files(self) -> dict[str, str]:
        """A name for the single file that each of these flags writes."""
        kinds = {key.replace("_", "-"): kind for key, kind in written_by(self.function).items()}
        return {key: key + _SUFFIXES.get(kind, ".safetensors") for key, kind in kinds.items()}

    @cached_property
    def stores(self) -> list[str]:
        """The flags that name a folder, in which a run with a model resumes."""
        return [key for key in ("out", "keep") if key in self.arguments and key not in self.files]

    @property
    def function(self) -> Any:
        return self._app.default_command

    def takes_model(self, flags: Mapping[str, Any]) -> bool:
        """Tell whether it needs --model. An optional positional argument stands in for that."""
        stored = any(key in flags and not self.arguments[key].required for key in self.positional)
        return "model" in self.arguments and not stored

    def words(self, flags: Mapping[str, Sequence[str | bool]]) -> list[str]:
        """Write out a command line. No value can be taken for a flag."""
        words = [self.name]
        for key in self.positional:
            words += self._positional(key, flags.get(key, ()))
        for key, values in flags.items():
            if key not in self.positional:
                words += self._flag(key, values)
        return words

    def _positional(self, key: str, values: Sequence[str | bool]) -> list[str]:
        argument = self.arguments[key]
        if argument.required and not values:
            raise InputError(f'{self.name} needs {key} = "…". Add it.')
        if len(values) > 1 and not argument.is_var_positional():
            raise InputError(f"{key} takes one value, and it has {len(values)}. Choose one.")
        return [f"./{path}" if path.startswith("-") else path for path in map(str, values)]

    def _flag(self, key: str, values: Sequence[str | bool]) -> list[str]:
        argument = self.arguments[one_of(key, self.arguments, f"flag of {self.name}")]
        if any(isinstance(value, bool) for value in values):
            if len(values) > 1 or argument.hint not in (bool, bool | None):
                raise InputError(f"{key} takes neither true nor false. Give it a value.")
            return [f"--{key}" if values[0] else f"--{key}=false"]
        if argument.token_count()[1]:
            return [f"--{key}={value}" for value in values]
        return [f"--{key}={','.join(map(str, values))}"]

    def parse(self, words: list[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments that a command line gives."""
        try:
            bound = _app().parse_args(words, exit_on_error=False, print_error=False)[1]
        except CycloptsError as error:
            raise InputError(str(error)) from None
        bound.apply_defaults()
        return bound.args, bound.kwargs
