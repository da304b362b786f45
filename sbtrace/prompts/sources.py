"""Find the files, data sets and DataFrames that the user names, and read their records."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from sbtrace.prompts.builtin import BUILT_IN
from sbtrace.prompts.formats import READERS, read_file
from sbtrace.prompts.hub import SHORT_NAMES, is_hub_name, read_hub
from sbtrace.prompts.logs import read_log
from sbtrace.prompts.memory import holds_records, is_dataset, read_dataset, read_frame, read_list
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source, listing, notice, numbered
from store import InputError

Sources: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Sequence[Sources | Mapping[str, Any]]"

# This matches a text that starts like a path, or ends in an extension and perhaps a #SCORER.
PATH_LIKE = re.compile(
    r"^(~|\.{0,2}/|[A-Za-z]:\\)|\w\.[A-Za-z]\w{1,7}(#[\w/-]+)?\s*$|^\S+/[^\s\d]\S*$"
)

PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements|dataset_infos?)(\.\w+)*"
    r"|(readme|licen[cs]e)[-_].*|~\$.*"
    r"|(results_\d{4}-\d\d-\d\dT.*|logs|eval-set)\.json",  # Evaluations write these summaries.
    re.IGNORECASE,
)


def open_sources(sources: Sources, options: ReadOptions) -> Iterator[Source]:
    """Yield a source for each file, data set or DataFrame, in the order given."""
    given = list(_flatten(sources))
    if not given:
        raise InputError("No prompts were given. Name a file, a folder or a built-in set.")
    names = [Path(_parts(one)[1]).name for one in given if isinstance(one, str)]
    for one in given:
        if not isinstance(one, str):
            yield one()
            continue
        condition, place, scorer = _parts(one)
        name = place if names.count(Path(place).name) > 1 else Path(place).name
        for source in _open(place, name, options):
            yield replace(read_log(source, scorer), condition=condition)


def _parts(given: str) -> tuple[str, str, str]:
    """Split [CONDITION=]SOURCE[#SCORER] into its parts. A path that exists is never split."""
    splits = [("", given)]
    if named := re.fullmatch(r"(\w[\w .+-]*?) *= *(.+)", given):
        splits.append((named[1], named[2]))
    for condition, rest in splits:
        for place, _, scorer in ((rest, "", ""), rest.rpartition("#")):
            if _existing(place):
                return condition, place, scorer
    return *splits[-1], ""


def _existing(given: str) -> Path | None:
    path = os.path.expanduser(given)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110 (Path raises on a long name)


def _flatten(sources: Any) -> Iterator[str | Callable[[], Source]]:
    """Yield each name or path, and a function that reads each source that is in memory."""
    if isinstance(sources, pd.DataFrame):
        yield partial(read_frame, sources)
    elif is_dataset(sources):
        yield partial(read_dataset, sources)
    elif isinstance(sources, str | os.PathLike):
        yield os.fspath(sources)
    elif isinstance(sources, list) and (holds_records(sources) or _holds_texts(sources)):
        yield partial(read_list, sources)
    elif isinstance(sources, list | tuple):
        for one in sources:
            yield from _flatten(one)
    else:
        raise InputError(
            f"Cannot read prompts from a {type(sources).__name__}. Give a path, a name, a "
            "DataFrame, a Dataset, or a list of texts, records or conversations."
        )


def _holds_texts(given: list[Any]) -> bool:
    """Return whether a list of strings holds prompts. If any could be a source, all are sources."""
    if not all(isinstance(one, str) for one in given) or any(map(_could_be_source, given)):
        return False
    if not any(re.search(r"\S\s+\S|[?!。？！]", one) for one in given):
        return False  # Single words are more likely to be mistyped names.
    notice(f"Read the list's {len(given)} string(s) as prompts, since none of them names a file.")
    return True


def _could_be_source(given: str) -> bool:
    if len(given) > 4096 or "\n" in given:
        return False
    place = _parts(given)[1]
    if place in BUILT_IN or is_hub_name(place) or _existing(place):
        return True
    folder = place.rpartition("/")[0]
    return bool(PATH_LIKE.search(place) or (folder and _existing(folder)))


def _open(given: str, name: str, options: ReadOptions) -> Iterable[Source]:
    """Read a path if it exists, and otherwise a built-in set or a data set on the Hub."""
    if path := _existing(given):
        if given in BUILT_IN or given in SHORT_NAMES:
            notice(f"Reading {path.resolve()}, and not the prompts that sbtrace knows as {given}.")
        if path.is_dir():
            return _read_folder(path, name, options)
        return [read_file(path, name, options)]
    if given in BUILT_IN:
        return [replace(numbered(given, BUILT_IN[given]()), kind="built-in")]
    if is_hub_name(given):
        return [read_hub(given)]
    raise InputError(
        f"There is no file or folder {given[:300]!r}. Check the path, or give one of the names "
        f"{', '.join([*BUILT_IN, *SHORT_NAMES])}, mmlu:SUBJECT or hf:OWNER/NAME[:CONFIG[:SPLIT]]. "
        "In Python, a prompt that looks like a name can be given as [{'text': ...}]."
    )


def _read_folder(folder: Path, name: str, options: ReadOptions) -> Iterator[Source]:
    files = sorted(_walk(folder, Path()))
    wanted = [file for file in files if _holds_prompts(file)]
    if others := [file.as_posix() for file in files if not _holds_prompts(file)]:
        notice(f"{folder}: passed over {listing(others, most=20)}.")
    if not wanted:
        raise InputError(f"{folder} has no prompt files. They end in {', '.join(READERS)}.")
    return (read_file(folder / file, (name / file).as_posix(), options) for file in wanted)


def _walk(root: Path, inner: Path) -> Iterator[Path]:
    """Yield the files below a folder, following links and refusing a folder that is unreadable.

    `Path.rglob` would skip both without saying so.
    """
    try:
        entries = [inner / entry.name for entry in (root / inner).iterdir()]
    except OSError as error:
        raise InputError(f"Cannot list {root / inner}: {error.strerror}. Check it.") from error
    for entry in entries:
        is_loop = (root / inner).resolve().is_relative_to(os.path.realpath(root / entry))
        if (root / entry).is_dir() and not entry.name.startswith((".", "__")) and not is_loop:
            yield from _walk(root, entry)
        else:
            yield entry


def _holds_prompts(file: Path) -> bool:
    hidden = file.name.startswith(".")
    return file.suffix.lower() in READERS and not hidden and not PAPERWORK.fullmatch(file.name)
