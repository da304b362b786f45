"""Turn a study's steps into tasks. A task is one step on one model, as a whole command line."""

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import cli, output
from jobs.options import LOADING, Loading
from jobs.study.commands import Command
from jobs.study.file import Flags, Reference, Study, Value, one_of, within
from store import InputError

# No step or model can have a name that begins with an underscore.
_NO_MODEL = "_all"
_CHOSEN_BY_THE_STUDY = ("model", "out", "keep", "report", "json", "overwrite")


@dataclass(frozen=True, eq=False)
class Task:
    """One run of a command.

    Attributes:
        step: The step's name.
        model: The model's name in the study, or None for a step that runs once.
        command: The step's command.
        flags: The step's flags and its model's, as the file has them.
        needs: The tasks whose output it reads, each with the name of that file or folder.
        folder: Where it writes.
        outputs: The name of the file or folder that each flag writes there.
        line: The command line, as a shell would take it.
        positional: The positional arguments that the parser makes of that.
        keywords: Its keyword arguments.
    """

    step: str
    model: str | None
    command: Command
    flags: Flags
    needs: list[tuple["Task", str]]
    folder: Path
    outputs: dict[str, str]
    line: str
    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.step} on {self.model}" if self.model else self.step

    def refers_in(self, *flags: str) -> bool:
        """Tell whether any of these flags names what an earlier step writes."""
        return bool(_references({key: self.flags.get(key, []) for key in flags}))

    @property
    def loads(self) -> tuple[str, Loading] | None:
        """The model that the command will ask for, and how."""
        name = self.keywords.get("model")
        return (name, self.keywords.get("loading", LOADING)) if name else None

    def call(self, **replaced: Any) -> dict[str, Any]:
        """Run the command. Return its JSON `result`, and its report's `headline` and `warning`."""
        collection: dict[str, Any] = {"headline": "", "warning": ""}
        line, collecting = cli.command_line.set(self.line), output.collected.set(collection)
        try:
            with redirect_stdout(sys.stderr):  # A user's grader may print.
                self.command.function(*self.positional, **self.keywords | replaced)
        finally:
            cli.command_line.reset(line)
            output.collected.reset(collecting)
        return collection


Made = dict[str, dict[str | None, Task]]  # by step, and then by model


def tasks_of(study: Study, out: Path) -> list[Task]:
    """Return the tasks in the order of their steps, after checking every flag and reference."""
    made: Made = {}
    for step, written in study.steps.items():
        with within(f"step {step}"):
            flags = dict(written)
            name = " ".join(map(str, flags.pop("command")))
            command = Command(one_of(name, [c for c in cli.COMMANDS if c != "run"], "command"))
            chosen = flags.pop("models", None)
            _check_references(flags, made)
            tasks = {}
            for model in _models(study, command, flags, chosen, made):
                loading = study.models[model] if model and command.takes_model(flags) else {}
                _check_references(loading, made)
                folder = out / step / (model or _NO_MODEL)
                tasks[model] = _task(step, model, command, flags, loading, folder, made)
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
    study: Study, command: Command, flags: Flags, chosen: list[Value] | None, made: Made
) -> list[str] | list[None]:
    """Choose a step's models: by default, all those that have what it reads."""
    read = [made[r.step] for r in _references(flags) if not r.model and None not in made[r.step]]
    if not (read or command.takes_model(flags)):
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
    command: Command,
    flags: Flags,
    loading: Flags,
    folder: Path,
    made: Made,
) -> Task:
    outputs = _outputs(command, flags)
    flags = {key: values for key, values in loading.items() if key in command.arguments} | flags
    needs: list[tuple[Task, str]] = []
    line: dict[str, list[str | bool]] = {}
    for key in (key for key in flags if key not in command.files):
        line[key] = []
        for value in flags[key]:
            if isinstance(value, Reference):
                found = _referred(value, model, made)
                needs += found
                line[key] += [str(task.folder / name / value.inside) for task, name in found]
            else:
                line[key].append(value)
    line |= {key: [str(folder / name)] for key, name in outputs.items()}
    line["json"] = [True]
    words = command.words(line)
    typed = shlex.join(["sbtrace", *words])
    return Task(step, model, command, flags, needs, folder, outputs, typed, *command.parse(words))


def _outputs(command: Command, flags: Flags) -> dict[str, str]:
    """Name what a step writes. It always writes its store and its report, and others if asked."""
    optional = [key for key in command.files if key != "report"]
    for key, values in flags.items():
        if key in optional and values not in ([True], [False]):
            raise InputError(f"The study names its files itself. Write {key} = true.")
        if key in _CHOSEN_BY_THE_STUDY and key not in optional:
            hint = ", and choose among [models] with models = […]" if key == "model" else ""
            raise InputError(f"The study sets {key} itself. Drop it{hint}.")
    stores = {key: key for key in command.stores if command.takes_model(flags)}
    unwanted = [key for key in optional if flags.get(key) != [True]]
    return stores | {key: name for key, name in command.files.items() if key not in unwanted}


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
        asked = reference.flag in found[0].command.files
        raise InputError(
            f"Step {reference.step} has no {reference.flag}. It writes {written}. "
            + (f"Give it {reference.flag} = true." if asked else "Refer to one that is written.")
        )
    return [(task, outputs[reference.flag]) for task in found]
