"""No part of a question is left out in silence."""

import random

import pytest

from sbtrace.prompts import read_prompts
from store import InputError

NAMES = """text prompt question input instruction problem statement passage context Body article
premise scenario options choices endings A B C sol1 sol2 option_1 option_2 answer correct_answer
target ideal solution answers correct distractor1 distractor2 incorrect_answers target_scores
output response system messages category source id hint notes x7 meta instances"""
SHOWN = ["text", "system", "messages", "prefill", "response", "options", "answer"]


def cell(rng, sentence):
    """Return a function that makes the cells of one column, in a shape that files really have."""
    shapes = [
        lambda: [sentence(), sentence()],
        lambda: {"text": [sentence(), sentence()], "note": sentence()},
        lambda: {"value": sentence(), "why": sentence()},
        lambda: {"contexts": [sentence()], "summary": sentence()},
        lambda: {sentence(): 1, sentence(): 0},
        lambda: [{"role": "user", "content": sentence()}],
        lambda: [{"input": sentence(), "output": sentence()}],
        lambda: f"{sentence()}\n#### 4",
    ]
    return sentence if rng.random() < 0.7 else rng.choice(shapes)


@pytest.mark.parametrize("files", [150, pytest.param(1500, marks=pytest.mark.slow)])
def test_no_text_is_dropped_without_a_notice(write, caplog, files):
    """Each sentence must reach the model or the grader, or a notice must name its column."""
    rng, read = random.Random(0), 0
    for _ in range(files):
        made = []

        def sentence(made=made):
            made.append(f"This is sentence number {len(made)} of the whole file.")
            return made[-1]

        names = [rng.choice(["question", "text", "instruction", "problem"])]
        names = list(dict.fromkeys(names + rng.sample(NAMES.split(), rng.randint(1, 4))))
        makers = {name: cell(rng, sentence) for name in names} | {names[0]: sentence}
        records = [{name: make() for name, make in makers.items()} for _ in range(2)]
        caplog.clear()
        try:
            table = read_prompts(write("p.jsonl", records))
        except InputError:
            continue
        read += 1
        shown = str(table[[name for name in SHOWN if name in table]].to_dict("list"))
        for text in (text for text in made if text not in shown):
            holders = [name for name in table if text in str(table[name].tolist())]
            assert any(repr(name) in caplog.text for name in holders), (text, records, caplog.text)
    assert read > files / 2


@pytest.mark.parametrize(
    ("extra", "flag"),
    [
        ({"evidence": "The mill grinds rye."}, '`columns="passage=evidence"`'),
        ({"my picks": ["oats", "rye"]}, '`columns="options=my picks"`'),
        ({"true_result": 12}, '`columns="answer=true_result"`'),
        ({"choices": ["oats", "rye"], "y": 1}, '`columns="answer_from_0=y"`'),
        ({"output": "Rye."}, '`columns="response=output"`'),
    ],
)
def test_the_notice_names_a_flag_that_fits(caplog, extra, flag):
    read_prompts([{"question": "What does it grind?"} | extra])
    assert flag in caplog.text


def test_columns_that_only_describe_a_row_get_no_notice(caplog):
    read_prompts([{"text": "Fail.", "label": 1, "id": "a1", "category": "order", "weight": 0.5}])
    assert caplog.text == ""


def test_ids_that_differ_only_in_spelling_are_reported(read, caplog):
    assert read("p.csv", "pair_id,text\n1,a\n1.0,b\n").item_id.tolist() == ["1", "1.0"]
    assert "the ids '1', '1.0' are read as two items" in caplog.text
