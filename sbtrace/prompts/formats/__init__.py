"""One reader a file format. Each takes a file's bytes and its name, and gives its records."""

from collections.abc import Callable
from pathlib import Path

from sbtrace.prompts.formats.documents import read_json
from sbtrace.prompts.formats.excel import read_excel
from sbtrace.prompts.formats.parquet import read_parquet
from sbtrace.prompts.formats.text import read_delimited, read_lines
from sbtrace.prompts.records import Source
from store import InputError

READERS: dict[str, Callable[[bytes, str], Source]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_excel,
    ".txt": read_lines,
}


def read_file(path: Path, name: str) -> Source:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{name}: unknown kind of file. Save it as one of {', '.join(READERS)}.")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    return reader(data, name)
