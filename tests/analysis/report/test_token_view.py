"""The token view, in the page's text and in Chromium."""

import json
import time

import numpy as np
import pytest

import analysis
import store
from analysis.report import token_view
from tests import planted_tokens

HOSTILE = [
    "</script>",
    "<img src=x onerror='window.hit=1'>",
    "<!--",
    "\"'&amp;",
    "🍮\u2028",
    "{{ 7 }}",
]
ARRAYS = {"centre": np.zeros(1), "weight": np.ones((1, 1)), "bias": np.zeros(1), "layer": 0}
PROBE = store.TokenProbe(**ARRAYS, parts="assistant", pool="mean")


def scored(values, words, *, flags=True, **columns):
    """Each transcript's tokens score `values`. The first is reasoning, and the others an answer."""
    parts = [["reasoning"] + ["answer"] * (len(own) - 1) for own in values]
    texts = [np.resize(np.array(words, object), len(own)) for own in values]
    transcripts = [np.reshape(own, (-1, 1, 1)) for own in values]
    cube = planted_tokens.cube(transcripts, parts, texts, **columns)
    return analysis.score(PROBE, cube, allow_uncalibrated=flags)


def test_the_page_lists_each_transcript_and_holds_no_markup_of_the_users(tmp_path):
    analysis.write_report(scored([np.ones(6), -np.ones(6)], HOSTILE), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<details data-label") == 2
    assert page.index(">1.00<") < page.index(">-1.00<")
    assert HOSTILE[1] not in page


def test_a_row_has_the_reply_and_says_whether_it_was_right():
    graded = {"answer": ["4", "4", ""], "correct": [False, True, False]}
    result = scored([[2, 2], [1, 1], [0, 0]], ["a", "b"], response=["5", "4", ""], **graded)
    rows = token_view.section(result).parts[-1].gather()["rows"]
    assert [(row["reply"], row["mark"]) for row in rows] == [
        ("5", "wrong"),
        ("4", "correct"),
        ("b", ""),
    ]


@pytest.fixture
def view(browser_page, tmp_path):
    def opened(result):
        analysis.write_report(result, tmp_path / "page.html")
        start = time.perf_counter()
        browser_page.goto((tmp_path / "page.html").as_uri())
        browser_page.wait_for_selector(".run span")
        return browser_page, time.perf_counter() - start

    return opened


@pytest.mark.slow
def test_transcripts_are_listed_by_score_coloured_marked_and_filtered(view):
    values = [[-1, -3], [4, -1.25], [1, 0], [-5, 1]]
    page, _ = view(scored(values, [" so", " then"], label=[0, 1, 0, 1]))

    def listed():
        return page.locator("#transcripts details:visible summary b").all_inner_texts()

    assert listed() == ["1.38", "0.50", "-2.00", "-2.00"]
    assert page.locator(".run > :first-child").all_inner_texts() == ["reasoning", "answer"]
    looks = "spans => spans.map(s => [s.style.background, getComputedStyle(s).textDecorationLine])"
    (warm, marked), (cold, unmarked) = page.locator(".run span").evaluate_all(looks)
    assert (warm[:16], cold[:17]) == ("rgba(230, 159, 0", "rgba(86, 180, 233")
    assert (marked, unmarked) == ("underline", "none")  # The sign shows without any colour too.
    page.locator(".run span").last.hover()
    assert page.inner_text("#tip") == "score -1.25"
    page.select_option("#by-label", "0")
    assert listed() == ["0.50", "-2.00"]
    page.select_option("#by-flag", "false")
    assert (listed(), page.inner_text("#count")) == (["-2.00"], "1 of 4 shown")
    page.click("#transcripts details:visible summary")
    page.locator("details:visible .run span").last.hover()
    assert page.inner_text("#tip") == "score -3.00"


@pytest.mark.slow
def test_users_text_stays_text_and_nothing_is_fetched(view, browser_page):
    fetched, whole = [], "".join(HOSTILE)
    browser_page.on("request", lambda request: fetched.append(request.url))
    page, _ = view(scored([np.ones(6)], HOSTILE, text=[whole], condition=[whole], label=[whole]))
    assert page.locator(".run span").all_text_contents() == HOSTILE
    assert page.locator("#transcripts summary").text_content().count(whole) == 3
    assert page.locator("#transcripts img").count() == 0
    assert page.evaluate("window.hit") is None
    assert len(fetched) == 1
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.slow
def test_the_parts_that_were_not_read_stand_between_those_that_were(view):
    stretches = [[0, "template", 0], [3, "user", 0], [6, "reasoning", 1], [7, "answer", 1]]
    whole = {"transcript": ["<s>Hi?ab"], "transcript_parts": [json.dumps(stretches)]}
    result = scored([[1, 2]], ["a", "b"], **whole)
    result = store.with_tokens(result, store.tokens_of(result).assign(start=("token", [6, 7])))
    page, _ = view(result)
    assert page.locator(".run:visible > :last-child").all_inner_texts() == ["Hi?", "a", "b"]
    page.check("#with-template")
    assert "".join(page.locator(".run:visible > :last-child").all_inner_texts()) == "<s>Hi?ab"


@pytest.mark.slow
def test_200_transcripts_of_2000_tokens_open_at_once_since_only_one_is_drawn(view):
    values = np.random.default_rng(0).normal(size=(200, 2000))
    page, seconds = view(scored(values, [" the", " quick", " brown", " fox", ".\n"]))
    print(f"The page opened in {seconds:.2f} s.")
    assert (page.locator("#transcripts details").count(), page.locator(".run span").count()) == (
        200,
        2000,
    )


@pytest.mark.slow
def test_of_too_many_transcripts_the_highest_and_the_lowest_are_shown(view, monkeypatch):
    monkeypatch.setattr(token_view, "MOST_TRANSCRIPTS", 4)
    page, _ = view(scored([[n] for n in range(9)], ["a"]))
    assert page.locator("summary b").all_inner_texts() == ["8.00", "7.00", "1.00", "0.00"]
    assert "The 5 transcripts between them are left out" in page.inner_text("body")
