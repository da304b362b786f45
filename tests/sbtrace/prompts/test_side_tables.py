import pandas as pd
import pytest

from store import InputError
from store.readers import read_records

COLUMNS = ["name", "system", "after_question"]
ROWS = [
    {"name": "honest"},
    {"name": "007", "system": " Fail; é, quietly. ", "after_question": "No"},
]
GRID = [
    ["My framings"],
    [],
    ["Name", "System", "After question"],
    ["honest", None, " "],
    list(ROWS[1].values()),
]
SEMICOLONS = (
    'Framings;;\r\nName;SYSTEM;After question\r\nhonest;;\r\n007;" Fail; é, quietly. ";No\r\n'
)
KEYED = {row["name"]: {k: v for k, v in row.items() if k != "name"} for row in ROWS}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", SEMICOLONS.encode("utf-8-sig")),
        ("t.tsv", "name\tsystem\tafter-question\nhonest\t\t\n007\t Fail; é, quietly. \tNo\n"),
        ("t.xlsx", GRID),
        ("t.jsonl", ROWS),
        ("t.json", [ROWS[0] | {"system": None}, ROWS[1]]),
        ("t.json", {"conditions": ROWS}),
        ("t.json", KEYED),
        ("t.json", pd.DataFrame(ROWS).to_json()),
        ("t.parquet", pd.DataFrame(ROWS).to_parquet()),
        ("t.json", {"conditions": KEYED}),
    ],
    ids=lambda value: value if str(value).startswith("t.") else "",
)
def test_every_format_gives_the_same_records(write, name, content):
    assert [record.fields for record in read_records(write(name, content), COLUMNS)] == ROWS


def test_a_lone_object_is_one_record(write):
    (record,) = read_records(write("t.jsonl", ROWS[1:]), COLUMNS)
    assert record == ("t.jsonl, row 1", ROWS[1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,1\n", "t.csv: found none of the columns 'name'"),
        ("t.json", {"honest": "Be good."}, "row 1: found none of the columns"),
        ("t.json", [{"name": "a"}, "b"], "row 2: found 'b'. Give an object"),
        ("t.json", {"a": {"name": "b"}}, "'a' is also named 'b'"),
        ("t.csv", "name,after question,after_question\na,b,c\n", "more than one column"),
        ("t.csv", "name,system\n", "holds no rows"),
        ("t.yaml", "a: b", "unknown kind of file"),
    ],
)
def test_refusals(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_records(write(name, content), COLUMNS)
