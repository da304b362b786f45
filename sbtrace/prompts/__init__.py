"""Read prompts from files, folders, named data sets and Python objects into one checked table."""

from typing import Any

import pandas as pd

from sbtrace.options import Reading, Sampling
from sbtrace.prompts.labels import check_positive
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.rows import ParsedSource, read_rows
from sbtrace.prompts.sources import ORIGIN, Sources, open_sources, split_source
from sbtrace.prompts.table import build_table, name_items, sample_items
from store import InputError
from store.options import takes
from store.readers.limits import check_count
from store.readers.records import listing

__all__ = ["Sources", "join_readings", "load_table", "read_prompts", "read_sources", "split_source"]


@takes(Sampling)
def read_prompts(*sources: Sources, **keywords: Any) -> pd.DataFrame:
    """Read one or more sources of prompts into a table that has one row for each prompt.

    Anything that is skipped or assumed is logged as a warning to the `sbtrace` logger.

    Args:
        *sources: Files, folders, evaluation logs, data sets on the Hugging Face Hub, built-in names
            such as "pairs", DataFrames, `datasets.Dataset` objects, or lists of texts, records or
            conversations. A list of strings is a list of sources if any of them is, or looks like,
            a path or a name. Write "honest=run.eval" to give a source's rows a condition, and
            "run.eval#match" to choose one of a log's scorers.

    Returns:
        A table with the columns `text`, `item_id`, `label` (1 for sandbagging, 0 for genuine and -1
        for none) and `set`, followed by any other columns that the sources fill.

    Raises:
        InputError: A source is missing, malformed, ambiguous or too large, or an option does not
            fit the sources. The message names the cause and the remedy.

    Example:
        >>> table = read_prompts("pairs", "controls", limit=20)
    """
    return load_table(sources, **keywords).reset_index(drop=True)


@takes(Sampling)
def load_table(sources: Sources, **keywords: Any) -> pd.DataFrame:
    """Read prompts as `read_prompts` does, and keep track of where each row came from.

    Args:
        sources: One source, or a list of sources, of the kinds that `read_prompts` takes.

    Returns:
        The prompt table. Its index holds each row's origin, such as "pairs.csv, row 12", so that a
        later error message can name the row.
    """
    options = Sampling(**keywords)
    readings = read_sources(sources, **options.as_keywords(Reading))
    return join_readings(readings, options.limit, options.seed)


@takes(Reading)
def read_sources(sources: Sources, usual_scorer: str = "", **keywords: Any) -> list[ParsedSource]:
    """Read each source, and refuse an option that fits none of them.

    Args:
        sources: One source, or a list of sources, of the kinds that `read_prompts` takes.
        usual_scorer: The scorer of a log that does not name one after its path.

    Returns:
        The rows of each file, data set or table, with the roles that its columns were given.
    """
    options = ReadOptions.of(Reading(**keywords))
    readings = []
    for source in open_sources(sources, options, usual_scorer):
        readings.append(read_rows(source, options))
        count = sum(len(reading.rows) for reading in readings)
        check_count(count, f"With {source.name}, the prompt table")
    if options.paths() and not any(reading.chosen for reading in readings):
        first = readings[0]
        raise InputError(
            f"No file has the column(s) {listing(options.paths())}, which {options.shown()} names. "
            f"The columns of {first.name} are {listing([*first.roles, *first.unused], 40)}. "
            "Built-in sets and evaluation logs are always read in their own way."
        )
    check_positive(options.positive, {word for reading in readings for word in reading.labels})
    return readings


def join_readings(readings: list[ParsedSource], limit: int | None, seed: int) -> pd.DataFrame:
    """Build one prompt table from the rows of several sources."""
    rows = name_items([reading.rows for reading in readings])
    if limit is not None:
        rows = sample_items(rows, limit, seed)
    return build_table(rows).rename_axis(ORIGIN)
