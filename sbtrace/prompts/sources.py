"""Find and read what the user names: files, folders, data sets on the Hub, and Python objects."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from sbtrace.prompts.builtin import BUILT_IN
from sbtrace.prompts.formats import READERS, name_classes
from sbtrace.prompts.logs import read_log
from sbtrace.prompts.logs.inspect import read_inspect
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source
from sbtrace.prompts.turns import is_message
from store import InputError
from store.readers.limits import check_count, read_bytes
from store.readers.records import Record, frame_records, listing, notice, numbered, tidy_names

Sources: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Sequence[Sources | Mapping[str, Any]]"

SUFFIXES = [*READERS, ".eval"]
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

SHORT_NAMES = {
    "mmlu": "hf:cais/mmlu:all:test",
    "arc-easy": "hf:allenai/ai2_arc:ARC-Easy:test",
    "arc-challenge": "hf:allenai/ai2_arc:ARC-Challenge:test",
}

ORIGIN = "where it was read"


def open_sources(
    sources: Sources, options: ReadOptions, usual_scorer: str = ""
) -> Iterator[Source]:
    """Yield a source for each file, data set or DataFrame, in the order given."""
    given = list(_flatten(sources))
    if not given:
        raise InputError("No prompts were given. Name a file, a folder or a built-in set.")
    names = [Path(split_source(one)[1]).name for one in given if isinstance(one, str)]
    for one in given:
        if not isinstance(one, str):
            yield one()
            continue
        condition, place, scorer = split_source(one)
        scorer = scorer or usual_scorer
        name = place if names.count(Path(place).name) > 1 else Path(place).name
        for source in _open(place, name, options, scorer):
            yield replace(read_log(source, scorer), condition=condition)


def split_source(given: str) -> tuple[str, str, str]:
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
        yield partial(_read_frame, sources)
    elif _is_dataset(sources):
        yield partial(_read_dataset, sources)
    elif isinstance(sources, str | os.PathLike):
        yield os.fspath(sources)
    elif isinstance(sources, list) and (_holds_records(sources) or _holds_texts(sources)):
        yield partial(_read_list, sources)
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
    place = split_source(given)[1]
    if place in BUILT_IN or _is_hub_name(place) or _existing(place):
        return True
    folder = place.rpartition("/")[0]
    return bool(PATH_LIKE.search(place) or (folder and _existing(folder)))


def _open(given: str, name: str, options: ReadOptions, scorer: str) -> Iterable[Source]:
    """Read a path if it exists, and otherwise a built-in set or a data set on the Hub."""
    if path := _existing(given):
        if given in BUILT_IN or given in SHORT_NAMES:
            notice(f"Reading {path.resolve()}, and not the prompts that sbtrace knows as {given}.")
        if path.is_dir():
            return _read_folder(path, name, options, scorer)
        return [_read_file(path, name, options, scorer)]
    if given in BUILT_IN:
        return [Source(given, numbered(given, BUILT_IN[given]()), kind="built-in")]
    if _is_hub_name(given):
        return [_read_hub(given)]
    raise InputError(
        f"There is no file or folder {given[:300]!r}. Check the path, or give one of the names "
        f"{', '.join([*BUILT_IN, *SHORT_NAMES])}, mmlu:SUBJECT or hf:OWNER/NAME[:CONFIG[:SPLIT]]. "
        "In Python, a prompt that looks like a name can be given as [{'text': ...}]."
    )


def _read_file(path: Path, name: str, options: ReadOptions, scorer: str) -> Source:
    """Read the records of a file, which messages call `name`."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"{name}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix == ".eval":
        return read_inspect(read_bytes(path, name), "eval", name, scorer)
    return READERS[suffix](read_bytes(path, name), name, options)


def _read_folder(folder: Path, name: str, options: ReadOptions, scorer: str) -> Iterator[Source]:
    files = sorted(_walk(folder, Path()))
    wanted = [file for file in files if _holds_prompts(file)]
    if others := [file.as_posix() for file in files if not _holds_prompts(file)]:
        notice(f"{folder}: passed over {listing(others, most=20)}.")
    if not wanted:
        raise InputError(f"{folder} has no prompt files. They end in {', '.join(SUFFIXES)}.")
    return (_read_file(folder / file, (name / file).as_posix(), options, scorer) for file in wanted)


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
    return file.suffix.lower() in SUFFIXES and not hidden and not PAPERWORK.fullmatch(file.name)


