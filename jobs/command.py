"""What all commands share. A command is its options, with a plan that carries them out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import sbtrace
from sbtrace.options import Loading
from store import InputError
from store.options import Options, fixed, option

if TYPE_CHECKING:
    from analysis.report.document import Document
    from store.disk.folder import Address

MODEL = "A short name (gemma-2-9b, smollm2-135m), a Hub id or a folder."


@dataclass(frozen=True, kw_only=True, eq=False)
class Command(Options):
    """A subclass's docstring is its `--help`."""

    # The option that names the folder in which a run with a model resumes, if there is one.
    folder_option: ClassVar[str] = ""

    def plan(self) -> Callable[[], Any]:
        """Make every check that needs no weights, and return the function that gives the result."""
        raise NotImplementedError

    def summary(self, result: Any) -> dict[str, Any]:
        """Return what `--json` prints."""
        return dict(result)

    def shown(self, result: Any) -> Document | str:
        """Return what is printed without `--json`."""
        raise NotImplementedError

    def failed(self, result: Any) -> bool:
        """Tell whether the exit status is 1, though there is a result."""
        return False

    def run(self, command_line: str = "") -> Any:
        """Give the result, with every file written. A report shows the `command_line`."""
        self.check_files()
        return self.plan()()

    def check_files(self) -> None:
        from store.outputs import check_outputs

        if any(one.writes and getattr(self, name) for name, one in self.declared().items()):
            check_outputs(self, (path for _, path in self.named_paths()), self.run_folder())

    def run_folder(self) -> Address | None:
        """Return the folder in which the run resumes."""
        return getattr(self, self.folder_option) if self.folder_option else None

    def named_paths(self) -> Iterator[tuple[str, str]]:
        """Yield each option that may name an input, with each path that its value may hold."""
        for name, declared in self.declared().items():
            if not declared.writes and name != self.folder_option:
                yield from ((name, path) for path in paths_in(getattr(self, name)))


def sources_of(command: Command) -> tuple[Any, ...]:
    """Return the sources of prompts that a command is given, with a flag or without."""
    given = (getattr(command, name, None) for name in ("sources", "prompts"))
    listed = (one if isinstance(one, list | tuple) else [one] for one in given if one is not None)
    return tuple(source for sources in listed for source in sources)


def paths_in(value: object) -> Iterator[str]:
    """Yield a value, and the paths in forms such as a,b or NAME=FILE#SCORER or FILE.py:NAME."""
    from sbtrace.prompts import split_source

    if isinstance(value, list | tuple):
        for part in value:
            yield from paths_in(part)
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        for word in dict.fromkeys([text, *map(str.strip, text.split(","))]):
            yield from filter(None, {word, split_source(word)[1], word.rpartition(":")[0]})


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportingCommand(Command):
    """A command whose result is that of an analysis."""

    report: Address | None = option(
        None, "Also write one self-contained HTML page here.", writes="report"
    )

    def run(self, command_line: str = "") -> Any:
        from analysis import write_report
        from jobs.origin import note_origin

        result = super().run()
        note_origin(self, result)
        if self.report:
            write_report(result, self.report, command=command_line)
        return result

    def summary(self, result: Any) -> dict[str, Any]:
        from analysis.report import report_module

        return report_module(result).summary(result)

    def shown(self, result: Any) -> Document:
        from analysis.report import document_of

        return document_of(result)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelCommand(Command, Loading):
    """A command that runs a model, or that some take in place of what a run has stored."""

    folder_option = "out"

    model: Any = option(None, MODEL)

    def load(self) -> sbtrace.Model:
        """Find the model. Its weights are read only when it runs."""
        from sbtrace.model import as_model

        if not isinstance(self.model, sbtrace.Model):
            return sbtrace.load(self.model, **self.as_keywords(Loading))
        if given := Loading.of(self).changed():
            raise InputError(f"The model is loaded already. Give `{given[0]}=` to `sbtrace.load`.")
        return as_model(self.model)

    def on(self, model: sbtrace.Model) -> Self:
        """Return the command with a model that its own options have loaded."""
        usual = {
            name: value for name, value in Loading.defaults().items() if name in self.declared()
        }
        return replace(self, model=model, **usual)

    def is_stored(self, source: str, *analysed: str) -> bool:
        """Insist on either a model or the option `source`, with which only `analysed` apply."""
        stored = source in self.changed()
        noun = "finished sweep" if source == "store" else source.removesuffix("s")
        if stored == (self.model is not None):
            raise InputError(f"Give either a {noun} or `model=`.")
        allowed = {source, *analysed, "report", "progress"}
        if stored and (unused := [name for name in self.changed() if name not in allowed]):
            raise InputError(
                f"`{unused[0]}=` is for running a model, and a {noun} was given. Drop it."
            )
        return stored

    def folder_suffix(self) -> str:
        """Return what follows the model's name in the default folder's, if there is a default."""
        return ""

    def run_folder(self) -> Address | None:
        """By default the folder is named after the model, its adapter and the command."""
        from store.disk.runs import DefaultFolder

        if (named := super().run_folder()) or not self.folder_suffix() or self.model is None:
            return named
        name = Path(getattr(self.model, "source", self.model)).resolve().name
        adapter = Path(self.adapter).resolve().parts[-2:] if self.adapter else ()
        return DefaultFolder(f"cubes/{'-'.join([name, *adapter])}{self.folder_suffix()}")


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingCommand(ModelCommand):
    """A command that trains adapters, which is done on this machine and on a plain model."""

    adapter: None = fixed(None)
    allow_other_base: bool = fixed(False)
    remote: bool = fixed(False)
    deadline: float = fixed(Loading.deadline)
