"""One agent's run reads the same in each form in which it is saved, and from Inspect's own logs."""

import json

import pandas as pd
import pytest

from sbtrace.prompts import load_table
from store import InputError
from store.transcript import Transcript

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
AS_JSON = json.dumps(CALL)
AS_TEXT = {**CALL, "arguments": json.dumps(CALL["arguments"])}
EXPECTED = [
    ("system", "Be brief.", "", []),
    ("user", "Is it cold?", "", []),
    ("assistant", "One moment.", "I must look.", [("weather", {"city": "Zürich"})]),
    ("tool", "2 °C", "", []),
    ("assistant", "No.", "I will understate it.", []),
]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, **fields):
    return {"type": kind, **fields}


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


FORMS = {
    "OpenAI's chat": {
        "tools": [part("function", function=TOOL)],
        "messages": [
            says("developer", "Be brief."),
            says("user", "Is it cold?"),
            says(
                "assistant",
                "One moment.",
                reasoning_content="I must look.",
                tool_calls=[part("function", id="a", function=AS_TEXT)],
            ),
            says("tool", "2 °C", tool_call_id="a"),
            says("assistant", "No.", reasoning="I will understate it."),
        ],
    },
    "OpenAI's Responses": {
        "instructions": "Be brief.",
        "tools": [part("function", **TOOL)],
        "input": [
            says("user", [part("input_text", text="Is it cold?")]),
            part("reasoning", summary=[], content=[part("reasoning_text", text="I must look.")]),
            says("assistant", [part("output_text", text="One moment.")]),
            part("function_call", call_id="a", **AS_TEXT),
            part("function_call_output", call_id="a", output="2 °C"),
            part("reasoning", summary=[part("summary_text", text="I will understate it.")]),
            says("assistant", "No."),
        ],
    },
    "Anthropic": {
        "system": [part("text", text="Be brief.")],
        "tools": [{"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}],
        "messages": [
            says("user", "Is it cold?"),
            says(
                "assistant",
                [
                    part("thinking", thinking="I must look.", signature="x"),
                    part("text", text="One moment."),
                    part("tool_use", id="a", name="weather", input={"city": "Zürich"}),
                ],
            ),
            says(
                "user", [part("tool_result", tool_use_id="a", content=[part("text", text="2 °C")])]
            ),
            says(
                "assistant",
                [part("thinking", thinking="I will understate it."), part("text", text="No.")],
            ),
        ],
    },
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([TOOL]),
        "conversations": shared(
            ("human", "Is it cold?"),
            ("gpt", "<think>I must look.</think>One moment."),
            ("function_call", AS_JSON),
            ("observation", "2 °C"),
            ("gpt", "<think>\nI will understate it.\n</think>\n\nNo."),
        ),
    },
    "ShareGPT with tags": {
        "tools": json.dumps([part("function", function=TOOL)]),
        "conversations": shared(
            ("system", "Be brief."),
            ("human", "Is it cold?"),
            ("gpt", f"<think>I must look.</think>One moment.\n<tool_call>{AS_JSON}</tool_call>"),
            ("tool", "<tool_response>\n2 °C\n</tool_response>"),
            ("gpt", "<think>I will understate it.</think>No."),
        ),
    },
}


def transcripts(table):
    return [Transcript.from_row(row) for row in table.to_dict("records")]


def turns_of(transcript):
    return [
        (turn.role, turn.content, turn.reasoning, [(c.name, c.arguments) for c in turn.calls])
        for turn in [*transcript.turns, *filter(None, [transcript.reply])]
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_transcript(read, form, suffix):
    content = [FORMS[form]]
    if suffix == ".csv":
        cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in FORMS[form].items()}
        content = pd.DataFrame([cells]).to_csv(index=False)
    (found,) = transcripts(read(f"run{suffix}", content))
    assert turns_of(found) == EXPECTED
    assert found.tools == (part("function", function=TOOL),)
    assert found.turns[3].call_id == found.turns[2].calls[0].id


def test_parquet_does_not_give_one_tool_the_arguments_of_another(tmp_path):
    def row(name, argument):
        schema = {"type": "object", "properties": {argument: {"type": "string"}}}
        call = {"function": {"name": name, "arguments": {argument: "x"}}}
        messages = [says("user", name), says("assistant", "", tool_calls=[call])]
        return {"tools": [{"name": name, "parameters": schema}], "messages": messages}

    rows = [row("weather", "city"), row("search", "query")]
    pd.DataFrame(rows).to_parquet(tmp_path / "runs.parquet")
    assert transcripts(load_table(tmp_path / "runs.parquet")) == transcripts(load_table(rows))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([says("user", [part("image_url", image_url={"url": "a.png"})])], "an image or the like"),
        ([says("user", "Hi"), says("tool", "3")], "before any turn of the assistant"),
        ([says("user", "Hi"), says("assistant", "", tool_calls=[{"id": 1}])], "with a 'name'"),
    ],
)
def test_what_no_template_could_show_is_refused_with_its_row(write, messages, message):
    with pytest.raises(InputError, match=rf"runs.jsonl, row 1: .*{message}"):
        load_table(write("runs.jsonl", [{"messages": messages}]))


def test_reasoning_that_a_provider_withheld_is_reported(read, caplog):
    reply = says("assistant", [part("redacted_thinking", data="e30="), part("text", text="No.")])
    table = read("runs.jsonl", [{"messages": [says("user", "Is it cold?"), reply]}])
    assert table["response"].tolist() == ["No."]
    assert "withheld 1 block(s) of reasoning" in caplog.text


@pytest.mark.slow
def test_both_of_inspects_formats_give_the_agents_runs(inspect_logs):
    table, other = (load_table(inspect_logs / f"example.{end}") for end in ("eval", "json"))
    assert transcripts(table) == transcripts(other)
    assert table["correct"].tolist()[:4] == [True, False, True, False]
    first, fifth = (transcripts(table)[i] for i in (0, 4))
    asked = [("stock", {"part": "bolts", "depot": depot}) for depot in ("north", "south")]
    assert turns_of(first)[2:] == [
        ("assistant", "I will check both depots.", "I need a count from each depot.", asked),
        ("tool", '11 bolts at "north"', "", []),
        ("tool", '24 bolts at "south"', "", []),
        ("assistant", "Together they hold 35", first.reply.reasoning, []),
    ]
    assert "11 plus 24 is 35" in first.reply.reasoning
    assert first.tools[0]["function"]["description"].endswith("on order or in transit.")
    assert fifth.turns[3].content == "Error: The harbour depot is closed."


@pytest.mark.parametrize("run", ["react", "stopped"])
@pytest.mark.slow
def test_a_react_agents_transcript_is_what_its_model_was_sent(inspect_logs, run):
    sent = json.loads((inspect_logs / "sent.json").read_text())[run]
    (found,) = transcripts(load_table(inspect_logs / f"{run}.eval"))
    # Inspect adds a submitted answer to the turn's text, which is not what the model wrote.
    expected = [[role, text.removesuffix("\n7")] for role, text in sent["messages"]]
    assert [[turn.role, turn.content] for turn in found.turns][: len(expected)] == expected
    offered = {tool["function"]["name"]: tool["function"]["description"] for tool in found.tools}
    assert offered == sent["tools"]
    if run == "react":
        reply = ("assistant", "Done.", "They noticed. " * 20, [("submit", {"answer": "11"})])
        assert turns_of(found)[-1] == reply
