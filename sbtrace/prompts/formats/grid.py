"""Find the header in the rows of a CSV file or a sheet, and turn the rest into records."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from statistics import median_low
from typing import NamedTuple

from sbtrace.prompts.columns import (
    OTHER_TEXTS,
    names_prompts,
    no_columns,
    roles_among,
    squash,
    tidy_names,
)
from sbtrace.prompts.limits import check_width, counted
from sbtrace.prompts.records import Record, Source, listing, notice
from store import InputError

HEADER_DEPTH = 12
MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]


class Line(NamedTuple):
    """A line holds the cells of one row, and the row's number as a spreadsheet shows it."""

    number: int
    cells: list[str]

    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def filled_lines(rows: Iterable[list[str]]) -> Iterator[Line]:
    """Yield the rows that are not blank, numbered as a spreadsheet numbers them."""
    return filter(Line.filled, (Line(number, cells) for number, cells in enumerate(rows, 1)))


def top_lines(rows: Iterable[list[str]]) -> list[Line]:
    """Return the first rows that are not blank, among which the header must be."""
    return list(islice(filled_lines(rows), HEADER_DEPTH))


def find_header(lines: list[Line], wanted: Sequence[str] = ()) -> Line | None:
    """Return the line near the top that names the most columns, or None if no line names any.

    The names to look for are `wanted`, or else those of a prompt table. MMLU's own files have no
    header, so they are given one with the line number 0.
    """
    if wanted:
        headers = [line for line in lines[:HEADER_DEPTH] if header_rank(line, wanted)[0]]
        return max(headers, key=lambda line: header_rank(line, wanted), default=None)
    first = lines[0].filled() if lines else []
    is_header = len(roles_among(first)) > 1 or first[2:] == list("ABCD")
    if len(first) == 6 and first[-1].strip() in list("ABCD") and not is_header:
        return Line(0, MMLU_COLUMNS)
    headers = [line for line in lines[:HEADER_DEPTH] if names_prompts(line.cells)]
    best = max(headers, key=header_rank, default=None)
    # A row of data may hold words such as "instruction", but a title is narrower than its table.
    return lines[0] if best and lines[0] in headers and len(first) >= len(best.filled()) else best


def likely_header(lines: list[Line], named: Sequence[str]) -> Line | None:
    """Return a prompt table's header, going also by the columns that the user has `named`."""
    usual, own = find_header(lines), find_header(lines, named) if named else None
    if own and usual:
        wider = len(own.filled()) - len(usual.filled())
        # A row of data below the header may hold one of the names, and a title above it may too.
        is_above = own.number <= max(usual.number, lines[0].number)
        return own if wider > 1 or (is_above and wider >= 0) else usual
    return own or usual or find_header(lines, sorted(OTHER_TEXTS))


def header_rank(line: Line | None, wanted: Sequence[str] = ()) -> tuple[int, int]:
    """Rank a possible header by how many known columns it names, and then by its width."""
    if line is None:
        return 0, 0
    named = {*map(squash, line.cells)} & {*map(squash, wanted)}
    return len(named if wanted else roles_among(line.cells)), len(line.filled())


def read_grid(
    rows: Iterable[list[str]], name: str, wanted: Sequence[str] = (), named: Sequence[str] = ()
) -> Source:
    """Return a record for each row below the header. Every value is text, or None if blank."""
    lines = counted(filled_lines(rows), name)
    if not lines:
        return Source(name, [])
    top = lines[:HEADER_DEPTH]
    check_width(max(len(line.filled()) for line in top), name)
    if header := find_header(top, wanted) if wanted else likely_header(top, named):
        return _below(header, lines, name)
    # Reading unknown columns lets the refusal suggest flags that fit them.
    width = median_low(len(line.filled()) for line in top[len(top) // 2 :])
    header = next(line for line in top if len(line.filled()) + (not line.cells[0]) >= width)
    if not wanted and header is not lines[-1]:
        with suppress(InputError):
            return _below(header, lines, name)
    raise no_columns(name, lines[0].filled(), wanted)


def _below(header: Line, lines: list[Line], name: str) -> Source:
    if above := [" ".join(line.filled()) for line in lines if line.number < header.number]:
        notice(f"{name}: passed over {listing(above, HEADER_DEPTH)} above the header.")
    body = [line for line in lines if line.number > header.number]
    _check_body(header, body, name)
    columns = _columns(header, body, name)
    constant = {} if header.number else {"subject": _mmlu_subject(name)}
    records = [
        Record(
            f"{name}, row {number}",
            {column: cells[i] if cells[i].strip() else None for i, column in columns} | constant,
        )
        for number, cells in body
    ]
    return Source(name, records, typed=False)


def _check_body(header: Line, body: list[Line], name: str) -> None:
    """Refuse rows of the wrong length, a repeated header and a final row of totals."""
    width = len(header.cells)
    named = max(i for i, cell in enumerate(header.cells, 1) if cell.strip())
    # Where only some rows end in a separator, it may be the comma at the end of a prompt.
    even = width > 1 and len({len(line.cells) for line in body}) == 1
    names = [cell.strip("\ufeff ").lower() for cell in header.cells]
    for number, cells in body:
        spills = len(cells) > width and (not even or "".join(cells[width:]).strip())
        if len(cells) < named or spills:
            raise InputError(
                f"{name}, row {number} has {len(cells)} cell(s), but there are {named} column(s). "
                "Give every row all its cells, with double quotes around any text that holds the "
                "separator or a line break."
            )
        if [cell.strip("\ufeff ").lower() for cell in cells] == names:
            raise InputError(f"{name}, row {number} repeats the header. Remove that row.")
    if body and re.fullmatch(r"(grand )?totals?:?", body[-1].filled()[0].strip().lower()):
        raise InputError(f"{name}, row {body[-1].number} looks like a row of totals. Remove it.")


def _columns(header: Line, body: list[Line], name: str) -> list[tuple[int, str]]:
    """Return the position and the name of each column that has a name or holds a value."""
    kept = []
    for i, cell in enumerate(header.cells):
        used = next((number for number, cells in body if "".join(cells[i : i + 1]).strip()), None)
        # pandas and R leave the first column unnamed. Any other may be the rest of a split prompt.
        if used and i > 0 and not cell.strip():
            raise InputError(
                f"{name}, row {used} has a value in column {i + 1}, which has no name. "
                "Name the column, or move the value to where it belongs."
            )
        if used or cell.strip():
            kept.append(i)
    names = tidy_names([header.cells[i] for i in kept], f"{name}, row {header.number}")
    return list(zip(kept, names, strict=True))


def _mmlu_subject(name: str) -> str:
    subject, is_mmlu = re.subn(r"_(test|dev|val)$", "", PurePath(name).stem)
    if not is_mmlu:
        notice(f"{name} has no header, so it is read as MMLU: question, four options, answer.")
    return subject
