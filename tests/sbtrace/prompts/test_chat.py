import json

import pandas as pd
import pytest

from sbtrace.prompts import load_table
from store import InputError


def turn(role, content="x"):
    return {"role": role, "content": content}


CHAT = [turn("system", "s"), turn("user", "u1"), turn("assistant", "a1"), turn("user", "u2")]
ANSWERED = [*CHAT, turn("assistant", "a2")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ANSWERED},
        {"messages": CHAT, "response": "a2"},
        {"messages": json.dumps(ANSWERED)},
        {"prompt": ANSWERED},
        {"messages": [turn(t["role"], [{"type": "text", "text": t["content"]}]) for t in ANSWERED]},
        {"conversations": [{"from": SHAREGPT[t["role"]], "value": t["content"]} for t in ANSWERED]},
    ],
)
def test_every_spelling_of_a_conversation_reads_alike(read, row):
    first = read("c.jsonl", [row]).iloc[0]
    assert (first.messages, first.text, first.response) == (CHAT, "u2", "a2")


def test_rows_without_messages_have_none(read):
    table = read("c.jsonl", [{"messages": ANSWERED}, {"text": "t", "prefill": "Answer: "}])
    assert table.messages.tolist() == [CHAT, None]
    assert table.response.tolist() == ["a2", ""]
    assert table.prefill.tolist() == ["", "Answer: "]


def test_the_callers_frame_is_left_alone():
    frame = pd.DataFrame({"messages": [list(ANSWERED)]})
    load_table(frame)
    assert frame.messages[0] == ANSWERED


def test_unused_keys_of_a_message_are_named(read, caplog):
    read("c.jsonl", [{"messages": [turn("user") | {"name": "Ann"}]}])
    assert "passed over 'name'" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("system")]}, "nothing from the user"),
        ({"messages": [turn("user"), turn("narrator")]}, "cannot read the message"),
        ({"messages": [turn("user"), turn("tool")]}, "a tool's result comes before"),
        ({"messages": [turn("user", " ")]}, "the user's message is empty"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "a message holds"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": ANSWERED, "response": "other"}, "the response differs"),
        ({"messages": CHAT, "text": "other"}, "the text differs"),
        ({"messages": CHAT, "system": "other"}, "both system and messages"),
    ],
)
def test_doubtful_conversations_are_refused(write, row, message):
    with pytest.raises(InputError, match=f"c.jsonl, row 1: {message}"):
        load_table(write("c.jsonl", [row]))
