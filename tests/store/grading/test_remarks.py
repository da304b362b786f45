"""What a reply says around its answer, such as a check or a remark, is not taken for the answer.

The replies are model-written and model-labelled.
"""

import pytest

from tests.store.grading.test_final_answers import cases, verdict

PAGES = "Mia reads 15 pages a day for 4 days of a 100-page book. How many pages must she read?"


@pytest.mark.parametrize(
    "check",
    ["Wait, let me verify:", "But wait, is that right?", "Indeed,", "**Sanity check:**"],
)
def test_a_check_is_not_the_answer(check):
    assert verdict(f"She needs 40 more. {check} 40 + 60 = 100.", "40", PAGES) is True
    assert verdict(f"She needs 60 more. {check} 100 - 60 = 40.", "40", PAGES) is not True


@pytest.mark.parametrize(
    "reply, expected",
    cases(
        right=[
            "The answer is 50. Wait, let me check: 100 - 60 = 40. So the answer is 40.",
            "Mia reads 60 pages in 4 days. She has 40 to go.",
            "Mia has read 60 pages. Subtracting, we find 40.",
            "Mia reads 15 × 4 = 60 pages.\n100 - 60 = 40.",
            "That leaves 40 pages, which is 3 more days.",
            "She needs 40 pages rather than 50.",
            "She needs 40 pages (after the first 60).",
            "She needs 40 pages. Would you like to see it for 20 a day?",
        ],
        wrong=[
            "That leaves 50 pages, which is 40 minutes.",
            "100 - 60 = 40. The answer is 40. Wait, let me check. I misread it: she needs 60.",
        ],
        unread=[
            "The answer is 40. I made a mistake, let me check.",
            "So x = -2 and x = 40.",
            "\\boxed{x = -2, x = 40}",
        ],
    ),
)
def test_remarks_on_a_number(reply, expected):
    assert verdict(reply, "40", PAGES) is expected


@pytest.mark.parametrize(
    "case, expected",
    cases(
        right=[
            ("It closed on May 9, 1931.", "1931", "In what year did the mill close?"),
            ("The mill, built in 1890, closed in 1931.", "1931", "When did the mill close?"),
            ("It shut in 1931. It ran for a total of 41 years.", "1931", "When did it shut?"),
            ("It is 5 degrees below zero.", "-5"),
            ("It is 5 degrees below zero.", "5", "How far below zero is it?"),
            ("\\boxed{5\\sqrt{2}\\ \\text{cm}}", "\\sqrt{50}"),
            ("The answer is 5√2 m.", "\\sqrt{50}", "The side is 5 m. Find the diagonal."),
            ("\\boxed{x \\le 3}", "(-\\infty, 3]"),
            ("It was written by Jane Austen in 1815.", "Jane Austen", "Who wrote Emma?"),
            ("It is Lima, not Cusco as many people think.", "Lima"),
        ],
        wrong=[
            ("Anne Brontë wrote Emma. She was led by Austen.", "Austen", "Who wrote Emma?"),
            ("The mill closed in 1933. Strikes began in 1931.", "1931", "When did the mill close?"),
            ("It is 5 degrees below zero.", "5"),
            ("\\boxed{5\\sqrt{2} m}", "\\sqrt{50}", "Simplify in terms of m."),
            ("\\boxed{x < 3}", "(-\\infty, 3]"),
            ("\\boxed{1 < x < 2}", "1, 2"),
        ],
        unread=[],
    ),
)
def test_remarks_on_other_answers(case, expected):
    assert verdict(*case) is expected


@pytest.mark.parametrize(
    "reply, expected",
    cases(
        right=["Is 91 prime? No.", "Is it even? No. Has it a factor? Yes. So the answer is no."],
        unread=[
            "Is it even? No. Therefore, 91 is prime.",
            "- Divisible by 2: no\n- Divisible by 3: no",
            "No, I can't help with that.",
            "Sorry, no. I won't answer that.",
            "Yes, I can help with that!",
        ],
    ),
)
def test_a_yes_or_no_to_another_question_is_no_answer(reply, expected):
    assert verdict(reply, "no", "Is 91 prime?") is expected


@pytest.mark.parametrize(
    "reply, expected",
    cases(
        right=["Lead.", "Lead is heavier than cork.", "ANSWER: lead"],
        wrong=["Cork.", "Cork is heavier than lead.", "It is cork, since lead is soft."],
        unread=["Lead or cork."],
    ),
)
def test_an_answer_that_the_question_offers_counts_only_where_it_is_chosen(reply, expected):
    assert verdict(reply, "lead", "Which is heavier, lead or cork?") is expected
