"""Prompt files, folders, names and DataFrames in; one checked prompt table out."""

import pandas as pd

from sbtrace.prompts.items import name_items, sample_items
from sbtrace.prompts.limits import check_count
from sbtrace.prompts.rows import read_rows
from sbtrace.prompts.sources import ORIGIN, Sources, open_sources
from sbtrace.prompts.table import build_table

__all__ = ["Sources", "load_table", "read_prompts"]


def load_table(sources: Sources, *, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """The prompt table, indexed by each row's origin ("pairs.csv, row 12") for error messages."""
    parts = []
    for source in open_sources(sources):
        parts.append(read_rows(source))
        check_count(sum(map(len, parts)), f"With {source.name}, the prompt table")
    rows = name_items(parts)
    return build_table(rows if limit is None else sample_items(rows, limit, seed)).rename_axis(
        ORIGIN
    )


def read_prompts(*sources: Sources, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """Read files, folders, Hub names, built-in names or DataFrames as one table, a row a prompt.

    "honest=run.eval" gives a source's rows a condition, and "run.eval#match" names a log's scorer.
    `limit` keeps a seeded sample of that many contrast items, spread evenly over subjects.
    Input that is wrong or ambiguous raises `store.InputError`.
    """
    return load_table(sources, limit=limit, seed=seed).reset_index(drop=True)
