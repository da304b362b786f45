"""The prompts that `unlock` tries before its methods."""

import json

import pytest

import sbtrace
import store
from sbtrace.asking.again import asked_again
from sbtrace.asking.conditions import Condition
from sbtrace.prompts import load_table
from sbtrace.tuning import prompting
from tests.jobs.test_check_job import HARNESS
from tests.sbtrace.prompts.test_logs import log, sample


@pytest.mark.parametrize("source", ["questions", "sums", "quiz", "sound"])
def test_a_wrong_example_is_never_right_and_has_the_right_form(source):
    table = load_table(HARNESS.get(source, source), limit=30)
    wrong = prompting.with_wrong_answers(table)
    assert (wrong["answer"] != table["answer"]).all()
    for row in wrong.to_dict("records"):
        assert row["answer"] in (row.get("logged_options") or set(table["answer"]))


def test_examples_in_raw_text_go_between_the_shared_opening_and_the_question():
    table = asked_again(load_table(HARNESS["cramped"], limit=4))
    first, second = table["logged_question"][:2]
    shown = prompting.after_examples(table[1:], table[:1], Condition("plain"), raw=True)
    turn = shown["text"].iloc[0].partition("<|im_start|>user\n")[2]
    assert turn == (
        f"{first} Explain step by step.\nAnswer: {table['answer'].iloc[0]}\n\n"
        f"{second} Explain step by step.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_ranked_question_becomes_a_lettered_one():
    table = asked_again(load_table(HARNESS["quiz"]))
    docs = [json.loads(line)["doc"] for line in HARNESS["quiz"].read_text().splitlines()]
    plain = prompting.plain_questions(table)[["text", "options", "answer"]].to_numpy().tolist()
    assert plain == [[doc["question"], doc["choices"], "ABCD"[doc["label"]]] for doc in docs]


@pytest.mark.slow
def test_the_trials_of_a_log_keep_or_drop_its_wording_as_they_say(model, tmp_path):
    before = [{"role": "system", "content": "Be a pirate."}]
    samples = [sample(n, before=before, target="AB"[n % 2]) for n in range(16)]
    plan = {"steps": [], "config": {"max_tokens": 2, "temperature": 0.5, "top_p": 0.9}}
    (path := tmp_path / "run.json").write_text(json.dumps(log(*samples, plan=plan)))
    asked = {"methods": "prompts", "max_new_tokens": 5, "allow_other_replies": True, "shots": 2}
    sbtrace.unlock(model("llama"), path, out=tmp_path / "run", **asked)
    cubes = {one.stem[:-7]: store.open(one) for one in tmp_path.glob("run/model/*-choose.zarr")}
    texts = {name: cube.rendered.values[0] for name, cube in cubes.items()}
    sampled = "temperature 0.5, top-k 50, top-p 0.9, seed 0, up to"
    assert cubes["baseline-0"].attrs["decoding"] == f"{sampled} 2 tokens"
    assert cubes["run_on-5"].attrs["decoding"] == f"{sampled} 5 tokens"
    started = dict(
        zip(*(cubes["baseline-0"][name].values for name in ("item_id", "response")), strict=True)
    )
    for item, reply in zip(
        cubes["run_on-5"].item_id.values, cubes["run_on-5"].response.values, strict=True
    ):
        assert reply.startswith(started[item].rstrip("\ufffd"))
    assert "Answer:" not in texts["baseline-0"]
    assert texts["prompts-0-prefilled"].endswith("Answer:")
    assert (
        texts["prompts-2-wrong"].count("Pick one") == 3 and "Rome" in texts["prompts-2-unrelated"]
    )
    plain = {
        name for name, text in texts.items() if "pirate" not in text and "Pick one" not in text
    }
    assert plain == {"prompts-0-reworded-5", "prompts-0-reasoning-5"}


@pytest.mark.slow
def test_a_bare_question_in_free_text_gets_no_start_of_a_reply(model, tmp_path):
    sbtrace.unlock(
        model("llama"), "sums", out=tmp_path, limit=8, methods="prompts", max_new_tokens=2
    )
    assert "Answer:" not in store.open(tmp_path / "model/baseline-0-score.zarr").rendered.values[0]
