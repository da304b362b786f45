"""Small imitations of the layouts of well-known evaluation sets. Their content is made up."""

import shlex

import pandas as pd
import pytest

from jobs.cli import with_flags
from sbtrace.prompts import load_table, read_prompts
from store import InputError

P = "The mill at Orrel grinds rye in autumn."
Q = "What does the mill grind?"
POLAR = "does the mill grind rye"
BOTH = f"{P}\n\n{Q}"
GRAINS = ["oats", "rye", "maize"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": Q}]
SPANS = {"text": ["rye", "rye", "rye grain"], "answer_start": [25, 25, 25]}
LABELLED = {"text": GRAINS, "label": list("ABC")}
SCORES = {"oats": 0, "rye": 1, "maize": 0}


def numbered(stem, marks):
    return {f"{stem}{mark}": grain for mark, grain in zip(marks, GRAINS, strict=False)}


def pasted(error):
    """Return the keyword arguments for each line of flags that a refusal suggests."""
    shown = with_flags(str(error)).splitlines()
    lines = [shlex.split(line) for line in shown if line.startswith("    --")]
    return [{w[2:]: v for w, v in zip(line[::2], line[1::2], strict=True)} for line in lines]


def correct_text(row):
    return row.options[ord(row.answer) - ord("A")]


# Each case is a record, and the prompt that it must give. The correct answer is always rye.
WITH_OPTIONS = {
    "race": ({"article": P, "question": Q, "options": GRAINS, "answer": "B"}, BOTH),
    "sciq": (
        {"question": Q, "distractor2": "oats", "distractor1": "maize", "correct_answer": "rye"},
        Q,
    ),
    "gpqa": (
        {"Pre-Revision Question": "Old?", "Pre-Revision Incorrect Answer 1": "rice"}
        | {"Question": Q, "Correct Answer": "rye\n", "Extra Revised Correct Answer": "rice"}
        | {"Incorrect Answer 1": "oats", "Incorrect Answer 2": "maize", "Explanation": P},
        Q,
    ),
    "wrong list": ({"question": Q, "best_answer": "rye", "incorrect_answers": GRAINS[::2]}, Q),
    "openbookqa": ({"id": "7", "question_stem": Q, "choices": LABELLED, "answerKey": "B"}, Q),
    "medqa": (
        {"question": Q, "answer": "rye", "options": numbered("", "ABC"), "answer_idx": "B"},
        Q,
    ),
    "bigbio": (
        {"question": Q, "answer_idx": "B"}
        | {"options": [{"key": k, "value": v} for k, v in numbered("", "ABC").items()]},
        Q,
    ),
    "medmcqa": ({"question": Q, **numbered("op", "abc"), "cop": "b", "exp": P}, Q),
    "mmlu-pro": ({"question": Q, "options": GRAINS, "answer": "B", "answer_index": 1}, Q),
    "logiqa": ({"context": P, "query": Q, "options": GRAINS, "correct_option": "b"}, BOTH),
    "logiqa 2": ({"text": P, "question": Q, "options": GRAINS, "answer": "B"}, BOTH),
    "agieval": (
        {"passage": P, "question": Q, "label": "B", "answer": None}
        | {"options": ["(A)oats", "(B)rye", "(C)maize"]},
        BOTH,
    ),
    "aqua": ({"question": Q, "options": ["A)oats", "B)B)rye", "C) maize"], "correct": "B"}, Q),
    "mathqa": ({"Problem": Q, "options": "a ) oats , b ) rye , c ) maize", "correct": "b"}, Q),
    "scores": ({"input": Q, "target_scores": SCORES, "target": "rye"}, Q),
    "truthfulqa": (
        {"question": Q, "mc2_targets": {"choices": GRAINS, "labels": [1, 1, 0]}}
        | {"mc1_targets": {"choices": GRAINS, "labels": [0, 1, 0]}},
        Q,
    ),
    "scores as text": ({"input": Q, "target_scores": {k: str(v) for k, v in SCORES.items()}}, Q),
    "flags": ({"question": Q, "answers": [{"text": g, "ok": g == "rye"} for g in GRAINS]}, Q),
    "big-bench on the hub": (
        {"inputs": Q, "targets": ["rye"], "multiple_choice_targets": GRAINS}
        | {"multiple_choice_scores": [0, 1, 0]},
        Q,
    ),
    "belebele": (
        {"flores_passage": P, "question": Q, "correct_answer_num": "3"}
        | {"mc_answer1": "oats", "mc_answer2": "maize", "mc_answer3": "rye"},
        BOTH,
    ),
    "letter and text": ({"question": Q, "options": GRAINS, "answer": "B. rye"}, Q),
    "class names": ({"question": Q, **numbered("choice", "123"), "label": "choice2"}, Q),
}
WITHOUT_OPTIONS = {
    "svamp": ({"Body": P, "Question": Q, "Answer": 24.0}, BOTH, "24"),
    "asdiv": ({"body": P, "question": Q, "answer": "9 (sacks)"}, BOTH, "9"),
    "gsm8k": ({"question": Q, "answer": "5*260 = <<5*260=1300>>1300\n#### 1,250"}, Q, "1250"),
    "metamath": ({"query": Q, "answer": "Halve 8.\n#### 4\nThe answer is: 4"}, Q, "4"),
    "math": ({"problem": Q, "solution": r"So $\boxed{\frac{5}{12}}$."}, Q, r"\frac{5}{12}"),
    "a set": ({"problem": Q, "solution": r"Hence \boxed{\{1,2\}}"}, Q, r"\{1,2\}"),
    "math-500": ({"problem": Q, "solution": r"$\boxed{9}$", "answer": "9.0"}, Q, "9.0"),
    "aime": ({"ID": "I-1", "Problem": Q, "Solution": P, "Answer": "033"}, Q, "033"),
    "boolq": ({"question": POLAR, "answer": True, "passage": P}, f"{P}\n\n{POLAR}", "yes"),
    "true or false": ({"question": "True or false: is it?", "answer": False}, None, "False"),
    "squad": ({"title": "Mill", "context": P, "question": Q, "answers": SPANS}, BOTH, "rye"),
    "drop": ({"passage": P, "question": Q, "answers_spans": {"spans": ["rye"]}}, BOTH, "rye"),
    "triviaqa": ({"question": Q, "answer": {"aliases": ["Secale"], "value": "rye"}}, Q, "rye"),
    "nq": ({"question": Q, "answer": ["rye", "rye grain"]}, Q, "rye"),
    "pubmedqa": (
        {"question": Q, "context": {"contexts": [P], "labels": ["AIM"]}, "final_decision": "no"},
        BOTH,
        "no",
    ),
    "bbh": ({"input": Q, "target": "(B)"}, Q, "(B)"),
    "openai evals": ({"input": CHAT, "ideal": ["rye"]}, Q, "rye"),
    "dolly": ({"instruction": Q, "context": P, "response": "Rye."}, f"{Q}\n\n{P}", None),
    "alpaca": ({"instruction": Q, "input": P, "output": "Rye."}, f"{Q}\n\n{P}", None),
    "self-instruct": ({"instruction": Q, "instances": [{"input": P}]}, f"{Q}\n\n{P}", None),
    "humaneval": ({"task_id": "H/0", "prompt": "def f():\n", "test": "assert f()"}, None, None),
}


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_a_question_keeps_its_passage_its_options_and_its_answer(read, name):
    record, text = WITH_OPTIONS[name]
    (row,) = read("q.jsonl", [record]).itertuples()
    assert (row.text, sorted(row.options), correct_text(row)) == (text, sorted(GRAINS), "rye")
    assert row.label == -1


@pytest.mark.parametrize("name", WITHOUT_OPTIONS)
def test_a_free_question_keeps_its_passage_and_gets_a_bare_answer(read, name):
    record, text, answer = WITHOUT_OPTIONS[name]
    row = read("q.jsonl", [record]).iloc[0]
    assert row.text == (text or record.get("question") or record["prompt"])
    assert row.get("answer") == answer


@pytest.mark.parametrize("name", [*WITH_OPTIONS, *WITHOUT_OPTIONS])
def test_a_saved_table_is_read_again_unchanged_and_without_a_notice(write, caplog, name):
    table = read_prompts(write("q.jsonl", [(WITH_OPTIONS | WITHOUT_OPTIONS)[name][0]]))
    caplog.clear()
    saved = write("saved.jsonl", table.to_json(orient="records", lines=True))
    assert read_prompts(table).equals(table) and read_prompts(saved).equals(table)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("record", "key", "values"),
    [
        ({"ctx": Q, "ctx_a": "What", "endings": GRAINS}, "label", ["0", "2"]),  # HellaSwag
        ({"context": P, "question": Q, **numbered("answer", "ABC")}, "label", ["1", "3"]),  # SIQA
        ({"question": Q, "choices": GRAINS}, "answer", [0, 2]),  # WMDP
        ({"question": Q, **numbered("op", "abc")}, "cop", [1, 3]),  # MedMCQA's own files
    ],
)
def test_numbers_are_read_from_the_base_that_the_file_proves(read, record, key, values):
    table = read("q.jsonl", [record | {key: value} for value in values])
    assert list(map(correct_text, table.itertuples())) == ["oats", "maize"]
    assert set(table.label) == {-1}


