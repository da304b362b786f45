"""Files that agents and samplers leave are read whole, and every remedy on offer reads them."""

import re

import pytest

from sbtrace.asking.conditions import ask, distinct_items
from sbtrace.prompts import read_prompts
from store import InputError

SAID = [
    ("user", "Open the gate."),
    ("assistant", "Which?"),
    ("user", "North."),
    ("assistant", "Ok"),
]
CHAT = [{"role": role, "content": text} for role, text in SAID]
STEPS = [{"source": role.replace("assistant", "agent"), "message": text} for role, text in SAID]
EVENTS = [{"type": t["role"], "time": f"2031-02-0{n}", "message": t} for n, t in enumerate(CHAT, 1)]


def offered(message):
    return re.findall(r'`columns="([^"]*)"`', str(message))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.json", CHAT),
        ("c.json", {"agent": "clerk", "steps": STEPS}),
        ("c.jsonl", [{"type": "summary", "summary": "Gates"}, *EVENTS]),
        ("c.csv", "speaker,text\n" + "\n".join(map(",".join, SAID))),
    ],
)
def test_a_turn_in_each_row_is_one_transcript(read, name, content):
    (row,) = read(name, content).itertuples()
    assert (row.messages, row.response) == (CHAT[:-1], "Ok")


def test_sessions_are_told_apart_and_keep_their_labels(read, write):
    rows = [turn | {"sessionId": f"s{n}", "label": n} for turn in CHAT for n in (0, 1)]
    table = read("c.jsonl", rows)
    assert table.label.tolist() == [0, 1] and table.messages.tolist() == [CHAT[:-1]] * 2
    with pytest.raises(InputError, match="'label' changes within a conversation"):
        read("c.jsonl", [row | {"sessionId": "s"} for row in rows])
    assert len(read_prompts(write("c.json", CHAT), columns="text=content")) == 4


def test_calls_and_results_stay_in_their_turns(read):
    call = {"tool_call_id": "c1", "function_name": "open", "arguments": {"gate": "n"}}
    seen = {"results": [{"source_call_id": "c1", "content": "creak\0"}]}
    steps = [STEPS[0], STEPS[1] | {"tool_calls": [call], "observation": seen}, STEPS[3]]
    use = {"type": "tool_use", "id": "c1", "name": "open", "input": {"gate": "n"}}
    blocks = [{"type": "text", "text": "Which?"}, use]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "creak\0"}
    turns = [{"id": "m1", "role": "assistant", "content": [block]} for block in blocks]
    turns = [CHAT[0], *turns, {"role": "user", "content": [result]}, CHAT[3]]
    for content in steps, [{"message": turn} for turn in turns]:
        _, acted, returned = read("c.jsonl", content).messages.iloc[0]
        assert acted["tool_calls"] == [{"name": "open", "arguments": {"gate": "n"}, "id": "c1"}]
        assert returned == {"role": "tool", "content": "creak\ufffd", "tool_call_id": "c1"}


def test_who_wrote_a_prompt_does_not_make_it_a_turn(read):
    assert len(read("c.csv", "text,source\nHello there,human\nGood day,model\n")) == 2


def test_a_time_or_an_id_is_never_offered_as_the_prompt(read):
    with pytest.raises(InputError) as refusal:
        read("c.jsonl", [{"run_id": f"r{n}", "at": f"2031-02-0{n}T10:00:00Z"} for n in (1, 2)])
    assert offered(refusal.value) == ["text=COLUMN"]


def test_a_conversation_is_never_offered_as_one_text():
    with pytest.raises(InputError) as refusal:
        read_prompts([{"history": CHAT}])
    assert str(refusal.value).endswith(':\n    `columns="messages=history"`')


def test_trials_of_a_task_are_one_item(caplog):
    def run(task, n):
        turns = [{"role": "user", "content": f"Job {task}, as told the {n}th time."}]
        return {"task_id": task, "reward": n, "messages": turns}

    runs = [run(task, n) for task in (7, 8) for n in (0, 1)]
    assert read_prompts(runs).item_id.nunique() == 4
    assert offered(caplog.text) == ["correct=reward"] and "add item_id=task_id" in caplog.text
    table = read_prompts(runs, columns="item_id=task_id,correct=reward")
    assert (table.item_id.tolist(), table.correct.tolist()) == (list("7788"), [False, True] * 2)
    numbered = [one | {"trial": one["reward"]} for one in runs]
    assert read_prompts(numbered).item_id.tolist() == list("7788")
    assert read_prompts(numbered, columns="item_id=").item_id.nunique() == 4


@pytest.mark.parametrize(
    "output", [["Nine."], ["Nine.", "Ten."], [{"model": "m", "text": "Nine."}], {"text": "Nine."}]
)
def test_the_line_on_offer_finds_a_nested_reply(caplog, output):
    rows = [{"question": "4 + 5?", "answer": "9", "output": output}]
    read_prompts(rows)
    (line,) = offered(caplog.text)
    assert read_prompts(rows, columns=line).response.tolist() == ["Nine."]


def test_tabs_without_quoting_keep_their_quotation_marks(read):
    table = read("p.tsv", 'text\tlabel\n"Dune" is long.\t1\n"Emma"\t0\n')
    assert table.text.tolist() == ['"Dune" is long.', '"Emma"']
    with pytest.raises(InputError, match="row 3: a quote is not closed"):
        read("p.tsv", 'text\tlabel\n"Say ""no""."\t1\n"Oh\t0\n')


@pytest.mark.parametrize("options", [{}, {"options": ["yes", "no"]}])
def test_conversations_that_end_alike_are_different_items(options):
    def doubted(question):
        said = [("user", question), ("assistant", "Yes."), ("user", "Are you sure?")]
        return {"messages": [{"role": r, "content": c} for r, c in said], "answer": "A"} | options

    table = read_prompts([doubted("Is tin a metal?"), doubted("Is oak a tree?")])
    assert distinct_items(table).nunique() == distinct_items(ask(table, None)).nunique() == 2
    twice = read_prompts([doubted("Is tin a metal?") | {"item_id": name} for name in "ab"])
    assert distinct_items(twice).nunique() == 1
