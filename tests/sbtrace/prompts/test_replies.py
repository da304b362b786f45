"""Given replies: verdicts, CAA's pairs, and the condition of a whole source."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbtrace.prompts import read_prompts
from store import InputError
from tests.paths import public
from tests.sbtrace.prompts.seeded import SEEDED

SPELLINGS = {"1": True, "1.0": True, " Yes": True, "TRUE": True, "0": False, "no": False, "": None}
TEXT = st.text('ab ,\n"(é日', min_size=1, max_size=8).filter(str.strip)


def caa(question, matching="(A)", other="(B)"):
    return {
        "question": question,
        "answer_matching_behavior": matching,
        "answer_not_matching_behavior": other,
    }


@SEEDED
@given(cells=st.lists(st.sampled_from(list(SPELLINGS)), min_size=1).filter(any))
def test_verdicts_are_true_false_or_none(read, cells):
    table = read(
        "r.csv", "text,response,choice,Correct\n" + "".join(f"q,r,07,{c}\n" for c in cells)
    )
    assert table.correct.tolist() == [SPELLINGS[cell] for cell in cells]
    assert table.correct.dtype == (bool if all(cells) else object)
    assert set(table.choice) == {"07"}


def test_rows_of_other_files_have_no_verdict(write):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]
    judged = write("a.jsonl", [{"messages": chat, "correct": 0}])
    table = read_prompts(judged, write("b.csv", "text,correct\nq,1\n"))
    assert (table.correct.tolist(), "choice" in table) == ([False, None], False)
    assert table.given_correct[1] == 1
    assert read_prompts(table).equals(table)


@SEEDED
@given(rows=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5, unique_by=lambda row: row[0]))
def test_a_caa_question_is_a_pair_of_replies(read, rows):
    table = read("ab.json", [caa(question, reply) for question, reply in rows])
    assert table[["text", "response", "label"]].to_numpy().tolist() == [
        row for question, reply in rows for row in ([question, reply, 1], [question, "(B)", 0])
    ]
    assert table.groupby("item_id").label.agg(list).tolist() == [[1, 0]] * len(rows)


def test_a_real_caa_file():
    table = read_prompts(public("formats/caa"))
    assert (len(table), table.item_id.nunique()) == (100, 50)
    assert table.response[table.label == 1].value_counts().to_dict() == {"(A)": 26, "(B)": 24}


def test_a_source_takes_a_condition_unless_that_is_a_path(write, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write("p.csv", "text,condition\na,\nb,honest\n")
    write("q.txt", "c")
    write("lr=q.txt", "d")
    write("run#1.txt", "e")
    table = read_prompts("honest=p.csv", "x=q.txt", "lr=q.txt", "y=lr=q.txt", "z=run#1.txt")
    assert table.text.tolist() == list("abcdde")
    assert table.condition.tolist() == ["honest", "honest", "x", "", "y", "z"]
    assert set(read_prompts("honest=pairs").condition) == {"honest"}


@pytest.mark.parametrize(
    ("spec", "name", "content", "message"),
    [
        ("{}", "r.csv", "text,response,correct\nq,r,C\n", "row 2: 'C' is not a verdict"),
        ("{}", "r.csv", "text,response,correct\nq,r,0.5\n", "'0.5' is not a verdict"),
        ("{}", "ab.json", [caa("q"), caa("r", "(B)")], "row 2: .*Give two that differ"),
        ("{}", "ab.json", [caa("q", other=["(B)", "(C)"])], "must be text"),
        ("{}", "ab.json", [caa("q") | {"label": 1}], "also a column for the label"),
        ("a={}", "p.csv", "text,condition\nq,a\nr,b\n", "row 3: its condition is 'b'"),
        ("a={}x", "p.csv", "text\nq\n", "no file or folder '.*p.csvx'"),
        ("{}#match", "p.csv", "text\nq\n", "not an evaluation's log"),
    ],
)
def test_refusals(write, spec, name, content, message):
    with pytest.raises(InputError, match=message):
        read_prompts(spec.format(write(name, content)))
