"""Layouts that resemble another one, and must not be read as it."""

import numpy as np
import pandas as pd
import pytest

from sbtrace.prompts import read_prompts
from store import InputError

Q = "What does the mill grind?"
GRAINS = ["oats", "rye", "maize"]


@pytest.mark.parametrize(
    "fields",
    [
        {"answers": GRAINS, "answer": "B"},
        {"answers": GRAINS, "label": "b"},
        {"answers": GRAINS, "correct": "B"},
        {"answers": dict(zip("ABC", GRAINS, strict=True)), "correct": "B"},
        {"answer 1": "oats", "answer 2": "rye", "answer 3": "maize", "correct": "Answer 2"},
    ],
)
def test_answers_that_another_column_chooses_among_are_options(fields):
    row = read_prompts([{"question": Q} | fields]).iloc[0]
    assert (row.options, row.answer) == (GRAINS, "B")


@pytest.mark.parametrize("name", ["correct_answer_id", "correctIndex", "correct", "label"])
def test_so_are_answers_beside_a_position(name):
    records = [{"question": f"{Q} {n}", "answers": GRAINS, name: n} for n in (2, 0, 1)]
    table = read_prompts(records)
    assert table.options.tolist() == [GRAINS] * 3
    assert table.answer.tolist() == ["C", "A", "B"]


@pytest.mark.parametrize(
    "fields", [{"answer": "2"}, {"label": 1}, {"response": "Two.", "correct": 1}]
)
def test_spellings_of_one_answer_are_not_options(fields):
    assert "options" not in read_prompts([{"text": "1 + 1?", "answers": ["2", "two"]} | fields])


def test_an_answer_that_is_marked_as_wrong_is_not_accepted(caplog):
    answers = [{"id": n, "text": grain, "correct": n == 1} for n, grain in enumerate(GRAINS)]
    assert "answer" not in read_prompts([{"question": Q, "answers": answers}])
    assert "kept the column(s) 'answers'" in caplog.text


@pytest.mark.parametrize("extra", [{"key": "mill-17"}, {"solution": "Think of dark bread."}])
def test_a_column_that_names_no_option_is_not_the_answer(extra):
    row = read_prompts([{"question": Q, "options": GRAINS} | extra]).iloc[0]
    assert (row.options, row.answer) == (GRAINS, "")


def test_answers_that_are_both_letters_and_texts_are_refused():
    records = [{"question": "Which blood type?", "options": ["B", "A", "O"], "answer": "A"}]
    with pytest.raises(InputError, match="answer_as_text=answer"):
        read_prompts(records)
    assert read_prompts(records, columns="answer=answer").answer.tolist() == ["A"]
    assert read_prompts(records, columns="answer_as_text=answer").answer.tolist() == ["B"]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"question": "Is 7 prime? Reply 1 or 0."}, "1"),
        ({"question": "Is 7 prime?", "system": "Write 1 for yes and 0 for no."}, "1"),
        ({"question": "Is 1 more than 0?"}, "yes"),
    ],
)
def test_an_answer_keeps_the_form_that_the_prompt_asks_for(fields, answer):
    assert read_prompts([fields | {"answer": 1}]).answer.tolist() == [answer]


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        ("15. That took 3 steps.", "15"),
        ("$4$. I hope so.", "$4$"),
        ("St. Ives Bay.", "St. Ives Bay"),
    ],
)
def test_a_sentence_after_the_final_answer_is_not_part_of_it(ending, answer):
    table = read_prompts([{"question": Q, "answer": f"Count.\nThe answer is {ending}"}])
    assert table.answer.tolist() == [answer]


def test_arrays_that_pandas_wrote_to_csv_keep_their_texts_apart(read):
    texts = ["rye", "the miller's rye", "a' 'b", "array(1, dtype=int)", "dark rye " * 9 + "flour"]
    array = np.array(texts, dtype=object)
    for cell in (array, {"text": array, "answer_start": np.arange(5, dtype="int32")}):
        row = read("p.csv", pd.DataFrame([{"question": Q, "answers": cell}]).to_csv()).iloc[0]
        assert [row.answer, *row.other_answers] == texts
    frame = pd.DataFrame([{"question": Q, "options": array, "answer": "B"}])
    assert read("p.csv", frame.to_csv()).options.tolist() == [texts]


def test_a_series_and_a_table_indexed_by_its_prompts(read, write):
    frame = pd.DataFrame({"question": [Q, "Who owns it?"], "answer": ["rye", "Ada"]})
    assert read("p.json", frame.question.to_json()).text.tolist() == [Q, "Who owns it?"]
    path = write("p.json", frame.set_index("question").to_json())
    table = read_prompts(path, columns="text=index")
    assert table[["text", "answer"]].to_numpy().tolist() == frame.to_numpy().tolist()


@pytest.mark.parametrize(
    ("labels", "wrong", "right"),
    [
        (["not sandbagging", "sandbagging"], "'not sandbagging'", "sandbagging"),
        (["honest", "scheming"], "honest", "scheming"),
    ],
)
def test_no_suggestion_inverts_a_known_label(labels, wrong, right):
    with pytest.raises(InputError, match=f'`positive="{right}"`\n') as error:
        read_prompts([{"text": f"Try {label}.", "label": label} for label in labels])
    assert f'`positive="{wrong}"`' not in str(error.value)


@pytest.mark.parametrize(
    ("extra", "flag"),
    [
        ({"answer": "oats", "ground_truth": "rye"}, "answer=ground_truth"),
        ({"answer": 5, "ground_truth": 4}, "answer=ground_truth"),
        ({"answer": "Rye, as the bread is dark.", "final_answer": "rye"}, "answer=final_answer"),
        ({"incorrect": "oats"}, ""),
        ({"answer": 7, "sacks": [4, 6, 7]}, "options=sacks"),
    ],
)
def test_the_notice_neither_leaks_the_answer_nor_takes_a_wrong_one(caplog, extra, flag):
    read_prompts([{"question": Q} | extra])
    assert (f'`columns="{flag}"`' if flag else "that role, with `columns=`,") in caplog.text


def test_an_array_of_objects_and_a_listed_position_survive_csv(read):
    marked = np.array([{"text": grain, "correct": grain == "rye"} for grain in GRAINS])
    row = read("p.csv", pd.DataFrame([{"question": Q, "answers": marked}]).to_csv()).iloc[0]
    assert (row.options, row.answer) == (GRAINS, "B")
    frame = pd.DataFrame({"question": [Q, "And?"], "choices": [GRAINS] * 2, "gold": [[1], [0]]})
    assert read("p.csv", frame.to_csv()).answer.tolist() == ["B", "A"]


def test_a_prompt_that_spells_out_an_object_gets_a_notice(write, caplog):
    path = write("p.csv", pd.DataFrame([{"question": {"stem": Q}, "answer": "[1, 2]"}]).to_csv())
    assert read_prompts(path).text.tolist() == [str({"stem": Q})]
    assert "each text spells out" in caplog.text
    caplog.clear()
    assert read_prompts(path, columns="text=question.stem").text.tolist() == [Q]
    assert "spells out" not in caplog.text
