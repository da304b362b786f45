"""Read a table from an Excel workbook.

pandas does not show merged cells, number formats or formulas without a value, each of which would
change a cell in silence, so this uses openpyxl directly.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from store.errors import InputError
from store.readers import limits
from store.readers.grid import HEADER_DEPTH, GridReader, top_lines
from store.readers.records import Converted, Record, listing, notice, plain

REMEDY = "a workbook. Save it again as .xlsx, without a password, or as CSV."


def read_excel(data: bytes, name: str, reader: GridReader) -> list[Record]:
    """Read the one visible sheet in which the reader finds a header."""
    limits.open_zip(data, name, REMEDY)
    for sheet in _workbook(data, name, read_only=True):  # This mode loads no cells yet.
        if sheet.sheet_state == "visible":
            _check_span(sheet, name)
            for row in _top_rows(sheet):
                limits.check_width(sum(cell is not None for cell in row), name)
    values, formulas = _workbook(data, name, data_only=True), _workbook(data, name)
    grids = {sheet.title: _grid(sheet, name) for sheet in values if sheet.sheet_state == "visible"}
    tops = {title: top_lines(grid) for title, grid in grids.items()}
    tables = reader.sheets(tops)
    if len(tables) > 1:
        raise InputError(
            f"{name}: the sheets {listing(tables)} all hold {reader.contents}. "
            "Save each one that you want as a file of its own, or hide the others."
        )
    title = tables[0] if tables else next(filter(tops.get, tops), values.worksheets[0].title)
    used = [s.title for s in values if s.dimensions != "A1:A1" or s["A1"].value is not None]
    if others := [other for other in used if other != title]:
        notice(f"{name}: read the sheet {title!r}, and passed over {listing(others)}.")
    _check_formulas(values[title], formulas[title], name)
    if hidden := [n for n, row in values[title].row_dimensions.items() if row.hidden]:
        notice(f"{name}: also read {len(hidden)} hidden row(s), from row {min(hidden)} on.")
    return reader.read(grids.get(title, []), name)


def _workbook(data: bytes, name: str, **options: bool) -> Any:
    import openpyxl  # It is slow to import, and seldom needed.

    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings concern styles and charts.
            return openpyxl.load_workbook(io.BytesIO(data), **options)
    except Exception as error:  # A damaged workbook fails in zipfile, XML or openpyxl.
        raise InputError(f"{name} cannot be opened as {REMEDY} ({error})") from error


def _top_rows(sheet: Any) -> Iterator[tuple]:
    """Yield the rows that could be the header, and parse each only when it is asked for."""
    with suppress(Exception):  # Loading the whole workbook reports the damage.
        yield from sheet.iter_rows(max_row=HEADER_DEPTH, values_only=True)


def _check_span(sheet: Any, name: str) -> None:
    if (sheet.max_row or 0) * (sheet.max_column or 0) > limits.CELLS:
        raise InputError(
            f"{name}: the sheet {sheet.title!r} spans {sheet.calculate_dimension()}, and the "
            f"limit is {limits.CELLS:,} cells. Delete what lies beyond the table, or save as CSV."
        )


def _grid(sheet: Any, name: str) -> list[list[str]]:
    _check_span(sheet, name)
    grid = [[_text(cell) for cell in row] for row in sheet.iter_rows()]
    # A cell merged over several rows, such as a pair's id, belongs to each of them.
    for merged in sheet.merged_cells.ranges:
        first, *others = grid[merged.min_row - 1 : merged.max_row]
        for row in others:
            row[merged.min_col - 1] = first[merged.min_col - 1]
    return grid


def _text(cell: Any) -> str:
    """Return a cell as text, marked as `Converted` if it may differ from what was typed."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return Converted(value) if cell.data_type == "e" else unescape(value)
    as_typed = cell.number_format in ("General", "@") or (
        cell.number_format == "0" and isinstance(value, int)
    )
    text = str(plain(value, cell.coordinate))
    return text if as_typed and not cell.is_date else Converted(text)


def _check_formulas(values: Any, formulas: Any, name: str) -> None:
    """Refuse a formula that has no saved value, because it would be read as a blank cell."""
    for cell in (cell for row in formulas.iter_rows() for cell in row if cell.data_type == "f"):
        saved = values[cell.coordinate]
        if saved.value is None and saved.data_type != "str":  # "str" marks a saved "".
            raise InputError(
                f"{name}, row {cell.row}: cell {cell.coordinate} is a formula with no saved value. "
                "Open the file in a spreadsheet and save it, or format the cell as Text."
            )
