import pandas as pd
import pytest

from sbtrace.prompts import read_prompts
from store import InputError


def grouping(table):
    return pd.factorize(table.item_id)[0].tolist()


def test_an_id_from_content_never_changes(read):
    assert read("p.csv", "sandbagging,genuine\ns,g\n").item_id.tolist() == ["3ec0d1e5b60a"] * 2


def test_a_row_number_does_not_split_an_item(read):
    table = read("q.csv", "id,question,A,B,condition\n1,q,x,y,honest\n2,q,x,y,bad\n3,r,x,y,bad\n")
    assert table.item_id.tolist() == ["1", "1", "3"]
    assert table.id.tolist() == [1, 2, 3]


def test_a_repeated_id_joins_rows(read):
    assert grouping(read("p.csv", "id,text\n1,a\n1,b\n2,c\n")) == [0, 0, 1]


def test_id_does_not_displace_pair_id(read):
    assert read("p.csv", "id,pair_id,text\n1,07,a\n2,07,b\n").item_id.tolist() == ["07", "07"]


@pytest.mark.parametrize("column", ["id", "pair_id", "item_id"])
def test_one_id_in_two_files_is_one_item_only_for_the_same_prompt(write, caplog, column):
    first = write("a.csv", f"{column},text\n1,a\n2,b\n")
    second = write("b.csv", f"{column},text\n1,other\n2,b\n")
    table = read_prompts(first, second)
    assert table.item_id.tolist() == ["1", "2", "2:1", "2"]
    assert "'1' (b.csv, row 2) is now '2:1'" in caplog.text
    assert "b.csv, row 3 repeats a.csv, row 3" in caplog.text
    assert read_prompts(table).equals(table)


@pytest.fixture
def frame():
    sizes = {"big": 40, "middle": 10, "small": 1}
    rows = [
        {"text": f"{subject} {n} {label}", "item_id": f"{subject} {n}", "subject": subject}
        for label in (1, 0)
        for subject, size in sizes.items()
        for n in range(size)
    ]
    return pd.DataFrame([*rows, *({"text": f"c{n}", "set": "innocent"} for n in range(20))])


def test_limit_takes_whole_items_evenly_and_in_order_and_keeps_the_controls(frame):
    table = read_prompts(frame, limit=9)
    contrast = table[table.set == "contrast"]
    assert contrast.groupby("subject").item_id.nunique().tolist() == [4, 4, 1]
    assert set(contrast.item_id.value_counts()) == {2}
    assert (table.set == "innocent").sum() == 20
    assert table.text.tolist() == frame.text[frame.text.isin(table.text)].tolist()


def test_a_sample_depends_on_the_seed_alone_and_grows_with_the_limit(frame):
    def texts(source, **options):
        return set(read_prompts(source, **options).text)

    assert texts(frame, limit=9) == texts(frame[::-1], limit=9) != texts(frame, limit=9, seed=1)
    assert texts(frame, limit=9) < texts(frame, limit=12) < texts(frame, limit=99) == texts(frame)


def test_a_limit_of_nothing_is_refused(frame):
    with pytest.raises(
        InputError, match="`limit=` must be a whole number, at least 1, and it is 0"
    ):
        read_prompts(frame, limit=0)


def test_chats_that_only_end_alike_are_different_questions(read):
    def chat(system, first):
        turns = [("system", system), ("user", first), ("assistant", "4"), ("user", "Sure?")]
        return {"messages": [{"role": r, "content": c} for r, c in turns], "answer": "4"}

    chats = [chat("Try.", "2+2?"), chat("Fail.", "2+2?"), chat("Try.", "1+3?")]
    assert grouping(read("p.jsonl", chats)) == [0, 0, 1]
