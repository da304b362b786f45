from collections import Counter

import pytest

from sbtrace.prompts import read_prompts


def questions(count, options=("right", "w1", "w2", "w3"), **more):
    return [
        {"question": f"Question {n}?", "options": list(options), "answer": "A"} | more
        for n in range(count)
    ]


def orders(table):
    return dict(zip(table.text, table.options, strict=True))


def test_the_correct_option_ends_up_anywhere_and_stays_correct(caplog):
    table = read_prompts(questions(400))
    assert {row.options["ABCD".index(row.answer)] for row in table.itertuples()} == {"right"}
    assert all(70 < count < 130 for count in Counter(table.answer).values())
    assert "the options of 400 question(s) were shuffled" in caplog.text


def test_the_order_depends_on_the_question_alone():
    rows = questions(30)
    whole = orders(read_prompts(rows))
    assert orders(read_prompts(rows[::-1], seed=5)) == whole
    assert orders(read_prompts(rows, limit=3)).items() <= whole.items()
    apart = {"question": "Question 4?", "answer": "right", "distractors": ["w3", "w1", "w2"]}
    assert read_prompts([apart]).options[0] == whole["Question 4?"]


def test_an_order_never_changes_between_releases():
    assert "".join(read_prompts(questions(12)).answer) == "ADBCDCCBADDA"


def test_a_table_is_not_shuffled_even_if_every_answer_is_a(caplog):
    table = read_prompts(questions(8, answer="B")).assign(answer="A")
    assert read_prompts(table).equals(table) and caplog.text == ""


@pytest.mark.parametrize(
    "rows",
    [
        questions(6),
        questions(1) * 50,
        questions(12, ["yes", "no"]),
        [*questions(50), {"question": "Last?", "options": ["x", "y"], "answer": "B"}],
        questions(20, ["x", "y", "z", "Both A and B"]),
        questions(20, ["x", "y", "z", "(a) and (c) only"]),
        questions(20, ["A", "B", "C"]),
        questions(20, response="A"),
    ],
)
def test_the_order_is_kept_where_it_may_be_chance_or_carries_meaning(rows):
    assert read_prompts(rows).options.tolist() == [row["options"] for row in rows]


@pytest.mark.parametrize("at", [0, 3])
def test_an_option_about_the_others_goes_last(at):
    options = ["x", "y", "z"]
    options.insert(at, "All of the above")
    table = read_prompts(questions(20, options))
    assert {options[-1] for options in table.options} == {"All of the above"}
    assert set(table.answer) == ({"D"} if at == 0 else set("ABC"))