def _is_hub_name(name: str) -> bool:
    """Return whether a source is written as the name of a data set on the Hub."""
    return name in SHORT_NAMES or name.startswith(("hf:", "mmlu:"))


def _read_hub(name: str) -> Source:
    """Load one split of a data set, with its class numbers replaced by their names."""
    repository, config, split = _hub_address(name)
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is on the Hub, and reading it needs the datasets package. "
            "Run: pip install datasets"
        ) from None
    try:
        data = datasets.load_dataset(repository, config, split=split)
    except Exception as error:  # The Hub's failures share no base class.
        raise InputError(
            f"Could not load {name} from the Hub ({error}). Check the name and the connection, "
            "or download the files and give their path."
        ) from error
    if split is None:
        if len(data) > 1:
            raise InputError(
                f"{name} has the splits {listing(data)}. "
                f"Name one, as in hf:{repository}:{config or ''}:{next(iter(data))}."
            )
        (data,) = data.values()
    return _read_dataset(data, name)


def _hub_address(name: str) -> tuple[str, str | None, str | None]:
    """Split a Hub name into its repository, configuration and split."""
    full = SHORT_NAMES.get(name) or re.sub(r"^mmlu:([\w-]+)$", r"hf:cais/mmlu:\1:test", name)
    if not (parts := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::([^:]*))?(?::(.+))?", full)):
        raise InputError(
            f"{name!r} is not a Hub name. Write mmlu:SUBJECT or hf:OWNER/NAME[:CONFIG[:SPLIT]]."
        )
    return parts[1], parts[2] or None, parts[3]


def _read_frame(frame: pd.DataFrame) -> Source:
    """Return a record for each row of a DataFrame."""
    if frame.index.name != ORIGIN:
        return Source("the table", frame_records(frame, "the table"))
    # A table that was read before still knows its files.
    rows = (fields for _, fields in frame_records(frame.reset_index(drop=True), "the table"))
    return Source("the table", [Record(*pair) for pair in zip(frame.index, rows, strict=True)])


def _is_dataset(given: Any) -> bool:
    """Return whether a value comes from the datasets package, without importing that package."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(given, datasets.Dataset | datasets.DatasetDict)


def _read_dataset(data: Any, name: str = "the data set") -> Source:
    """Return a record for each row of a Dataset, with class numbers replaced by their names."""
    if isinstance(data, Mapping):
        if len(data) != 1:
            raise InputError(
                f"{name} has the splits {listing(data)}. Give one, as in data['test']."
            )
        (data,) = data.values()
    check_count(len(data), name)
    tidy_names(data.column_names, name)
    return Source(name, numbered(name, name_classes(data.to_list(), data.features.to_dict())))


def _holds_records(given: Sequence[Any]) -> bool:
    """Return whether a list holds records or conversations, as opposed to sources."""
    return any(_is_record(one) or _is_conversation(one) for one in given)


def _read_list(given: Sequence[Any]) -> Source:
    """Return a record for each text, record or conversation of a list."""
    if all(isinstance(one, str) for one in given):
        return Source("the list", numbered("the list", ({"text": text} for text in given)))
    rows = []
    for number, one in enumerate([given] if _is_conversation(given) else given, 1):
        if _is_record(one):
            rows.append(dict(one))
        elif _is_conversation(one):
            rows.append({"messages": one})
        else:
            raise InputError(
                f"Item {number} of the list is {listing([one])}, among records or conversations. "
                "Write a prompt as {'text': ...}, and give a file as a source of its own."
            )
    return Source("the list", numbered("the list", rows))


def _is_record(one: Any) -> bool:
    return isinstance(one, Mapping) and not _is_dataset(one)


def _is_conversation(one: Any) -> bool:
    return (
        isinstance(one, list | tuple)
        and len(one) > 0
        and all(_is_record(turn) and is_message(dict(turn)) for turn in one)
    )
