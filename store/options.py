"""Declare an option once: its default, its help, its limits and its flag.

The options of a function or a command are the fields of a frozen dataclass. Its Python signature
and docstring, its command line and its keys in a study's file are all made from those fields.
Modules of options import nothing heavy, so that `--help` is quick.
"""

import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import wraps
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeVar, cast

from store.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Option:
    """What is declared about an option, beside its name and its default.

    Attributes:
        help: What it does, for `--help` and for docstrings. It names other options as messages do.
        parse: The type of its value on a command line. Python callers may give richer ones.
        flags: Its names on a command line, if they are not the option's own name.
        positional: Whether a command line gives it without a flag.
        several: Whether one flag takes several words.
        repeated: Whether the flag may be repeated, with one word each time.
        negative: Whether its value may begin with a hyphen, as -2,last does.
        python_only: Whether it has no flag.
        choices: The only values that it takes, apart from a default of None.
        above: A number that it must exceed.
        below: A number that it must stay under.
        least: The smallest number that it takes.
        most: The largest.
        writes: The kind of single file that it names for writing, as in `store.outputs`.
    """

    help: str
    parse: type
    flags: tuple[str, ...] = ()
    positional: bool = False
    several: bool = False
    repeated: bool = False
    negative: bool = False
    python_only: bool = False
    choices: tuple[str, ...] = ()
    above: float | None = None
    below: float | None = None
    least: float | None = None
    most: float | None = None
    writes: str = ""

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"`{name}=` cannot be {value!r}. Give {' or '.join(self.choices)}.")
        if self.parse not in (int, float):
            return
        number = isinstance(value, Integral if self.parse is int else Real)
        if not (number and self._allows(value)):
            raise InputError(f"`{name}=` must be {self._range()}, and it is {value!r}.")

    def _allows(self, value: float) -> bool:
        return (
            -math.inf < value < math.inf
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
            and (self.least is None or value >= self.least)
            and (self.most is None or value <= self.most)
        )

    def _range(self) -> str:
        limits = {
            "above": self.above,
            "at least": self.least,
            "below": self.below,
            "at most": self.most,
        }
        listed = " and ".join(f"{word} {n:,}" for word, n in limits.items() if n is not None)
        return f"{'a whole number' if self.parse is int else 'a number'}{listed and ', '}{listed}"


def option(default: Any, help: str, *, parse: type | None = None, **declared: Any) -> Any:
    """Declare a field of `Options`. Unless `parse` says, a flag has the default's type, or text.

    An option whose default is `REQUIRED` must be given.
    """
    parse = parse or (type(default) if isinstance(default, bool | int | float) else str)
    return field(default=default, metadata={"option": Option(help=help, parse=parse, **declared)})


def fixed(value: Any) -> Any:
    """Withdraw an inherited option that does not apply, and hold it at this value."""
    return field(default=value, init=False)


REQUIRED = MISSING


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The base of every set of options. Making one checks each value against its declaration."""

    heading: ClassVar[str] = ""  # under which `--help` lists the options that a class declares

    def __post_init__(self) -> None:
        for name, one in self.declared().items():
            value = getattr(self, name)
            if value is not None or self.defaults()[name] is not None:
                one.check(name, value)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in fields(cls) if "option" in f.metadata}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {f.name: f.default for f in fields(cls) if "option" in f.metadata}

    @classmethod
    def with_default(cls, name: str, default: Any) -> Any:
        """Declare one of these options again in a subclass, with another default."""
        return field(default=default, metadata={"option": cls.declared()[name]})

    @classmethod
    def of(cls, other: "Options", **changes: Any) -> Self:
        """Make these options from those of the same names in another set."""
        shared = {f.name for f in fields(cls) if f.init} & {f.name for f in fields(other)}
        return cls(**{name: getattr(other, name) for name in shared} | changes)

    def as_keywords(self, kind: "type[Options] | None" = None, **changes: Any) -> dict[str, Any]:
        """Return the values as keyword arguments: all of them, or those that `kind` declares."""
        return {name: getattr(self, name) for name in (kind or self).declared()} | changes

    def changed(self) -> list[str]:
        """Name the options that are not at their defaults."""
        values = ((name, getattr(self, name), usual) for name, usual in self.defaults().items())
        return [name for name, value, usual in values if not _same(value, usual)]


def _same(value: Any, default: Any) -> bool:
    if isinstance(value, tuple):  # Its members may be arrays, which do not compare as values do.
        return value == default == ()
    return isinstance(value, str | Real | None) and bool(value == default)


def takes(options: type[Options]) -> Callable[[Function], Function]:
    """Show a function's `**keywords` as these options, in its signature and in its docstring.

    The docstring's `Args` describe the function's other arguments, and `Returns` follows them.
    """

    def described(function: Function) -> Function:
        signature = inspect.signature(function)
        own = {name: p for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        added = {name: one for name, one in options.declared().items() if name not in own}
        keywords = [_parameter(name, options.defaults()[name]) for name in added]
        signature = signature.replace(parameters=[*own.values(), *keywords])

        @wraps(function)
        def checked(*arguments: Any, **given: Any) -> Any:
            try:
                signature.bind(*arguments, **given)
            except TypeError as error:  # It would otherwise name the class of the options.
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(*arguments, **given)

        vars(checked)["__signature__"] = signature
        start, returns, end = inspect.cleandoc(function.__doc__ or "").partition("\n\nReturns:")
        checked.__doc__ = f"{start}\n{_arguments(added)}{returns}{end}"
        return cast(Function, checked)

    return described


def _parameter(name: str, default: Any) -> inspect.Parameter:
    default = inspect.Parameter.empty if default is REQUIRED else default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


def _arguments(options: Mapping[str, Option]) -> str:
    texts = {
        name: f"{one.help} One of {', '.join(one.choices)}." if one.choices else one.help
        for name, one in options.items()
    }
    return "\n".join(
        textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in texts.items()
    )
