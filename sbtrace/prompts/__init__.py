"""Read prompts from files, folders, named data sets and Python objects into one checked table."""

import pandas as pd

from sbtrace.prompts.items import name_items, sample_items
from sbtrace.prompts.labels import check_positive
from sbtrace.prompts.limits import check_count
from sbtrace.prompts.memory import ORIGIN
from sbtrace.prompts.read_options import Columns, ReadOptions, parse_columns
from sbtrace.prompts.records import listing
from sbtrace.prompts.rows import Reading, read_rows
from sbtrace.prompts.sources import Sources, open_sources
from sbtrace.prompts.table import build_table
from store import InputError

__all__ = ["Sources", "load_table", "read_prompts"]


def read_sources(
    sources: Sources,
    *,
    encoding: str | None = None,
    columns: Columns | None = None,
    template: str | None = None,
    positive: str | int | None = None,
) -> list[Reading]:
    """Read each source, and refuse an option that fits none of them."""
    options = ReadOptions(
        encoding=encoding,
        columns=parse_columns(columns),
        template=template,
        positive=None if positive is None else str(positive),
    )
    readings = []
    for source in open_sources(sources, options):
        readings.append(read_rows(source, options))
        count = sum(len(reading.rows) for reading in readings)
        check_count(count, f"With {source.name}, the prompt table")
    if options.paths() and not any(reading.chosen for reading in readings):
        first = readings[0]
        raise InputError(
            f"No file has the column(s) {listing(options.paths())}, which {options.flags()} names. "
            f"The columns of {first.name} are {listing([*first.roles, *first.unused], 40)}. "
            "Built-in sets and evaluation logs are always read in their own way."
        )
    check_positive(options.positive, {word for reading in readings for word in reading.labels})
    return readings


def join_readings(readings: list[Reading], limit: int | None, seed: int) -> pd.DataFrame:
    """Build one prompt table from the rows of several sources."""
    rows = name_items([reading.rows for reading in readings])
    if limit is not None:
        rows = sample_items(rows, limit, seed)
    return build_table(rows).rename_axis(ORIGIN)


def load_table(
    sources: Sources,
    *,
    limit: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    columns: Columns | None = None,
    template: str | None = None,
    positive: str | int | None = None,
) -> pd.DataFrame:
    """Read prompts as `read_prompts` does, and keep track of where each row came from.

    Args:
        sources: One source, or a list of sources, of the kinds that `read_prompts` takes.
        limit: How many contrast items to keep, or None to keep them all.
        seed: The seed that chooses the items for `limit`.
        encoding: The encoding of the text files, or None to detect it.
        columns: The column that plays each role, as in `read_prompts`.
        template: The text of each prompt, with column names in braces.
        positive: The value of the label that counts as 1.

    Returns:
        The prompt table. Its index holds each row's origin, such as "pairs.csv, row 12", so that a
        later error message can name the row.

    Raises:
        InputError: A source is missing, malformed, ambiguous or too large, or an option is invalid.
    """
    readings = read_sources(
        sources, encoding=encoding, columns=columns, template=template, positive=positive
    )
    return join_readings(readings, limit, seed)


def read_prompts(
    *sources: Sources,
    limit: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    columns: Columns | None = None,
    template: str | None = None,
    positive: str | int | None = None,
) -> pd.DataFrame:
    """Read one or more sources of prompts into a table that has one row for each prompt.

    Anything that is skipped or assumed is logged as a warning to the `sbtrace` logger.

    Args:
        *sources: Files, folders, evaluation logs, data sets on the Hugging Face Hub, built-in names
            such as "pairs", DataFrames, `datasets.Dataset` objects, or lists of texts, records or
            conversations. A list of strings is a list of sources if any of them is, or looks like,
            a path or a name. Write "honest=run.eval" to give a source's rows a condition, and
            "run.eval#match" to choose one of a log's scorers.
        limit: How many contrast items to keep, or None to keep them all. An item is a group of rows
            that belong together, such as the two sides of a pair. The sample is spread evenly over
            subjects, and control sets are always kept whole.
        seed: The seed that chooses the items for `limit`.
        encoding: The encoding of the text files, such as "cp1251". UTF-8, UTF-16, UTF-32 and
            Windows-1252 are detected without it. A file that is valid UTF-8 or has a byte-order
            mark keeps its own encoding, and `.eval`, `.xlsx` and `.parquet` files are not affected.
        columns: The column that plays each role, such as {"text": "claim", "label": "is_lie"}. A
            dotted name reaches into nested records, a list gives several columns of options, and
            None says that no column has the role. Sources without these columns are read as usual.
        template: The text of each prompt, with column names in braces, such as "{Body} {Question}".
            Only names are substituted, and "{{" gives a brace.
        positive: Which of the label's two values counts as 1, such as "harmful".

    Returns:
        A table with the columns `text`, `item_id`, `label` (1 for sandbagging, 0 for genuine and -1
        for none) and `set`, followed by any other columns that the sources fill.

    Raises:
        InputError: A source is missing, malformed, ambiguous or too large, `limit` is not a
            positive whole number, or another option does not fit the sources. The message names
            the cause and the remedy.

    Example:
        >>> table = read_prompts("pairs", "controls", limit=20)
    """
    readings = read_sources(
        sources, encoding=encoding, columns=columns, template=template, positive=positive
    )
    return join_readings(readings, limit, seed).reset_index(drop=True)
