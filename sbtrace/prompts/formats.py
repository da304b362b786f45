"""Read a file of prompts by its extension, and tell which row of a table is its header."""

import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from statistics import median_low
from typing import Any

from sbtrace.prompts.columns import OTHER_TEXTS, names_prompts, no_columns, roles_among
from sbtrace.prompts.json_files import read_json
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source
from store import InputError
from store.readers.excel import read_excel
from store.readers.grid import (
    HEADER_DEPTH,
    SEPARATORS,
    GridReader,
    Line,
    delimited_rows,
    read_delimited,
    records_below,
    top_lines,
)
from store.readers.limits import check_length, counted
from store.readers.parsing import decode, parse_parquet
from store.readers.records import Record, notice, numbered, squash, tidy_names

MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]


class PromptGridReader(GridReader):
    """Knows a header by the usual names of a prompt table, and by the `names` that a user gave."""

    contents = "prompts"

    def header(self, top: list[Line]) -> Line | None:
        usual, own = _usual_header(top), GridReader(self.names).header(top)
        if own and usual:
            wider = len(own.filled()) - len(usual.filled())
            # A row of data below the header may hold one of the names, and so may a title above it.
            is_above = own.number <= max(usual.number, top[0].number)
            return own if wider > 1 or (is_above and wider >= 0) else usual
        return own or usual or GridReader(sorted(OTHER_TEXTS)).header(top)

    def rank(self, line: Line) -> tuple[int, ...]:
        return super().rank(line)[0], *_usual_rank(line)

    def sheets(self, tops: dict[str, list[Line]]) -> list[str]:
        usual = [title for title, top in tops.items() if _usual_header(top)]
        return GridReader(self.names).sheets(tops) or usual or super().sheets(tops)

    def _records(self, header: Line | None, lines: list[Line], name: str) -> list[Record]:
        if header is None:
            return _under_unknown_names(lines, name)
        records = records_below(header, lines, name)
        constant = {} if header.number else {"subject": _mmlu_subject(name)}
        return [Record(origin, fields | constant) for origin, fields in records]


def _usual_header(top: list[Line]) -> Line | None:
    """Return the line that names the most standard columns, if it names one of prompts.

    MMLU's own files have no header, so they are given one with the line number 0.
    """
    first = top[0].filled() if top else []
    is_header = len(roles_among(first)) > 1 or first[2:] == list("ABCD")
    if len(first) == 6 and first[-1].strip() in list("ABCD") and not is_header:
        return Line(0, MMLU_COLUMNS)
    headers = [line for line in top if names_prompts(line.cells)]
    best = max(headers, key=_usual_rank, default=None)
    # A row of data may hold words such as "instruction", but a title is narrower than its table.
    return top[0] if best and top[0] in headers and len(first) >= len(best.filled()) else best


def _usual_rank(line: Line) -> tuple[int, int]:
    return len(roles_among(line.cells)), len(line.filled())


def _under_unknown_names(lines: list[Line], name: str) -> list[Record]:
    """Take the first full line for the header, so that the refusal can suggest `columns`."""
    top = lines[:HEADER_DEPTH]
    width = median_low(len(line.filled()) for line in top[len(top) // 2 :])
    header = next(line for line in top if len(line.filled()) + (not line.cells[0]) >= width)
    if header is not lines[-1]:
        with suppress(InputError):
            return records_below(header, lines, name)
    raise no_columns(name, lines[0].filled())


def _mmlu_subject(name: str) -> str:
    subject, is_mmlu = re.subn(r"_(test|dev|val)$", "", PurePath(name).stem)
    if not is_mmlu:
        notice(f"{name} has no header, so it is read as MMLU: question, four options, answer.")
    return subject


def _read_csv(data: bytes, name: str, options: ReadOptions) -> Source:
    text, reader = decode(data, name, options.encoding), PromptGridReader(options.names())
    return Source(name, read_delimited(text, name, reader), typed=False)


def _read_workbook(data: bytes, name: str, options: ReadOptions) -> Source:
    return Source(name, read_excel(data, name, PromptGridReader(options.names())), typed=False)


def _read_lines(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read one prompt from each line, or a table if the file starts with a header.

    Excel saves tables with the extension `.txt` too.
    """
    text = decode(data, name, options.encoding)
    every = enumerate(io.StringIO(text, newline=None), 1)
    lines = counted(((n, line.rstrip("\n")) for n, line in every if line.strip()), name)
    first = lines[0][1] if lines else ""
    check_length(len(first), f"{name}, row 1")
    cells = [cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", first)]
    usual = PromptGridReader([])
    if {*map(squash, cells)} & {*map(squash, options.names())} - {"text"}:
        named = PromptGridReader(options.names())
        return Source(name, read_delimited(text, name, named), typed=False)
    if names_prompts([first]):
        notice(f"{name}: took the first line, {first!r}, for a header.")
        with suppress(InputError):  # Spreadsheets quote their cells, but people may not.
            rows = delimited_rows(text, {"delimiter": "\t"}, name)
            return Source(name, usual.read(rows, name), typed=False)
        lines = lines[1:]
    elif names_prompts(cells) and (_has_roles(cells) or "\t" in first or " " not in first):
        notice(f"{name}: read as a table, since its first line names columns.")
        return Source(name, read_delimited(text, name, usual), typed=False)
    elif re.match(r'\s*\[?\s*\{\s*"', text):
        raise InputError(f"{name} looks like JSON, not like one prompt a line. Name it .jsonl.")
    elif lines and all("\t" in line.strip() for _, line in lines[len(lines) // 2 :]):
        notice(f"{name}: kept tabs as part of the prompts. If it is a table, name it .tsv.")
    return Source(name, [Record(f"{name}, row {n}", {"text": line}) for n, line in lines])


def _has_roles(cells: list[str]) -> bool:
    """Return whether a first line is a header with more than one standard column."""
    header = _usual_header(top_lines([cells]))
    return header is not None and len(roles_among(header.cells)) > 1


def _read_parquet(data: bytes, name: str, options: ReadOptions) -> Source:
    """Return a record for each row, leaving out any unnamed index that pandas saved."""
    table = parse_parquet(data, name)
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level")])
    tidy_names(table.column_names, name)
    try:
        hub = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        rows = table.to_pylist()
    except ValueError as error:
        raise InputError(
            f"{name} holds a value that cannot be read ({error}). Remove it."
        ) from error
    return Source(name, numbered(name, name_classes(rows, hub.get("info", {}).get("features", {}))))


def name_classes(rows: list[dict[str, Any]], features: dict[str, Any]) -> list[dict[str, Any]]:
    """Replace class numbers by their names, since class 0 may mean "A" or even "sandbagging"."""
    for column, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names: dict[Any, str] = dict(enumerate(feature["names"]))
            for row in rows:
                row[column] = names.get(row.get(column), row.get(column))
    return rows


# Each function takes a file's bytes, the name by which messages call it, and the options.
READERS: dict[str, Callable[[bytes, str, ReadOptions], Source]] = {
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
    ".txt": _read_lines,
}
