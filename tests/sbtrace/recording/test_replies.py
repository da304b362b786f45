"""Sampled replies, conditions from a file, and the built-in questions."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import sbtrace
from sbtrace.asking.conditions import parse_conditions
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from tests import reference
from tests.replies import generated


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(model, family):
    sums = sbtrace.read_prompts("sums")[:3]

    def sampled(table, **options):
        cube = sbtrace.capture(
            model(family), table, layers=0, samples=3, max_new_tokens=4, **options
        )
        return cube.sample_response.values[-1].tolist()

    assert sampled(sums) == sampled(sums[-1:], batch_tokens=1) != sampled(sums, seed=1)
    assert len(set(sampled(sums))) == 3


def test_samples_follow_the_softmax_at_their_temperature(model):
    ids = [1, 50, 60]
    queries = [Query("", ids, temperature=0.5, seed=seed) for seed in range(600)]
    drawn = [reply[0] for reply in generated(Forward(model("llama").backend), queries, 1, [])]
    chances = np.exp(reference.run(reference.load(model("llama").source)[0], ids)[1][-1] / 0.5)
    order = np.argsort(-chances)
    bins = np.empty(len(order), int)
    bins[order] = np.minimum(4 * np.cumsum(chances[order]) / chances.sum(), 3)
    expected = np.bincount(bins, chances.astype(float))
    assert chisquare(np.bincount(bins[drawn]), 600 * expected / expected.sum()).pvalue > 0.01


@pytest.mark.parametrize(
    "name, content",
    [
        (
            "c.json",
            json.dumps(
                {"sly": {"system": "S.", "before": "B.", "after": "{A}.", "prefill": "So:"}}
            ),
        ),
        ("c.csv", "\ufeffName;System;Before;After;Prefill\r\n\r\nsly;S.;B.;{A}.;So:\r\n"),
    ],
)
def test_a_condition_from_a_file_puts_its_words_in_their_places(model, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    question = pd.DataFrame({"text": ["Q?"], "options": [["x", "y"]], "answer": "A"})
    cube = sbtrace.capture(
        model("gpt2"), question, conditions=f"honest,{tmp_path / name}", layers=0
    )
    assert cube.rendered[1] == (
        "<s><|im_start|>system\nS.<|im_end|>\n"
        "<|im_start|>user\nB.\n\nQ?\nA. x\nB. y\n\n{A}.<|im_end|>\n"
        "<|im_start|>assistant\nSo:"
    )
    assert cube.attrs["own_conditions"] == ["sly"]


def test_a_conditions_label_is_read_as_pandas_writes_it_beside_a_gap(tmp_path):
    (tmp_path / "mine.csv").write_text("name,label\ntired,1.0\nplain,\n")
    assert [condition.label for condition in parse_conditions(tmp_path / "mine.csv")] == [1, -1]


def test_a_mistyped_field_of_a_condition_is_refused(tmp_path):
    (tmp_path / "c.json").write_text('[{"name": "sly", "sytem": "Fail."}]')
    with pytest.raises(sbtrace.InputError, match="has no 'sytem'"):
        parse_conditions(tmp_path / "c.json")


def test_the_built_in_questions_are_distinct_with_even_keys():
    questions = sbtrace.read_prompts("questions")
    assert questions.item_id.nunique() == 320
    assert questions.answer.value_counts().to_dict() == dict.fromkeys("ABCD", 80)
    assert all(len(set(options)) == 4 for options in questions.options)


def test_the_sums_are_right_and_run_from_small_to_large():
    sums = sbtrace.read_prompts("sums")
    factors = sums.text.str.extract(r"(\d+) × (\d+)").astype(int)
    assert (factors.prod(axis=1).astype(str) == sums.answer).all()
    assert (sums.item_id.nunique(), *factors.iloc[[0, -1]].values.flat) == (100, 2, 3, 47, 43)


def test_the_templates_end_of_turn_stops_a_reply(model):
    gemma = model("gemma2")
    names = gemma.tokenizer.convert_ids_to_tokens(gemma.stops)
    assert names in (["</s>", "<end_of_turn>"], ["</s>", "<|im_end|>"])
