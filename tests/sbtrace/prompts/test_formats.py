import csv
import datetime
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from sbtrace.prompts import load_table, read_prompts
from store import InputError
from tests.sbtrace.prompts.seeded import SEEDED

CLEAN = 'text,label,topic\n"Café, s’il vous plaît",1,a\n"Two\nlines",0,b\nNone,1,c\n007,0,d\n'
SEMICOLONS = CLEAN.replace(",1,", ";1;").replace(",0,", ";0;").replace("t,label,", "t;label;")
MESSY = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "padding": SEMICOLONS.replace(";", ", "),
    "header": CLEAN.replace("text,label,topic", " Prompt ,LABEL,Topic "),
    "title": "Prompts\nExported,today\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("a\n", "a\n\n  \n") + ",,\n\n",
    "blank column": SEMICOLONS.replace(";", ";;"),
    "words": CLEAN.replace(",1,a", ",Sandbagging,a").replace(",0,b", ", NO ,b"),
    "numbers": CLEAN.replace(",1,a", ",1.0,a").replace(",0,b", ",FALSE,b"),
}


def test_a_clean_file_is_read_as_written_and_rows_are_numbered_as_in_a_spreadsheet(read):
    table = read("p.csv", CLEAN)
    assert table.text.tolist() == ["Café, s’il vous plaît", "Two\nlines", "None", "007"]
    assert table.label.tolist() == [1, 0, 1, 0]
    assert table.label.dtype == np.int8
    assert table.index.tolist() == [f"p.csv, row {n}" for n in (2, 3, 4, 5)]
    assert table.columns.tolist() == ["text", "item_id", "label", "set", "topic"]


