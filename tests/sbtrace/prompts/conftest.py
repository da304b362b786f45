import json

import openpyxl
import pytest

from sbtrace.prompts import load_table


@pytest.fixture
def write(tmp_path):
    """Write text or bytes as they are, rows as a workbook, and anything else as JSON."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".xlsx":
            book = openpyxl.Workbook()
            for row in content:
                book.active.append(row)
            book.save(path)
        elif path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            path.write_text(json.dumps(content))
        return path

    return write


@pytest.fixture
def read(write):
    """The table of one file, which is also checked to survive being read again."""

    def read(name, content):
        table = load_table(write(name, content))
        assert load_table(table).set_axis(table.index).equals(table)
        return table

    return read
