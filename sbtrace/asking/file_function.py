"""Load a function of the user's, which an option names as FILE.py:FUNCTION."""

import inspect
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from store import InputError

_loading = threading.RLock()  # The threads of a Dask worker may all get the function at once.


@dataclass(frozen=True)
class FileFunction:
    """A function in a file. It carries the file's source, so a Dask worker needs no copy of it.

    sbtrace cannot see what else the file reads, so each `FileFunction` runs it afresh: once in this
    process, and once in each process that it is sent to.
    """

    path: str
    source: bytes
    name: str
    module_name: str = field(default_factory=lambda: f"sbtrace_own_{uuid.uuid4().hex}")

    @classmethod
    def at(cls, address: str, role: str) -> Self:
        """Run the file, and find the function. Messages call it by its `role`, such as "grader"."""
        path, _, name = address.rpartition(":")
        if not path or not name.isidentifier():
            raise InputError(f"The {role} must be FILE.py:FUNCTION, and it is {address!r}.")
        try:
            found = cls(path, Path(path).expanduser().read_bytes(), name)
        except OSError as error:
            raise InputError(
                f"Cannot read the {role} {path}: {error.strerror}. Check it."
            ) from error
        try:
            module = found._module()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Running the {role} {path} raised {error!r}. Fix that file."
            ) from error
        if not callable(getattr(module, name, None)):
            have = ", ".join(
                key for key, value in vars(module).items() if inspect.isfunction(value)
            )
            raise InputError(
                f"{path} has no function {name!r}. Name one that it has: {have or 'none'}."
            )
        weakref.finalize(found, sys.modules.pop, found.module_name, None)  # It may hold a model.
        return found

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(self._module(), self.name)

    @property
    def text(self) -> str:
        """The file's source, whatever its encoding and line ends."""
        return decode_source(self.source)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def _module(self) -> ModuleType:
        with _loading:
            if self.module_name not in sys.modules:
                # It is listed before it runs, because a dataclass looks its module up there.
                module = sys.modules[self.module_name] = ModuleType(self.module_name)
                module.__file__ = self.path
                try:
                    exec(compile(self.source, self.path, "exec"), vars(module))
                except BaseException:
                    del sys.modules[self.module_name]
                    raise
            return sys.modules[self.module_name]
