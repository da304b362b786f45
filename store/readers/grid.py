"""Find the header in the rows of a CSV file or a sheet, and turn the rest into records."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from store.errors import InputError
from store.readers.limits import check_length, check_width, counted
from store.readers.records import Record, listing, notice, squash, tidy_names

HEADER_DEPTH = 12
SEPARATORS = ",;\t|"


class Line(NamedTuple):
    """A line holds the cells of one row, and the row's number as a spreadsheet shows it."""

    number: int
    cells: list[str]

    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def _filled_lines(rows: Iterable[list[str]]) -> Iterator[Line]:
    """Yield the rows that are not blank, numbered as a spreadsheet numbers them."""
    return filter(Line.filled, (Line(number, cells) for number, cells in enumerate(rows, 1)))


def top_lines(rows: Iterable[list[str]]) -> list[Line]:
    """Return the first rows that are not blank, among which the header must be."""
    return list(islice(_filled_lines(rows), HEADER_DEPTH))


@dataclass(frozen=True)
class GridReader:
    """Reads rows of cells, whose header is the line near the top that has most of these names."""

    names: Sequence[str]
    contents: ClassVar[str] = "a table"  # what messages say that a sheet holds

    def header(self, top: list[Line]) -> Line | None:
        """Return the header among the top lines, or None if no line has any of the names."""
        return max((line for line in top if self.rank(line)[0]), key=self.rank, default=None)

    def rank(self, line: Line) -> tuple[int, ...]:
        """Rank a possible header by how many of the names it has, and then by its width."""
        return len({*map(squash, line.cells)} & {*map(squash, self.names)}), len(line.filled())

    def sheets(self, tops: dict[str, list[Line]]) -> list[str]:
        """Return the titles of the sheets that could be meant, given the top lines of each."""
        return [title for title, top in tops.items() if self.header(top)]

    def read(self, rows: Iterable[list[str]], name: str) -> list[Record]:
        """Return a record for each row below the header. Every value is text, or None if blank."""
        lines = counted(_filled_lines(rows), name)
        if not lines:
            return []
        check_width(max(len(line.filled()) for line in lines[:HEADER_DEPTH]), name)
        return self._records(self.header(lines[:HEADER_DEPTH]), lines, name)

    def _records(self, header: Line | None, lines: list[Line], name: str) -> list[Record]:
        if header is None:
            raise missing_columns(name, lines[0].filled(), self.names)
        return records_below(header, lines, name)


def missing_columns(name: str, found: Iterable[str], wanted: Sequence[str]) -> InputError:
    """Build the error for a table that has none of the columns that are wanted."""
    return InputError(
        f"{name}: found none of the columns {listing(wanted, len(wanted))} among "
        f"{listing(found) or 'its cells'}. Give the columns those names."
    )


def records_below(header: Line, lines: list[Line], name: str) -> list[Record]:
    """Check the lines below a header, and return their cells under its names."""
    if above := [" ".join(line.filled()) for line in lines if line.number < header.number]:
        notice(f"{name}: passed over {listing(above, HEADER_DEPTH)} above the header.")
    body = [line for line in lines if line.number > header.number]
    _check_body(header, body, name)
    columns = _columns(header, body, name)
    return [
        Record(
            f"{name}, row {number}",
            {column: cells[i] if cells[i].strip() else None for i, column in columns},
        )
        for number, cells in body
    ]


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


def read_delimited(text: str, name: str, reader: GridReader) -> list[Record]:
    """Read a table whose cells are separated by commas, semicolons, tabs or bars."""
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        check_length(len(line), f"{name}, line {number}")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separators = "\t" + SEPARATORS if name.lower().endswith(".tsv") else SEPARATORS
    if told := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        separators, text = told[1], text[told.end() :]
    dialect = _dialect(text, separators, reader)
    if dialect["delimiter"] == "\t" and _is_unquoted(text, dialect):
        notice(f"{name}: its cells are not quoted, so quotation marks are kept as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    return reader.read(delimited_rows(text, dialect, name), name)


def _is_unquoted(text: str, dialect: dict[str, Any]) -> bool:
    """Return whether tab-separated text cannot be read with quoting, and shows no sign of any.

    Such files are often written by joining the cells, since few texts hold a tab.
    """
    try:
        deque(delimited_rows(text, dialect, ""), maxlen=0)
    except InputError:
        lines = [line.split("\t") for line in re.split(r"\r?\n", text) if line.strip()]
        is_even = len({len(cells) for cells in lines[len(lines) // 2 :]}) == 1
        return is_even and not re.search(r'(?m)\A"|(^|\t)"[^\t\n"]*""[^\t\n]*"(\t|\r?$)', text)
    return False


def _dialect(text: str, separators: str, reader: GridReader) -> dict[str, Any]:
    """Choose the separator that gives the best header.

    Counting separators would not work, because prompts are full of punctuation.
    """

    def top(separator: str, *, skip: bool) -> list[Line]:
        stream = io.StringIO(text, newline="")
        return top_lines(csv.reader(stream, delimiter=separator, skipinitialspace=skip))

    def rank(separator: str) -> tuple[int, ...]:
        if header := headers[separator]:
            return 1, *reader.rank(header)
        # With no known name to go by, the rows should at least be equally wide.
        widths = [len(line.cells) for line in tops[separator] if len(line.cells) > 1]
        return 0, max(map(widths.count, widths), default=0)

    tops = {one: top(one, skip=True) for one in separators}
    headers = {one: reader.header(lines) for one, lines in tops.items()}
    best = max(headers, key=rank)
    header = headers[best] or next(iter(tops[best]), Line(0, []))
    # A space after each separator is padding. A space after only some belongs to the text.
    line = next((line for line in top(best, skip=False) if line.number >= header.number), None)
    spaced = sum(cell.startswith(" ") for cell in line.filled()[1:]) if line else 0
    padded = spaced >= len(header.filled()) - 1 > 0
    return {"delimiter": best, "skipinitialspace": padded}


def delimited_rows(text: str, dialect: dict[str, Any], name: str) -> Iterator[list[str]]:
    """Yield the cells of each row, and name the row in which the quoting goes wrong."""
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
