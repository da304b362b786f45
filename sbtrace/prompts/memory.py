"""Read prompts that are already in memory: DataFrames, lists and `datasets.Dataset` objects."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sbtrace.prompts.columns import tidy_names
from sbtrace.prompts.formats.parquet import name_classes
from sbtrace.prompts.limits import check_count
from sbtrace.prompts.records import Record, Source, listing, numbered
from sbtrace.prompts.turns import is_message
from store import InputError

ORIGIN = "where it was read"


def read_frame(frame: pd.DataFrame) -> Source:
    """Return a record for each row of a DataFrame. A named index counts as a column."""
    check_count(len(frame), "the table")
    numbers = range(1, len(frame) + 1)
    origins = [f"row {number} of the table" for number in numbers]
    if frame.index.name == ORIGIN:  # A table that was read before still knows its files.
        origins = list(frame.index)
    elif levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    names = tidy_names(frame.columns, "the table")
    records = [
        Record(origin, dict(zip(names, values, strict=True)))
        for origin, values in zip(origins, frame.itertuples(index=False, name=None), strict=True)
    ]
    return Source("the table", records)


def is_dataset(given: Any) -> bool:
    """Return whether a value comes from the datasets package, without importing that package."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(given, datasets.Dataset | datasets.DatasetDict)


def read_dataset(data: Any, name: str = "the data set") -> Source:
    """Return a record for each row of a Dataset, with class numbers replaced by their names."""
    if isinstance(data, Mapping):
        if len(data) != 1:
            raise InputError(
                f"{name} has the splits {listing(data)}. Give one, as in data['test']."
            )
        (data,) = data.values()
    check_count(len(data), name)
    tidy_names(data.column_names, name)
    return numbered(name, name_classes(data.to_list(), data.features.to_dict()))


def holds_records(given: Sequence[Any]) -> bool:
    """Return whether a list holds records or conversations, as opposed to sources."""
    return any(_is_record(one) or _is_conversation(one) for one in given)


def read_list(given: Sequence[Any]) -> Source:
    """Return a record for each text, record or conversation of a list."""
    if all(isinstance(one, str) for one in given):
        return numbered("the list", ({"text": text} for text in given))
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
    return numbered("the list", rows)


def _is_record(one: Any) -> bool:
    return isinstance(one, Mapping) and not is_dataset(one)


def _is_conversation(one: Any) -> bool:
    return (
        isinstance(one, list | tuple)
        and len(one) > 0
        and all(_is_record(turn) and is_message(dict(turn)) for turn in one)
    )
