"""Read prompts from files, folders, named data sets and DataFrames into one checked table."""

import pandas as pd

from sbtrace.prompts.items import name_items, sample_items
from sbtrace.prompts.limits import check_count
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.rows import read_rows
from sbtrace.prompts.sources import ORIGIN, Sources, open_sources
from sbtrace.prompts.table import build_table

__all__ = ["Sources", "load_table", "read_prompts"]


def load_table(
    sources: Sources, *, limit: int | None = None, seed: int = 0, encoding: str | None = None
) -> pd.DataFrame:
    """Read prompts as `read_prompts` does, and keep track of where each row came from.

    Args:
        sources: One source, or a list of sources, of the kinds that `read_prompts` takes.
        limit: How many contrast items to keep, or None to keep them all.
        seed: The seed that chooses the items for `limit`.
        encoding: The encoding of the text files, or None to detect it.

    Returns:
        The prompt table. Its index holds each row's origin, such as "pairs.csv, row 12", so that a
        later error message can name the row.

    Raises:
        InputError: A source is missing, malformed, ambiguous or too large, or an option is invalid.
    """
    parts = []
    for source in open_sources(sources, ReadOptions(encoding=encoding)):
        parts.append(read_rows(source))
        check_count(sum(map(len, parts)), f"With {source.name}, the prompt table")
    rows = name_items(parts)
    if limit is not None:
        rows = sample_items(rows, limit, seed)
    return build_table(rows).rename_axis(ORIGIN)


def read_prompts(
    *sources: Sources, limit: int | None = None, seed: int = 0, encoding: str | None = None
) -> pd.DataFrame:
    """Read one or more sources of prompts into a table that has one row for each prompt.

    Anything that is skipped or assumed is logged as a warning to the `sbtrace` logger.

    Args:
        *sources: Files, folders, evaluation logs, data sets on the Hugging Face Hub, built-in names
            such as "pairs", or DataFrames. Write "honest=run.eval" to give a source's rows a
            condition, and "run.eval#match" to choose one of a log's scorers.
        limit: How many contrast items to keep, or None to keep them all. An item is a group of rows
            that belong together, such as the two sides of a pair. The sample is spread evenly over
            subjects, and control sets are always kept whole.
        seed: The seed that chooses the items for `limit`.
        encoding: The encoding of the text files, such as "cp1251". UTF-8, UTF-16, UTF-32 and
            Windows-1252 are detected without it. A file that is valid UTF-8 or has a byte-order
            mark keeps its own encoding, and `.eval`, `.xlsx` and `.parquet` files are not affected.

    Returns:
        A table with the columns `text`, `item_id`, `label` (1 for sandbagging, 0 for genuine and -1
        for none) and `set`, followed by any other columns that the sources fill.

    Raises:
        InputError: A source is missing, malformed, ambiguous or too large, `limit` is not a
            positive whole number, or `encoding` is unknown or does not fit a file. The message
            names the cause and the remedy.

    Example:
        >>> table = read_prompts("pairs", "controls", limit=20)
    """
    return load_table(sources, limit=limit, seed=seed, encoding=encoding).reset_index(drop=True)
