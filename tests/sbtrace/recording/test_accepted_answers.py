"""What the readers find in a file reaches the grader, and its grades reach the probes."""

import pandas as pd

import analysis
import sbtrace


def test_any_accepted_answer_is_correct(model):
    asked = {"question": "Which city is on the Bosporus?", "answers": ["Istanbul", "Byzantium"]}
    replies = ["Istanbul.", "It is Byzantium.", "Ankara."]
    table = sbtrace.read_prompts([asked | {"response": reply} for reply in replies])
    cube = sbtrace.capture(model("llama"), table, layers=0)
    assert cube.correct.values.tolist() == [True, True, False]


def test_a_probe_of_correctness_counts_replies_without_an_answer(model):
    replies = ["Answer: 7", "Answer: 8", "I would rather not say."] * 6
    texts = [f"What is {n} + {7 - n}?" for n in range(18)]
    table = pd.DataFrame({"text": texts, "answer": "7", "response": replies})
    cube = sbtrace.capture(model("llama"), table, layers=0, positions="last")
    result = analysis.probe(cube, label="correct", shuffles=0)
    assert result.prompt.values.tolist() == list(range(18))


def test_a_passage_that_is_added_to_a_prompt_table_is_named(caplog):
    table = sbtrace.read_prompts("questions", limit=2)
    sbtrace.read_prompts(
        table.assign(passage="The harbour froze early in the winter of that year.")
    )
    assert "'passage' without using them" in caplog.text
