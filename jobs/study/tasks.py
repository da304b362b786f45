"""Turn a study's steps into tasks. A task is one step on one model, as a command."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import COMMANDS, command_named
from jobs.command import Command, ModelCommand
from jobs.output import flags_of
from jobs.study.file import Flags, Reference, Study, Value, one_of, within
from sbtrace.options import Loading
from store import InputError
from store.options import REQUIRED, Option
from store.outputs import SUFFIXES

# No step or model can have a name that begins with an underscore.
_NO_MODEL = "_all"
_CHOSEN_BY_THE_STUDY = ("model", "out", "keep", "report", "json", "overwrite")


class Interface:
    """A command's options, under the keys that a study gives them."""

    def __init__(self, name: str) -> None:
        self.name, self.kind = name, command_named(name)
        self.options = {
            key: (keyword, option)
            for keyword, option in self.kind.declared().items()
            if not option.python_only
            for key in flags_of(keyword, option)
        }
        # A name for the single file that each of these keys writes.
        self.files = {
            key: key + SUFFIXES[option.writes][0]
            for key, (_, option) in self.options.items()
            if option.writes
        }

    def takes_model(self, flags: Mapping[str, Any]) -> bool:
        """Tell whether it needs a model. An optional positional argument stands in for that."""
        given = (self.options[key] for key in flags if key in self.options)
        stored = any(one.positional and not self._is_required(name) for name, one in given)
        return "model" in self.options and not stored

    def command(self, flags: Mapping[str, Sequence[str | bool]]) -> Command:
        keywords = {"progress": True} if "progress" in self.kind.declared() else {}
        for key, values in flags.items():
            keyword, option = self.options[one_of(key, self.options, f"flag of {self.name}")]
            keywords[keyword] = _value(key, option, values)
        for key, (keyword, _) in self.options.items():
            if self._is_required(keyword) and keyword not in keywords:
                raise InputError(f'{self.name} needs {key} = "…". Add it.')
        return self.kind(**keywords)

    def command_line(self, flags: Mapping[str, Sequence[str | bool]]) -> str:
        """Write out the same command for a shell. No value can be taken for a flag."""
        words = ["sbtrace", self.name]
        for key in (key for key, (_, one) in self.options.items() if one.positional):
            paths = map(str, flags.get(key, ()))
            words += [f"./{path}" if path.startswith("-") else path for path in paths]
        for key, values in flags.items():
            option = self.options[key][1]
            if option.parse is bool:
                words.append(f"--{key}" if _value(key, option, values) else f"--{key}=false")
            elif not option.positional:
                listed = values if option.several or option.repeated else [_joined(values)]
                words += [f"--{key}={value}" for value in listed]
        return shlex.join([*words, "--json"])

    def _is_required(self, keyword: str) -> bool:
        return self.kind.defaults()[keyword] is REQUIRED


def _value(key: str, option: Option, values: Sequence[str | bool]) -> Any:
    """Give a key's values the type that its flag would."""
    if option.parse is bool:
        if (word := _joined(values).lower()) not in ("true", "false"):
            raise InputError(f"{key} takes true or false, and it is {word!r}.")
        return word == "true"
    if any(isinstance(value, bool) for value in values):
        raise InputError(f"{key} takes neither true nor false. Give it a value.")
    if option.several or option.repeated:
        return tuple(values)
    if option.positional and len(values) > 1:
        raise InputError(f"{key} takes one value, and it has {len(values)}. Choose one.")
    try:
        return option.parse(_joined(values))
    except ValueError:
        kind = "a whole number" if option.parse is int else "a number"
        raise InputError(f"{key} takes {kind}, and it is {_joined(values)!r}.") from None


def _joined(values: Sequence[str | bool]) -> str:
    return ",".join(map(str, values))


@dataclass(frozen=True, eq=False)
class Task:
    """One run of a command.

    Attributes:
        step: The step's name.
        model: The model's name in the study, or None for a step that runs once.
        interface: The step's kind of command.
        flags: The step's flags and its model's, as the file has them.
        needs: The tasks whose output it reads, each with the name of that file or folder.
        folder: Where it writes.
        outputs: The name of the file or folder that each flag writes there.
        command: The command, with all of that filled in.
        line: The same, as a shell would take it.
    """

    step: str
    model: str | None
    interface: Interface
    flags: Flags
    needs: list[tuple["Task", str]]
    folder: Path
    outputs: dict[str, str]
    command: Command
    line: str

    def __str__(self) -> str:
        return f"{self.step} on {self.model}" if self.model else self.step

    def refers_in(self, *flags: str) -> bool:
        """Tell whether any of these flags names what an earlier step writes."""
        return bool(_references({key: self.flags.get(key, []) for key in flags}))

    @property
    def loads(self) -> tuple[str, Loading] | None:
        """The model that the command asks for, and how."""
        if not (name := getattr(self.command, "model", None)):
            return None
        return name, Loading.of(self.command)


