"""The `sbtrace` command. Jobs import their libraries only when run, so that `--help` is quick."""

import io
import logging
import os
import re
import shlex
import sys
from contextvars import ContextVar
from importlib import import_module
from importlib.metadata import version

from cyclopts import App, Group, Parameter

# `--help` lists the commands under these questions.
QUESTIONS = {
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

# The command as it was typed, for a report to show.
command_line: ContextVar[str] = ContextVar("command_line", default="")


def make_app() -> App:
    app = App(
        name="sbtrace",
        help="Find out whether a sandbagging probe reads the request or the behaviour.",
        version=lambda: version("sbtrace"),
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, (question, names) in enumerate(QUESTIONS.items()):
        group = Group(question, sort_key=place)
        for order, name in enumerate(names):
            app.command(getattr(import_module(f"jobs.{name}"), name), group=group, sort_key=order)
    app["--help"].group = app["--version"].group = Group("About sbtrace", sort_key=len(QUESTIONS))
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    command_line.set(shlex.join(["sbtrace", *arguments]))
    # sbtrace says what it is loading. The libraries' advice, or their bars in a log, would bury it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe takes only one code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("sbtrace")
    handler = _Stderr()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        make_app()(arguments)
    except (ValueError, OSError) as error:
        from store import InputError

        if not isinstance(error, InputError | OSError):
            raise
        print(f"Error: {with_flags(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)


def with_flags(text: str) -> str:
    def flag(found: re.Match[str]) -> str:
        name, value = found[1].replace("_", "-"), found[2].strip("\"'")
        return f"--{name}" if value in ("", "True") else f"--{name} {shlex.quote(value)}"

    return re.sub(r"`(\w+)=([^`]*)`", flag, text)


def run(command: str) -> None:
    """Run one command with this process's arguments, for `python -m jobs.COMMAND`."""
    main([command, *sys.argv[1:]])


class _Stderr(logging.Handler):
    """Prints to whatever `sys.stderr` is now, since a running progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + with_flags(record.getMessage()), file=sys.stderr)
