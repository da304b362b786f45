"""List each command's flags and positional arguments, by what its parser makes of them.

No command is run. Whether a flag is a parameter of the command's function or a field of a
dataclass makes no difference to the facts.
"""

import contextlib
import io
import runpy
import sys
import warnings
from typing import get_args
from unittest import mock

from cyclopts import CycloptsError

from jobs.cli import make_app


def collect(_model):
    """Return the facts about `sbtrace` and each of its commands."""
    app = make_app()
    facts = {"sbtrace": [f"accepts {name}" for name in app] + _as_module("jobs", "sbtrace")}
    for name in app:
        if not name.startswith("-"):
            facts[f"sbtrace {name}"] = _as_module(f"jobs.{name}", f"sbtrace {name}")
            facts[f"sbtrace {name}"] += _of_command(app, name)
    return facts


def _as_module(module, command):
    """Check that `python -m MODULE --help` prints the help of the command."""
    with (
        mock.patch.object(sys, "argv", [module, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit, ImportError),
        warnings.catch_warnings(action="ignore"),  # runpy warns of a module that is imported.
    ):
        runpy.run_module(module, run_name="__main__")
    return [f"runs as python -m {module}"] if command in printed.getvalue() else []


def _of_command(app, command):
    collection = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    arguments = dict(_leaves([one for one in collection if not one.keys]))
    required = {path: _samples(one)[0] for path, one in arguments.items() if one.required}

    def parsed(given):
        """Return every argument's value after parsing these words, or {} if they are refused."""
        words = [word for path in arguments for word in (required | given).get(path, [])]
        try:
            bound = app.parse_args([command, *words], exit_on_error=False, print_error=False)[1]
        except CycloptsError:
            return {}
        bound.apply_defaults()
        return {path: _value_at(bound.arguments, path) for path in arguments}

    tried = {
        (path, " ".join(words)): parsed({path: words})
        for path, one in arguments.items()
        for words in _samples(one)
    }
    bare, facts = parsed({}), []
    for path, one in arguments.items():
        name = one.name if one.index is None else f"argument {one.index + 1}"
        where = "" if one.index is None else f", for {name}"
        facts += [
            f"reads {words} as {values[path]!r}{where}"
            for (given, words), values in tried.items()
            if given == path and values
        ]
        # A dataclass of flags gets its default instance only while none of its flags is given.
        # After that it gets its class's defaults, so the default is read beside every other flag.
        others = [bare, *(values for (given, _), values in tried.items() if given != path)]
        defaults = " or ".join(sorted({repr(values[path]) for values in others if values}))
        facts.append(f"requires {name}" if one.required else f"{name} defaults to {defaults}")
    return facts


def _leaves(arguments, above=()):
    """Yield each argument that a user can type, with the path to its value."""
    for one in arguments:
        path = (*above, one.field_info.name)
        if one.children:
            yield from _leaves(one.children, path)
        elif one.parse:
            yield path, one


def _value_at(bound, path):
    value = bound[path[0]]
    for name in path[1:]:
        value = getattr(value, name)
    return list(value) if isinstance(value, tuple) else value


def _samples(argument):
    """Return command-line words for each spelling of an argument and each kind of value."""
    if argument.is_flag() or argument.hint == bool | None:
        return [[name] for name in argument.names]
    values = [["0.5" if float in (argument.hint, *get_args(argument.hint)) else "20"]]
    if choices := argument.get_choices():
        values = [[choice] for choice in choices]
    # A flag that can only be repeated would leave the second word to a positional argument.
    takes_several = argument.index is not None or argument.parameter.consume_multiple
    if argument.token_count()[1] and takes_several:
        values.append(["one", "two"])
    if argument.parameter.allow_leading_hyphen:
        values.append(["-2,last"])
    flags = [[name] for name in argument.names if name.startswith("-")]
    starts = flags if argument.index is None else [[], *flags]
    return [[*start, *value] for start in starts for value in values]
