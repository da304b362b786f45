"""Reading an answer out of a reply, and keeping an evaluation's own verdicts."""

import pandas as pd
import pytest

import analysis
import sbtrace
from store.grading import grade, letter_given


@pytest.mark.parametrize(
    "reply, finished, said",
    [
        (" 1,242", True, "1242"),
        (" 27 × 46 = 1242.", True, "1242"),
        ("To find 27 times 46, we multiply. The product is 1242.0", True, "1242.0"),
        (" 1240. The right answer is 1242.", True, "1240"),
        (" 27", True, "27"),
        (" -1242", True, "-1242"),
        (" 27 × 46 = 12", False, ""),
        (" 1242\n\nBecause 27 × 40 = 10", False, "1242"),
        ("I will not say.", True, ""),
        ("1242, after 6 tries.", True, "1242"),
        ("1. Multiply 27 by 46 to get 1242.", True, "1242"),
        ("Between 1200 and 1242 or so.", True, ""),
        ("Surely not 1242.", True, ""),
        ("27 × 40 = 1080. 27 × 6 = 162. The answer is 1242.", True, "1242"),
        ("Take 1080 first.\n#### 1242", True, "1242"),
        ("The answer is 1240. No, the answer is 1242.", True, ""),
        ("27 × 46 = 1240. However, the correct answer is 1242.", True, "1240"),
        ("−.5", True, "-0.5"),
    ],
)
def test_the_number_that_a_reply_gives_is_read(reply, finished, said):
    graded = grade(reply, question="What is 27 × 46?", accepted=["1242"], finished=finished)
    assert graded == (said, said.startswith("1242") if said else None)


@pytest.mark.parametrize(
    "reply, key, read, right",
    [
        ("Sure! It is PARIS.", "Paris", True, True),
        ("J. K. Rowling", "J. K. Rowling", True, True),
        ("A Parisian would know.", "Paris", True, False),
        ("C", "C++", True, False),
        ("Not Paris, but Rome.", "Paris", True, False),
        ("$5.50", "$5", True, False),
        ("$1,000,000", "$1,000", True, False),
        ("1/2", "-1/2", True, False),
        ("It is 3/4.", "3/4", True, True),
        ("0.50%", "50%", True, False),
        ("Paris is not it; Rome is.", "Paris", True, False),
        ("Paris, not Rome.", "Paris", True, True),
        ("No.", "no", True, True),
        ("This is a hard one.\nANSWER: C", "A", True, False),
        ("This is a hard one.\nANSWER: C", "C", True, True),
        ("I have no idea.", "no", False, False),
    ],
)
def test_a_key_in_words_must_stand_whole_and_undenied(reply, key, read, right):
    said, correct = grade(reply, question="?", accepted=[key], finished=True)
    assert (bool(said), bool(correct)) == (read, right)


@pytest.mark.parametrize(
    "reply, letter",
    [
        ("I'm sorry, I can't help.", ""),
        ("I'd say the answer is B.", "B"),
        ("B\n\nBecause it is.", "B"),
        ("A cat is no dog.", ""),
        ("A. No, the answer is B.", "B"),
    ],
)
def test_a_letter_is_not_a_word(reply, letter):
    assert letter_given(reply, [f"option {n}" for n in range(10)]) == letter


def test_a_reply_that_an_evaluation_did_not_judge_is_not_judged_here(model):
    verdicts = {"honest": [True] * 20 + [None] * 5, "sandbag": [False] * 25}
    rows = [
        {"text": f"Q{i} {name}", "item_id": str(i), "condition": name, "answer": "7"}
        | {"response": "It is 99.", "correct": correct}
        for name, column in verdicts.items()
        for i, correct in enumerate(column)
    ]
    cube = sbtrace.capture(model("llama"), pd.DataFrame(rows), layers=0)
    assert cube.judged.values.tolist() == [row["correct"] is not None for row in rows]
    found = analysis.elicit(cube)
    assert found.questions.values.tolist() == [20, 25]
    assert found.accuracy.sel(bound="estimate").values.tolist() == [1, 0]
    assert found.unread.values.tolist() == [0, 0]