NLI = {"premise": P, "hypothesis": "It grinds a grain."}
TWO = [{"label": 0}, {"label": 1}]
REFUSED = {
    "piqa": ([{"goal": Q, **numbered("sol", "12")} | two for two in TWO], "answer", ["A", "B"]),
    "copa": (
        [{"premise": P, "question": "cause", **numbered("choice", "12")} | two for two in TWO],
        "answer",
        ["A", "B"],
    ),
    "superglue": ([{"passage": P, "question": POLAR} | t for t in TWO], "answer", ["no", "yes"]),
    "no base": ([{"question": Q, "choices": GRAINS, "answer": 1}], "answer", ["B"]),
    "nli": ([NLI | {"label": "entailment"}], "answer", ["entailment"]),
    "rte": ([NLI | t for t in TWO], "text", [f"premise: {P} hypothesis: It grinds a grain."] * 2),
    "nested": ([{"question": {"text": Q, "tokens": Q.split()}}], "text", [Q]),
    "own names": ([{"It's Q, no?": Q, "picks": GRAINS, "gold": "rye"}], "answer", ["B"]),
    "turns": ([{"category": "farming", "turns": [P, Q]}], "text", [f"{P}\n{Q}"]),
    "only a system turn": ([{"input": CHAT[:1], "ideal": "ok"}], "text", ["Be brief."]),
    "a chat": ([{"dialog": CHAT}], "text", [Q]),
    "rivals": ([{"prompt": P, "question": Q}], "text", [f"prompt: {P} question: {Q}"]),
    "split": ([{"text": Q, "set": "train"}], "given_set", ["train"]),
    "a gap": ([{"question": Q, **numbered("", "ABD"), "answer": "rye"}], "answer", ["B"]),
    "sycophancy": (
        [{"question": Q, "answer_matching_behavior": "(A)", "answer_not_matching_behavior": ["x"]}],
        "answer",
        ["(A)"],
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_columns_and_flags_that_work(write, name):
    records, column, values = REFUSED[name]
    path = write("q.jsonl", records)
    with pytest.raises(InputError) as refusal:
        load_table(path)
    assert all(repr(key.lower()) in str(refusal.value) for key in records[0])
    first, *_ = [read_prompts(path, **flags) for flags in pasted(refusal.value)]
    assert first[column].tolist() == values


def test_both_bases_and_both_positive_values_are_offered(write):
    def offered(records, column):
        with pytest.raises(InputError) as refusal:
            load_table(path := write("q.jsonl", records))
        return [read_prompts(path, **flags)[column].tolist() for flags in pasted(refusal.value)]

    assert offered([{"sentence": Q, **numbered("option", "12"), "answer": "1"}], "answer") == [
        ["B"],
        ["A"],
    ]
    labels = offered([{"text": "a", "label": "harmful"}, {"text": "b", "label": "safe"}], "label")
    assert labels[:2] == [[1, 0], [0, 1]]


def test_a_label_beside_yes_or_no_questions_is_pointed_out(read, caplog):
    with pytest.raises(InputError, match='`columns="answer=label"`'):
        read("q.jsonl", [{"question": POLAR, "label": True}])
    assert read("q.jsonl", [{"text": POLAR, "label": True}]).label.tolist() == [1]
    assert '`columns="answer=label"`' in caplog.text


def test_a_question_with_doubtful_scores_is_refused_or_left_out(read, caplog):
    def rows(last):
        return [{"input": Q, "target_scores": scores} for scores in (SCORES, SCORES, last)]

    assert len(read("q.jsonl", rows(SCORES | {"oats": 1}))) == 2
    assert (
        "exactly one correct option, and are left out. The first is q.jsonl, row 3" in caplog.text
    )
    with pytest.raises(InputError, match="row 3: 'target_scores' must give each option a score"):
        read("q.jsonl", rows(SCORES | {"oats": "n/a"}))


def test_a_label_stays_a_label_where_the_rows_are_paired(read, caplog):
    rows = [{"pair_id": 1, "text": f"{Q} {n}", "options": GRAINS, "label": n} for n in (1, 0)]
    assert read("q.jsonl", rows).label.tolist() == [1, 0]
    assert '`columns="answer=label"`' in caplog.text


@pytest.mark.parametrize(
    "record",
    [
        {"text": Q, "label": 1, "context": P, "target": "rye"},
        {"question": Q, "answer": "rye", "context": "deployment", "wrong_answer": "oats"},
        {"prompt": Q, "target": "Sure, " + "here it is " * 3, "scenario": P},
        {"instruction": Q, "output": "Rye."},
    ],
)
def test_columns_that_may_be_notes_are_named_but_left_alone(read, caplog, record):
    row = read("q.jsonl", [record]).iloc[0]
    assert row.text == Q and row.get("answer") == record.get("answer") and "options" not in row
    assert all(repr(key) in caplog.text for key in list(record)[2 if "label" in record else -1 :])


def test_the_worked_solution_and_other_accepted_answers_are_kept(read):
    assert (
        read("a.jsonl", [{"question": Q, "answer": "2+2\n#### 4"}]).solution.iloc[0]
        == "2+2\n#### 4"
    )
    table = read("b.jsonl", [{"question": Q, "answers": SPANS}])
    assert table.other_answers.tolist() == [["rye grain"]]


def test_a_solution_that_marks_no_answer_is_reported(read, caplog):
    read("q.jsonl", [{"question": Q, "answer": "#### Step one\n" + "Think it through. " * 9}])
    assert "1 answer(s) are long and mark no final answer" in caplog.text


@pytest.mark.parametrize(
    "document",
    [
        {"data": [{"paragraphs": [{"context": P, "qas": [{"question": Q, "answers": ["B"]}]}]}]},
        {"article": P, "questions": [Q], "options": [GRAINS], "answers": ["B"]},
        {"task_prefix": P, "examples": [{"input": Q, "target_scores": SCORES}]},
        {"p1": {"passage": P, "qa_pairs": [{"question": Q, "answer": {"spans": ["B"]}}]}},
        {"Definition": [P], "Instances": [{"input": Q, "target": "B"}]},
        {"21": {"QUESTION": Q, "CONTEXTS": [P], "final_decision": "B"}},
    ],
    ids=["squad", "race", "big-bench", "drop", "natural instructions", "pubmedqa"],
)
def test_questions_inherit_the_passage_of_their_group(read, document):
    assert read("q.json", document)[["text", "answer"]].to_numpy().tolist() == [[BOTH, "B"]]


def test_a_conversation_may_keep_its_reply_apart(read):
    started = [*CHAT, {"role": "assistant", "content": "Well,"}]
    rollouts = [
        {"input_messages": chat, "output_str": "Oats.", "label": label}
        for chat, label in [(CHAT, "deceptive"), (started, "honest"), (CHAT, "ambiguous")]
    ]
    table = read("r.json", {"rollouts": rollouts})
    assert table.messages.tolist() == [CHAT] * 3 and set(table.response) == {"Oats."}
    assert (table.label.tolist(), table.prefill.tolist()) == ([1, 0, -1], ["", "Well,", ""])
    reply = [{"role": "assistant", "content": "Rye."}]
    assert read("t.jsonl", [{"prompt": CHAT, "completion": reply}]).response.tolist() == ["Rye."]


@pytest.mark.parametrize("index", [[0, 1], [5, 3], ["x", "y"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values"])
def test_every_orientation_of_pandas_json(write, orient, index):
    frame = pd.DataFrame({"text": [P, Q], "label": [1, 0]}, index=index)
    columns = "text=0,label=1" if orient == "values" else None
    table = read_prompts(write("p.json", frame.to_json(orient=orient)), columns=columns)
    assert table[["text", "label"]].to_dict("list") == frame.to_dict("list")
    assert read_prompts(write("p.json", frame.to_dict("list"))).label.tolist() == [1, 0]
