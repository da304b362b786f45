import json
import os
import zipfile

import openpyxl
import pandas as pd
import pytest

from sbtrace.prompts import read_prompts
from store import InputError
from store.readers import limits


def test_a_file_that_is_too_large_is_not_opened(write):
    os.truncate(path := write("p.csv", "text\n"), limits.BYTES + 1)
    with pytest.raises(InputError, match=r"p\.csv holds 2,147,483,649 bytes"):
        read_prompts(path)


@pytest.mark.parametrize("name", ["p.eval", "p.xlsx", "p.parquet"])
def test_nor_is_one_that_unpacks_to_too_much(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "BYTES", 50_000)
    if name == "p.parquet":
        pd.DataFrame({"text": ["a" * 100] * 1000}).to_parquet(tmp_path / name)
    else:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("header.json", " " * 50_001)
    with pytest.raises(InputError, match="unpacked, holds"):
        read_prompts(tmp_path / name)


def test_a_stray_cell_far_from_the_table_is_named_before_any_is_loaded(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "text", "x"
    book.save(tmp_path / "p.xlsx")
    monkeypatch.delattr("openpyxl.reader.excel.WorksheetReader")
    with pytest.raises(InputError, match="spans A1:XFD1048576"):
        read_prompts(tmp_path / "p.xlsx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "a\n" * 5),
        ("p.csv", "text\n" + "a\n" * 5),
        ("p.csv", "sandbagging,genuine\n" + "a,b\n" * 3),
        ("p.json", ["a"] * 5),
        ("p.jsonl", ["a"] * 5),
        ("p.parquet", pd.DataFrame({"text": ["a"] * 5}).to_parquet()),
    ],
    ids=["txt", "csv", "pairs", "json", "jsonl", "parquet"],
)
def test_too_many_prompts(write, monkeypatch, name, content):
    monkeypatch.setattr(limits, "ROWS", 4)
    with pytest.raises(InputError, match="more than 4 rows"):
        read_prompts(write(name, content))


@pytest.mark.parametrize("depth", [101, 400, 100_000])
def test_nesting(write, depth):
    lists = "[" * depth + "1" + "]" * depth
    groups = '{"data": [' * depth + '"a"' + "]}" * depth
    for text in (f'{{"text": "a", "x": {lists}}}', json.dumps({"messages": lists}), groups):
        with pytest.raises(InputError, match="more than 100 levels"):
            read_prompts(write("p.json", text))


LONG = "word " * 30


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"a\n{LONG}"),
        ("p.csv", f"text\n{LONG}"),
        ("p.csv", "text\n" + "," * 200),
        ("p.jsonl", [{"text": "a", "response": LONG}]),
        ("p.jsonl", [{"messages": [{"role": "user", "content": LONG[:60]}] * 3}]),
        ("p.jsonl", [{"question": LONG[:60], "passage": LONG[:60].upper()}]),
        ("p.xlsx", [["text"], [LONG]]),
        ("p.parquet", pd.DataFrame({"text": [LONG]}).to_parquet()),
    ],
    ids=["txt", "csv", "commas", "response", "turns", "joined", "xlsx", "parquet"],
)
def test_a_text_that_is_too_long(write, monkeypatch, name, content):
    monkeypatch.setattr(limits, "CHARACTERS", 100)
    with pytest.raises(InputError, match="characters, and the limit is 100"):
        read_prompts(write(name, content))


def test_too_many_columns(write):
    record = {"text": "a"} | {f"c{n}": "b" for n in range(4999)}
    frame = pd.DataFrame([record])
    sources = [
        *(frame, [record], write("p.jsonl", [record]), write("p.csv", frame.to_csv(index=False))),
        [{"text": "a", name: "b"} for name in record],
    ]
    for source in sources:
        with pytest.raises(InputError, match="columns, and the limit is 1,000"):
            read_prompts(source)


def test_a_wide_header_under_a_title_is_refused_before_the_sheet_is_loaded(write, monkeypatch):
    path = write("p.xlsx", [["Title"], ["text", *(f"c{n}" for n in range(1000))]])
    monkeypatch.delattr("openpyxl.reader.excel.WorksheetReader")
    with pytest.raises(InputError, match="has 1,001 columns"):
        read_prompts(path)
