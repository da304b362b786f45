"""The `sbtrace` command line, which is made from the commands' options."""

import inspect
import io
import logging
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from importlib.metadata import version
from typing import Annotated, Any, Literal, TextIO, cast

from cyclopts import App, Group, Parameter

from jobs import QUESTIONS, command_named
from jobs.command import Command
from jobs.output import flags_of, print_json, print_shown, with_flags
from store import InputError
from store.options import REQUIRED

_JSON = Parameter(name="--json", help="Print one JSON object and nothing else.")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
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
        if parsed := make_app()(arguments):  # There is nothing after --help.
            command, as_json = parsed
            with redirect_stderr(cast(TextIO, _Optional(sys.stderr))):
                _deliver(command, as_json, shlex.join(["sbtrace", *arguments]))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        raise SystemExit(1) from None
    except (InputError, OSError) as error:
        print(f"Error: {with_flags(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)


def run(command: str) -> None:
    """Run one command with this process's arguments, for `python -m jobs.COMMAND`."""
    main([command, *sys.argv[1:]])


def _deliver(command: Command, as_json: bool, command_line: str) -> None:
    """Every file is written before anything is printed, since a reader of the output may leave."""
    result = command.run(command_line)
    if report := getattr(command, "report", None):
        print(f"Report: {report}", file=sys.stderr)
    if as_json:
        print_json(command.summary(result))
    else:
        print_shown(command.shown(result))
    sys.stdout.flush()
    if command.failed(result):
        raise SystemExit(1)


def make_app() -> App:
    """Make the parser. Calling it gives a command, and whether --json was asked for."""
    app = App(
        name="sbtrace",
        help="Find out whether a model sandbags, and whether a probe reads that or the request.",
        version=lambda: version("sbtrace"),
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, (question, names) in enumerate(QUESTIONS.items()):
        group = Group(question, sort_key=place)
        for order, name in enumerate(names):
            app.command(_parser(command_named(name)), name=name, group=group, sort_key=order)
    app["--help"].group = app["--version"].group = Group("About sbtrace", sort_key=len(QUESTIONS))
    return app


def _parser(command: type[Command]) -> Callable[..., tuple[Command, bool]]:
    """Return a function that has the command's options as its parameters, for cyclopts to call."""
    declared = command.declared()
    positional = [name for name, one in declared.items() if one.positional]

    def parse(*words: str, as_json: bool = False, **given: Any) -> tuple[Command, bool]:
        if positional and declared[positional[0]].several:
            given[positional[0]] = words
        else:
            given |= dict(zip(positional, words, strict=False))
        # A list of texts may be read as prompts, and a tuple always holds sources.
        given = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        return command(**given, **({"progress": True} if "progress" in declared else {})), as_json

    parameters = [
        _parameter(command, name) for name, one in declared.items() if not one.python_only
    ]
    parameters.sort(key=lambda p: (p.kind, command.__mro__.index(_declaring(command, p.name))))
    parameters.append(
        inspect.Parameter(
            "as_json",
            inspect.Parameter.KEYWORD_ONLY,
            default=False,
            annotation=Annotated[bool, _JSON],
        )
    )
    vars(parse)["__signature__"] = inspect.Signature(parameters)
    parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    parse.__doc__ = with_flags(command.__doc__ or "")
    return parse


def _parameter(command: type[Command], name: str) -> inspect.Parameter:
    option, default = command.declared()[name], command.defaults()[name]
    hint: Any = Literal[option.choices] if option.choices else option.parse
    settings: dict[str, Any] = {"help": with_flags(option.help), "json_list": False}
    kind: Any = inspect.Parameter.KEYWORD_ONLY
    if option.positional and option.several:
        kind, default = inspect.Parameter.VAR_POSITIONAL, REQUIRED
    elif option.positional:
        kind = inspect.Parameter.POSITIONAL_ONLY
    else:
        settings |= {
            "name": [f"--{flag}" for flag in flags_of(name, option)],
            "allow_leading_hyphen": option.negative,
            "consume_multiple": option.several,
        }
        if heading := vars(_declaring(command, name)).get("heading"):
            settings["group"] = heading
        if option.several or option.repeated:  # Where the flag is not given, nothing is passed on.
            hint, default = list[str], None
    if hint is bool and default is None:
        settings["negative"] = f"--no-{name}"
    return inspect.Parameter(
        name,
        kind,
        default=inspect.Parameter.empty if default is REQUIRED else default,
        annotation=Annotated[hint | None if default is None else hint, Parameter(**settings)],
    )


def _declaring(command: type[Command], name: str) -> type:
    return next(one for one in command.__mro__ if name in inspect.get_annotations(one))


class _Optional:
    """A stream whose reader may leave, as `2>&1 | head` does, without ending the run."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Stderr(logging.Handler):
    """Prints to whatever `sys.stderr` is now, since a running progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + with_flags(record.getMessage()), file=sys.stderr)
