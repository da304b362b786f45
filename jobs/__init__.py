"""The commands. Each module has one class, whose fields are the command's options."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jobs.command import Command

__all__ = ["call"]

# `--help` lists the commands under these questions.
QUESTIONS = {
    "Does my evaluation's score stand?": ("check",),
    "How are my prompts read?": ("prompts",),
    "Does the model sandbag?": ("elicit", "unlock"),
    "Can a probe read it, and what does the probe flag?": ("extract", "probe", "score"),
    "Does the probe read the request or the behaviour?": ("audit",),
    "Does the model use a direction, and where does the behaviour live?": ("sweep",),
    "Does it hold on another model, or after quantizing?": ("transfer", "compare"),
    "How well does a method do on models that are known to sandbag?": ("lock", "game"),
    "How do I run a whole study?": ("run",),
}
COMMANDS = tuple(name for names in QUESTIONS.values() for name in names)


def command_named(name: str) -> "type[Command]":
    if name not in COMMANDS:
        raise ValueError(f"There is no command {name!r}. There are {', '.join(COMMANDS)}.")
    return getattr(import_module(f"jobs.{name}"), f"{name.title()}Command")


def call(command: str, /, **options: Any) -> Any:
    """Run a command as the command line does, and return its result in place of printing it.

    Args:
        command: Its name, such as "sweep".
        **options: Its flags and its positional arguments, by their names in Python.

    Returns:
        What its analysis returns. `extract` gives the cube, and `prompts` and `run` their JSON.
    """
    return command_named(command)(**options).run()
