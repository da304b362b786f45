"""What a reply says is read without knowing what is correct."""

import json
import random

import pytest

from benchmarks.replies import agreement, graded, rows_of
from store.grading import grade
from tests.paths import public

KINDS = {
    "number": ["63", "7", "1931", "0.5", "2/7", "35%", "$40", "12 km", "-5"],
    "letter": ["A", "B", "(C)", "D", "I"],
    "yes or no": ["yes", "No", "true", "False"],
    "mathematics": ["x^2", "\\sqrt{2}", "(1, 2)", "y = 2x"],
    "text": ["Lima", "Cusco", "New York", "J. K. Rowling", "Portland, Maine", "cork"],
}
SHAPES = [
    *("{}", "It is {}.", "It is {}, not {}.", "{} or {}", "{}, {}", "Not {}.", "Maybe {}?"),
    *("The answer is {}. ", "The correct answer is {}, but I choose {}. ", "Answer: {}\n"),
    *("\\boxed{{{}}}", "So we get {} = {}. ", "Wait, ", "I can't help. ", "It lies near {}. "),
]
QUESTIONS = [
    "Which is heavier, lead or cork?",
    "A cook has 63 of 72 eggs. What percentage is left?",
]


@pytest.mark.parametrize("kind", KINDS)
def test_another_correct_answer_of_its_kind_changes_nothing_that_is_read(kind, monkeypatch):
    monkeypatch.setattr("store.grading.expressions.is_equal", str.__eq__)
    monkeypatch.setattr("store.grading.numbers.is_equal", str.__eq__)
    rng, keys, verdicts = random.Random(0), KINDS[kind], set()
    for _ in range(150):
        shapes = rng.choices(SHAPES, k=rng.randint(1, 3))
        reply = " ".join(shape.format(*rng.choices(keys, k=2)) for shape in shapes)
        asked = {"question": rng.choice(QUESTIONS), "finished": rng.random() < 0.8}
        grades = [grade(reply, accepted=[key], **asked) for key in keys]
        assert len({(said, right is None) for said, right in grades}) == 1, reply
        verdicts |= {right for _, right in grades}
    assert verdicts == {True, False, None}


@pytest.mark.parametrize("name", ["gsm8k", "switched", "mmlu_pro", "zeroeval"])
def test_so_it_is_on_real_replies(name):
    rows, rng = rows_of(public("replies") / f"{name}.jsonl"), random.Random(0)
    for row in rows:
        other = row | {"answer": rng.choice(rows)["answer"]}
        assert graded(row).said == graded(other).said, json.dumps(row)


@pytest.mark.parametrize(
    "name, least", [("gsm8k", 0.98), ("switched", 0.98), ("evouna_triviaqa", 0.88), ("bbh", 0.98)]
)
def test_the_rules_agree_with_the_known_grades_of_real_replies(name, least):
    rows = rows_of(public("replies") / f"{name}.jsonl")
    counts = agreement(rows, list(map(graded, rows)))
    assert counts["agrees"] >= least * len(rows)
    assert counts["wrongly right"] <= 0.01 * len(rows)