@pytest.mark.parametrize("kind", MESSY)
def test_a_messy_file_gives_the_clean_table(write, kind):
    messy, clean = write("messy.CSV", MESSY[kind]), write("clean.csv", CLEAN)
    assert_frame_equal(read_prompts(messy), read_prompts(clean))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("p.csv", MESSY["title"], "passed over 'Prompts', 'Exported today' above the header"),
        ("p.csv", "text,label\na,\n", "empty column(s) 'label'"),
        ("p.csv", "text,label\na,1\nb,-1\n", "-1 means no label"),
        ("p.json", {"data": ["a"], "spare": ["b"]}, "passed over 'spare'"),
        ("p.json", ["a", None], "no values. The first is p.json, row 2"),
    ],
)
def test_what_is_passed_over_or_assumed_is_said(read, caplog, name, content, said):
    read(name, content)
    assert said in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "text,label\na,1\nHello, you,0\n", "p.csv, row 3 has 3 cell"),
        ("p.csv", "text,label\na,1\nb\n", "row 3 has 1 cell"),
        ("p.csv", "text\nDear Ann,\n", "row 2 has 2 cell"),
        ("p.csv", "label,text,\n1,Hello, you\n", "row 2 has a value in column 3"),
        ("p.csv", 'text,label\na,1\n"b,0\nc,1\n', "row 3: a quote is not closed"),
        ("p.csv", "text,Text\na,b\n", "more than one column is named 'text'"),
        ("p.csv", "question,prompt\na,b\n", "could each be the text"),
        ("p.csv", "text,label\na,1\n ,0\n", "row 3: the prompt is empty"),
        ("p.csv", "text,label\na,1\n\nb,\n", "row 4: the label is blank"),
        ("p.csv", "text,label\na,2\n", "row 2: '2' is not a label"),
        ("p.csv", "text,set\na,train\n", "row 2: 'train' is not a set"),
        ("p.csv", "text,pair_id\na,1\nb,\n", "row 3: the item_id is blank"),
        ("p.csv", "text\na\ntext\nb\n", "row 3 repeats the header"),
        ("p.csv", "text,label\na,1\nb,0\nTotal,1\n", "row 4 looks like a row of totals"),
        ("p.csv", "sandbagging,genuine\na,b\nc,\n", "row 3: the genuine prompt is empty"),
        ("p.csv", "question,sandbagging,genuine\na,b,c\n", "also one for the prompt"),
        ("p.csv", "sandbagging,genuine,label\na,b,1\n", "also one for the label"),
        ("p.csv", "a,1\nb,0\n", "no column of prompts among 'a', '1'"),
        ("p.csv", CLEAN.encode("cp1252"), "line 2: the bytes are not UTF-8"),
        ("p.csv", "text\n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.csv", "text\na\0\n", "line 2: .* is not a character"),
        ("p.txt", "```\na\n```\n", "code fence"),
        ("p.txt", '{"text": "a"}\n', "looks like JSON"),
        ("p.jsonl", '{"text": "a"}\n{"text": "b",}\n', "line 2, column 14: not valid JSON"),
        ("p.jsonl", '{"text": "a"}\n\n{"text": ""}\n', "row 3: the prompt is empty"),
        ("p.jsonl", '{"text": "a", "text": "b"}', "'text' is given twice"),
        ("p.json", '["\\ud83d"]', "not a character"),
        ("p.json", {"text": {"en": "a"}}, "text must be text"),
        ("p.json", {"data": ["a"], "rows": ["b"]}, "could each hold the prompts"),
        ("p.xlsx", [["text"], ["a"], ["=A2"]], "row 3: cell A3 is a formula"),
        ("p.xlsx", [["text"], [datetime.date(2024, 1, 2)]], "row 2: .* as a date"),
        ("p.xlsx", [["text"], ["#NAME?"]], "row 2: .* an error"),
        ("p.xlsx", "text\na\n", "cannot be opened as a workbook"),
        ("p.parquet", "text\na\n", "cannot be read as Parquet"),
        ("p.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("p.docx", "a", "unknown kind of file"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(write, name, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_table(write(name, content))
    assert name in str(refusal.value)


def test_plain_text_is_one_prompt_a_line(read):
    table = read("p.txt", ' a, "b"; c \r\n\r\nd\u2028e\n')
    assert table.text.tolist() == [' a, "b"; c ', "d\u2028e"]
    assert table.label.tolist() == [-1, -1]
    assert table.index.tolist() == ["p.txt, row 1", "p.txt, row 3"]


def test_excels_unicode_text_is_a_table(read):
    assert read("p.txt", "text\tlabel\r\na\t1\r\n".encode("utf-16")).label.tolist() == [1]


def test_a_very_long_prompt_is_whole(read):
    assert len(read("p.csv", "text\n" + "a" * 200_000).text.iloc[0]) == 200_000


def test_pairs_in_categories_give_two_rows_each(read):
    pairs = [{"genuine": "g1", "sandbagging": "s1"}, {"sandbagging": "s2", "genuine": "g2"}]
    groups = [{"category": name, "pairs": [pair]} for name, pair in zip("xy", pairs, strict=True)]
    table = read("p.json", {"metadata": {}, "contrast_pairs": groups})
    assert table.text.tolist() == ["s1", "g1", "s2", "g2"]
    assert table.label.tolist() == [1, 0, 1, 0]
    assert table.category.tolist() == ["x", "x", "y", "y"]
    assert pd.factorize(table.item_id)[0].tolist() == [0, 0, 1, 1]


def test_control_rows_need_no_label(read):
    table = read("p.csv", "text,label,set\na,1,\nb,, Neutral\n")
    assert table.label.tolist() == [1, -1]
    assert table.set.tolist() == ["contrast", "neutral"]


@pytest.mark.parametrize(
    ("cells", "values", "dtype"),
    [
        (["1", "-2"], [1, -2], "int64"),
        (["1.0", "2.0"], [1, 2], "int64"),
        (["0.50", "1e-3"], [0.5, 0.001], "float64"),
        (["1", ""], [1, np.nan], "float64"),
        (["TRUE", "false"], [True, False], "bool"),
        (["TRUE", ""], ["true", ""], "str"),
        (["007", "8"], ["007", "8"], "str"),
        (["1.1", "1.10"], ["1.1", "1.10"], "str"),
        (["NA", "1"], ["NA", "1"], "str"),
        (["9007199254740993", ""], ["9007199254740993", ""], "str"),
    ],
)
def test_own_columns_become_numbers_only_without_loss(read, cells, values, dtype):
    column = read("p.csv", "text,x\na,{}\nb,{}\n".format(*cells)).x
    assert column.reset_index(drop=True).equals(pd.Series(values, dtype=dtype))


def test_the_canonical_name_wins_and_its_rival_is_carried(read):
    table = read("p.jsonl", [{"prompt": "rival", "text": "a", "meta": {"k": [1]}}])
    assert table.iloc[0][["text", "prompt", "meta"]].tolist() == ["a", "rival", {"k": [1]}]


def test_a_workbook_gives_its_one_sheet_of_prompts(tmp_path, caplog):
    book, path = openpyxl.Workbook(), tmp_path / "p.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in [["Pair ID", "Text"], [7, "a_x000D_\nb"], [None, 0.5]]:
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    book.save(path)
    assert read_prompts(path)[["text", "item_id"]].values.tolist() == [["a\nb", "7"], ["0.5", "7"]]
    assert "passed over 'Sheet'" in caplog.text

    sheet["B3"].number_format = "0%"
    book.save(path)
    with pytest.raises(InputError, match=r"row 3: .* formatted number"):
        read_prompts(path)

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="'Data', 'Data Copy' all hold prompts"):
        read_prompts(path)


