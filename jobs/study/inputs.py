"""Digest everything that a task's result depends on, so that a change to any of it shows."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jobs.files import possible_paths
from jobs.reading import READING, Reading
from jobs.study.models import Models
from jobs.study.tasks import Task
from sbtrace.loading.digests import file_digest
from sbtrace.prompts import read_sources

# These flags are followed in other ways, or hold text that could be mistaken for a path.
_NOT_FILES = ("model", "prompts", "sources", "scheduler", "template", "columns", "keywords")


class Inputs:
    """Digests the inputs of one run's tasks. It reads each set of prompts once."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._prompts: dict[str, str] = {}

    def digest(self, task: Task, needed: list[str]) -> str:
        """Digest a task's inputs. `needed` has the digest of each output that it refers to."""
        flags = {
            key: [one if isinstance(one, str | bool) else asdict(one) for one in values]
            for key, values in task.flags.items()
        }
        paths = set(possible_paths([text for _, text in texts(task)]))
        named = {path: _of_text(path) for path in paths}
        read = [needed, named, self.prompts(task), self._model(task)]
        return _digest([task.command.name, flags, *read, _of_sbtrace()])

    def prompts(self, task: Task) -> str:
        """Digest the prompts as they are read, which covers data sets on the Hub too."""
        reading = next((one for one in task.keywords.values() if isinstance(one, Reading)), READING)
        sources = (*(task.positional if "sources" in task.flags else ()), *(reading.prompts or ()))
        asked = json.dumps([sources, reading.reading()])
        if sources and asked not in self._prompts:
            found = read_sources(sources, **reading.reading())
            content = [[one.roles, one.unused, list(map(vars, one.rows))] for one in found]
            self._prompts[asked] = _digest(content)
        return self._prompts.get(asked, "")

    def _model(self, task: Task) -> list[Any]:
        if task.loads is None:
            return []
        model = self._models.find(*task.loads)
        return [model.source, model.revision, model.adapter_identity, model.options.dtype]


def texts(task: Task) -> Iterator[tuple[str, str]]:
    """Yield each flag with each of its values that may name a file of the user's."""
    for key, values in task.flags.items():
        if key not in _NOT_FILES:
            yield from ((key, value) for value in values if isinstance(value, str))


def local_path(text: str) -> Path | None:
    """Return the file or folder that a text names, if there is one."""
    # Unlike Path's, these functions take any text without raising.
    path = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def path_digest(path: Path) -> str:
    """Digest the content of a file, or of every file below a folder."""
    if path.is_file():
        return file_digest(path).hex()
    found = [
        Path(folder, name)
        for folder, _, names in os.walk(path, followlinks=True)
        if Path(folder).name != "__pycache__"
        for name in names
    ]
    # A lock is an empty file, which comes and goes.
    kept = [one for one in found if one.is_file() and one.stat().st_size]
    return _digest({one.relative_to(path).as_posix(): file_digest(one).hex() for one in kept})


def _of_text(text: str) -> str:
    if path := local_path(text):
        return path_digest(path)
    # Nothing cheap shows that a store elsewhere is unchanged, so its step is never skipped.
    return uuid.uuid4().hex if "://" in text and not text.startswith("file://") else ""


@cache
def _of_sbtrace() -> list[str]:
    """Digest sbtrace's code and built-in prompts. Two commits may have one version number."""
    packages = ("sbtrace", "store", "analysis", "jobs")
    return [path_digest(Path(str(files(name)))) for name in packages]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