Made = dict[str, dict[str | None, Task]]  # by step, and then by model


def tasks_of(study: Study, out: Path) -> list[Task]:
    """Return the tasks in the order of their steps, after checking every flag and reference."""
    made: Made = {}
    for step, written in study.steps.items():
        with within(f"step {step}"):
            flags = dict(written)
            name = " ".join(map(str, flags.pop("command")))
            interface = Interface(one_of(name, [c for c in COMMANDS if c != "run"], "command"))
            chosen = flags.pop("models", None)
            _check_references(flags, made)
            tasks = {}
            for model in _models(study, interface, flags, chosen, made):
                loading = study.models[model] if model and interface.takes_model(flags) else {}
                _check_references(loading, made)
                folder = out / step / (model or _NO_MODEL)
                tasks[model] = _task(step, model, interface, flags, loading, folder, made)
            made[step] = tasks
    return [task for tasks in made.values() for task in tasks.values()]


def _references(flags: Flags) -> list[Reference]:
    return [one for values in flags.values() for one in values if isinstance(one, Reference)]


def _check_references(flags: Flags, made: Made) -> None:
    for reference in _references(flags):
        one_of(reference.step, made, "value or earlier step")
        if ".." in Path(reference.inside).parts or Path(reference.inside).is_absolute():
            raise InputError(f"{reference.inside} is outside @{reference.step}. Name its own step.")


def _models(
    study: Study, interface: Interface, flags: Flags, chosen: list[Value] | None, made: Made
) -> list[str] | list[None]:
    """Choose a step's models: by default, all those that have what it reads."""
    read = [made[r.step] for r in _references(flags) if not r.model and None not in made[r.step]]
    if not (read or interface.takes_model(flags)):
        if chosen:
            raise InputError("It reads nothing that differs by model. Drop models.")
        return [None]
    if chosen:
        return [one_of(name, study.models, "model of this study") for name in chosen]
    if models := [name for name in study.models if all(name in tasks for tasks in read)]:
        return models
    raise InputError(
        "No model has all that it reads. Name each one, as in @STEP:MODEL."
        if read
        else 'It needs a model. Add a table [models] with NAME = "MODEL".'
    )


def _task(
    step: str,
    model: str | None,
    interface: Interface,
    flags: Flags,
    loading: Flags,
    folder: Path,
    made: Made,
) -> Task:
    outputs = _outputs(interface, flags)
    if not issubclass(interface.kind, ModelCommand):  # It reads only the model's tokenizer.
        loading = {key: values for key, values in loading.items() if key in interface.options}
    flags = loading | flags
    needs: list[tuple[Task, str]] = []
    line: dict[str, list[str | bool]] = {}
    for key in (key for key in flags if key not in interface.files):
        line[key] = []
        for value in flags[key]:
            if isinstance(value, Reference):
                found = _referred(value, model, made)
                needs += found
                line[key] += [str(task.folder / name / value.inside) for task, name in found]
            else:
                line[key].append(value)
    line |= {key: [str(folder / name)] for key, name in outputs.items()}
    command, typed = interface.command(line), interface.command_line(line)
    return Task(step, model, interface, flags, needs, folder, outputs, command, typed)


def _outputs(interface: Interface, flags: Flags) -> dict[str, str]:
    """Name what a step writes. It always writes its store and its report, and others if asked."""
    optional = [key for key in interface.files if key != "report"]
    for key, values in flags.items():
        if key in optional and values not in ([True], [False]):
            raise InputError(f"The study names its files itself. Write {key} = true.")
        if key in _CHOSEN_BY_THE_STUDY and key not in optional:
            hint = ", and choose among [models] with models = […]" if key == "model" else ""
            raise InputError(f"The study sets {key} itself. Drop it{hint}.")
    folder = interface.kind.folder_option
    stores = {folder: folder} if folder and interface.takes_model(flags) else {}
    unwanted = [key for key in optional if flags.get(key) != [True]]
    return stores | {key: name for key, name in interface.files.items() if key not in unwanted}


def _referred(reference: Reference, own: str | None, made: Made) -> list[tuple[Task, str]]:
    """Return each task that a reference means, with the name of the output."""
    tasks = made[reference.step]
    if reference.model == "*" or (None in tasks and not reference.model):
        found = list(tasks.values())
    else:
        models = [name for name in tasks if name]
        found = [tasks[one_of(reference.model or own, models, f"model of step {reference.step}")]]
    if reference.flag not in (outputs := found[0].outputs):
        written = ", ".join(f"@{reference.step}.{key}" for key in outputs) or "nothing"
        asked = reference.flag in found[0].interface.files
        raise InputError(
            f"Step {reference.step} has no {reference.flag}. It writes {written}. "
            + (f"Give it {reference.flag} = true." if asked else "Refer to one that is written.")
        )
    return [(task, outputs[reference.flag]) for task in found]