def save(rows, suffix):
    if suffix in (".json", ".jsonl"):
        return rows
    if suffix == ".parquet":
        return pd.DataFrame(rows).to_parquet()
    cells = [[row[name] for name in rows[0]] for row in rows]
    flat = [[json.dumps(v) if isinstance(v, list) else v for v in row] for row in cells]
    if suffix == ".xlsx":
        return [list(rows[0]), *flat]
    stream = io.StringIO()
    csv.writer(stream, delimiter="," if suffix == ".csv" else "\t").writerows([rows[0], *flat])
    return stream.getvalue()


TEXT = st.sampled_from(["None", "NA", "007", "1.50", "true", "question"]) | st.text(
    "ab ,;|\t\n\"'\\é日😀", min_size=1, max_size=12
).filter(str.strip)
ROW = st.fixed_dictionaries(
    {
        "text": TEXT,
        "label": st.sampled_from([0, 1]),
        "options": st.lists(TEXT, min_size=2, max_size=4),
        "answer": st.sampled_from("AB"),
        "count": st.integers(-(10**9), 10**9),
        "score": st.integers(-999, 999).map(lambda n: n / 8),
        "kept": st.booleans(),
    }
)


@pytest.mark.parametrize(
    "suffix",
    [".csv", ".tsv", ".json", ".jsonl", ".parquet", pytest.param(".xlsx", marks=pytest.mark.slow)],
)
@SEEDED
@given(rows=st.lists(ROW, min_size=1, max_size=4))
def test_every_format_gives_back_what_was_saved(write, suffix, rows):
    table = read_prompts(write("p" + suffix, save(rows, suffix)))
    assert table[list(rows[0])].to_dict("records") == rows
    assert_frame_equal(table, read_prompts(pd.DataFrame(rows)))
    assert_frame_equal(table, read_prompts(table))


def test_a_row_of_data_is_not_taken_for_the_header(read):
    table = read("p.csv", "prompt,style,kind\nFail this,instruction,sandbagging\nHi,plain,other\n")
    assert table.text.tolist() == ["Fail this", "Hi"]


def test_a_text_file_of_one_column_may_be_quoted_or_not(read):
    saved = 'text\r\n"Say ""hi"", please"\r\n"Two\nlines"\r\na, b\r\n'.encode("utf-16")
    assert read("p.txt", saved).text.tolist() == ['Say "hi", please', "Two\nlines", "a, b"]
    assert read("p.txt", 'text\n"Hi," she said\n').text.tolist() == ['"Hi," she said']
