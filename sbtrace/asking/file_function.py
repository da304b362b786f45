"""Load a function of the user's, which a flag names as FILE.py:FUNCTION."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from store import InputError


@dataclass(frozen=True)
class FileFunction:
    """A function in a file. It carries the file's source, so a Dask worker needs no copy of it."""

    path: str
    source: bytes
    name: str

    @classmethod
    def at(cls, address: str, flag: str) -> Self:
        """Run the file, and find the function. Messages call it by `flag`, such as "grader"."""
        path, _, name = address.rpartition(":")
        if not path or not name.isidentifier():
            raise InputError(f"--{flag} must be FILE.py:FUNCTION, and it is {address!r}.")
        try:
            source = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read the {flag} {path}: {error.strerror}. Check it."
            ) from error
        try:
            module = _module(path, source)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Running the {flag} {path} raised {error!r}. Fix that file."
            ) from error
        if not callable(getattr(module, name, None)):
            have = ", ".join(
                key for key, value in vars(module).items() if inspect.isfunction(value)
            )
            raise InputError(
                f"{path} has no function {name!r}. Name one that it has: {have or 'none'}."
            )
        return cls(path, source, name)

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(_module(self.path, self.source), self.name)

    @property
    def text(self) -> str:
        """The file's source, whatever its encoding and line ends."""
        return decode_source(self.source)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@cache
def _module(path: str, source: bytes) -> ModuleType:
    module = ModuleType(f"sbtrace_own_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # A dataclass looks its module up there.
    exec(compile(source, path, "exec"), vars(module))
    return module
