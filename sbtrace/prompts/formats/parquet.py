"""Read Parquet files, including the class names that the Hub stores in their metadata."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sbtrace.prompts.columns import tidy_names
from sbtrace.prompts.limits import check_count, check_size, check_width
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source, numbered
from store import InputError


def read_parquet(data: bytes, name: str, options: ReadOptions) -> Source:
    """Return a record for each row, leaving out any unnamed index that pandas saved."""
    try:
        table = _unpack(pq.ParquetFile(pa.BufferReader(data)), name)
        table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level")])
        hub = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        rows = table.to_pylist()
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({error}). Save or download it again."
        ) from error
    tidy_names(table.column_names, name)
    return numbered(name, name_classes(rows, hub.get("info", {}).get("features", {})))


def _unpack(file: pq.ParquetFile, name: str) -> pa.Table:
    check_count(file.metadata.num_rows, name)
    check_width(len(file.schema_arrow), name)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_size(sum(group.total_byte_size for group in groups), f"{name}, unpacked,")
    # A repeated value is stored once, so the size that the file states can be far too small.
    batches, size = [], 0
    for batch in file.iter_batches(batch_size=1024):
        check_size(size := size + batch.nbytes, f"{name}, unpacked,")
        batches.append(batch)
    return pa.Table.from_batches(batches, file.schema_arrow)


def name_classes(rows: list[dict[str, Any]], features: dict[str, Any]) -> list[dict[str, Any]]:
    """Replace class numbers by their names, since class 0 may mean "A" or even "sandbagging"."""
    for column, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names: dict[Any, str] = dict(enumerate(feature["names"]))
            for row in rows:
                row[column] = names.get(row.get(column), row.get(column))
    return rows
