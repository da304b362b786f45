"""Read CSV, TSV and plain text files."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sbtrace.prompts.columns import names_prompts, squash
from sbtrace.prompts.formats.decoding import decode
from sbtrace.prompts.formats.grid import (
    Line,
    find_header,
    header_rank,
    likely_header,
    read_grid,
    top_lines,
)
from sbtrace.prompts.limits import check_length, counted
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source, notice
from store import InputError

SEPARATORS = ",;\t|"


def read_delimited(
    data: bytes, name: str, options: ReadOptions, wanted: Sequence[str] = ()
) -> Source:
    """Read a table whose cells are separated by commas, semicolons, tabs or bars."""
    return _read_table(decode(data, name, options.encoding), name, wanted, options.names())


def read_lines(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read one prompt from each line, or a table if the file starts with a header.

    Excel saves tables with the extension `.txt` too.
    """
    text = decode(data, name, options.encoding)
    every = enumerate(io.StringIO(text, newline=None), 1)
    lines = counted(((n, line.rstrip("\n")) for n, line in every if line.strip()), name)
    first = lines[0][1] if lines else ""
    check_length(len(first), f"{name}, row 1")
    cells = [cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", first)]
    rank = header_rank(find_header(top_lines([cells])))
    if {*map(squash, cells)} & {*map(squash, options.names())} - {"text"}:
        return _read_table(text, name, named=options.names())
    if names_prompts([first]):
        notice(f"{name}: took the first line, {first!r}, for a header.")
        with suppress(InputError):  # Spreadsheets quote their cells, but people may not.
            return read_grid(_rows(text, {"delimiter": "\t"}, name), name)
        lines = lines[1:]
    elif names_prompts(cells) and (rank[0] > 1 or "\t" in first or " " not in first):
        notice(f"{name}: read as a table, since its first line names columns.")
        return _read_table(text, name)
    elif re.match(r'\s*\[?\s*\{\s*"', text):
        raise InputError(f"{name} looks like JSON, not like one prompt a line. Name it .jsonl.")
    elif lines and all("\t" in line.strip() for _, line in lines[len(lines) // 2 :]):
        notice(f"{name}: kept tabs as part of the prompts. If it is a table, name it .tsv.")
    return Source(name, [Record(f"{name}, row {n}", {"text": line}) for n, line in lines])


def _read_table(
    text: str, name: str, wanted: Sequence[str] = (), named: Sequence[str] = ()
) -> Source:
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        check_length(len(line), f"{name}, line {number}")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separators = "\t" + SEPARATORS if name.lower().endswith(".tsv") else SEPARATORS
    if told := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        separators, text = told[1], text[told.end() :]
    dialect = _dialect(text, separators, wanted, named)
    return read_grid(_rows(text, dialect, name), name, wanted, named)


def _dialect(
    text: str, separators: str, wanted: Sequence[str], named: Sequence[str]
) -> dict[str, Any]:
    """Choose the separator that gives the best header.

    Counting separators would not work, because prompts are full of punctuation.
    """

    def top(separator: str, *, skip: bool) -> list[Line]:
        stream = io.StringIO(text, newline="")
        return top_lines(csv.reader(stream, delimiter=separator, skipinitialspace=skip))

    def rank(separator: str) -> tuple[int, ...]:
        if header := headers[separator]:
            return 1, header_rank(header, named)[0] if named else 0, *header_rank(header, wanted)
        # With no known name to go by, the rows should at least be equally wide.
        widths = [len(line.cells) for line in tops[separator] if len(line.cells) > 1]
        return 0, max(map(widths.count, widths), default=0)

    tops = {one: top(one, skip=True) for one in separators}
    headers = {
        one: find_header(lines, wanted) if wanted else likely_header(lines, named)
        for one, lines in tops.items()
    }
    best = max(headers, key=rank)
    header = headers[best] or next(iter(tops[best]), Line(0, []))
    # A space after each separator is padding. A space after only some belongs to the text.
    line = next((line for line in top(best, skip=False) if line.number >= header.number), None)
    spaced = sum(cell.startswith(" ") for cell in line.filled()[1:]) if line else 0
    padded = spaced >= len(header.filled()) - 1 > 0
    return {"delimiter": best, "skipinitialspace": padded}


def _rows(text: str, dialect: dict[str, Any], name: str) -> Iterator[list[str]]:
    number = 1
    try:
        for cells in csv.reader(io.StringIO(text, newline=""), strict=True, **dialect):
            yield cells
            number += 1
    except csv.Error:
        raise InputError(
            f"{name}, row {number}: a quote is not closed, or text follows the closing one. "
            'Put the whole cell in double quotes, and write each quote inside it twice ("").'
        ) from None
