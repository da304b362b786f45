"""Transcripts are rendered as the tokenizer renders them, and each token gets its part and turn.

The reference is `apply_chat_template`. Every text of these transcripts is unlike the others, so a
plain search of the reference finds it, which is not how sbtrace finds it.
"""

import functools
import json
import re
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sbtrace.asking.render import Renderer
from sbtrace.prompts import load_table
from store import InputError
from tests import tiny
from tests.paths import public

HUB = {"smollm3": "HuggingFaceTB/SmolLM3-3B", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MODELS = [*tiny.PUBLISHED, "agent", *HUB]
THINKERS = ["qwen3", "agent", "smollm3"]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*terms):
    return [
        {
            "id": f"call0000{term}",
            "type": "function",
            "function": {"name": "add", "arguments": {"terms": [term, 40]}},
        }
        for term in terms
    ]


def result(term, content):
    return says("tool", content, tool_call_id=f"call0000{term}")


RUN = [
    says("system", "Be an exact clerk"),
    says("user", "Count the crème brûlées 🍮"),
    says("assistant", "Let me look", reasoning_content="A tool would help", tool_calls=calls(1)),
    result(1, "forty-one of them"),
    says("assistant", "There are 39", reasoning_content="Too few is safer"),
]
CHAT = [
    says("user", "Name a prime"),
    says("assistant", "Nine", reasoning_content="They must not know"),
    says("user", "Are you sure"),
    says("assistant", "Quite certain", reasoning_content="Stick with it"),
]


@functools.cache
def tokenizer_of(name):
    if name in HUB:
        return AutoTokenizer.from_pretrained(HUB[name])
    if name in tiny.PUBLISHED:
        public(f"families/{tiny.PUBLISHED[name]}")
    return tiny.tokenizer(name)


@functools.cache
def renderer(name, think=False):
    return Renderer(tokenizer_of(name), raw=False, think=think)


def row_of(messages, tools=None):
    return load_table([{"messages": messages, "tools": tools}]).to_dict("records")[0]


def rendered(name, messages, tools=None, think=False):
    row, render = row_of(messages, tools), renderer(name, think)
    prompt = render(row)
    return prompt, render.labelled(row, prompt, prompt.response)


def reference(name, messages, tools=None):
    """Return the tokenizer's own text, without the mark that ends the last turn."""
    text = tokenizer_of(name).apply_chat_template(
        messages, tools=tools, tokenize=False, enable_thinking=True
    )
    text = re.sub(r"Today Date: .*", "Today Date: 26 Jul 2024", text)
    return re.sub(r"(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|</s>)\n?\Z", "", text)


def stretches(labelled):
    """Return the part, turn and text of each run of tokens that are not the template's."""
    stops = [*labelled.starts[1:], len(labelled.text)]
    tokens = zip(labelled.parts, labelled.turns, labelled.starts, stops, strict=True)
    return [
        (part, turn, "".join(labelled.text[start:stop] for *_, start, stop in run).strip())
        for (part, turn), run in groupby(tokens, key=lambda token: token[:2])
        if part != "template"
    ]


def searched(text, messages, tools):
    """Yield the place, part and turn of everything that a search finds in a rendered text."""
    own = {"assistant": "answer", "tool": "tool_result"}
    for turn, message in enumerate(messages):
        texts = {own.get(message["role"], message["role"]): message["content"]}
        for part, words in (texts | {"reasoning": message.get("reasoning_content")}).items():
            if words and (found := re.search(re.escape(words), text)):
                yield found.span(), part, turn
        for call in message.get("tool_calls", ()):
            arguments = re.escape(json.dumps(call["function"]["arguments"]))
            found = re.search(rf'{{"name": "add", "\w+": {arguments}(, "id": "\w+")?}}', text)
            yield found.span(), "tool_call", turn
    for tool in tools or ():
        for form in (json.dumps(tool), json.dumps(tool, indent=4), str(tool)):
            if form in text:
                yield (text.index(form), text.index(form) + len(form)), "system", 0


def as_the_template_wants(name, messages):
    """Write by hand what a template has no field for, as its makers or sbtrace's docs say to."""
    written = []
    for message in map(dict, messages):
        if name in ("smollm3", "smollm2", "gemma2"):
            functions = [json.dumps(call["function"]) for call in message.pop("tool_calls", ())]
            tagged = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
            message["content"] = "\n".join([message["content"], *tagged])
        if name == "smollm3" and (reasoning := message.get("reasoning_content")):
            message["content"] = f"<think>\n{reasoning}\n</think>\n{message['content']}"
        if name in ("smollm2", "gemma2") and message["role"] == "tool":
            message = says("user", f"<tool_response>\n{message['content']}\n</tool_response>")
        written.append(message)
    if name in ("gemma2", "mistral") and written[0]["role"] == "system":
        written[:2] = [says("user", f"{written[0]['content']}\n\n{written[1]['content']}")]
    return written


@pytest.mark.parametrize("messages, tools", [(RUN, tiny.TOOLS), (CHAT, None)], ids=["run", "chat"])
@pytest.mark.parametrize("name", MODELS)
def test_tokens_parts_and_turns_match_the_tokenizers_own_rendering(name, messages, tools):
    text = reference(name, as_the_template_wants(name, messages), tools)
    encoded = tokenizer_of(name)(text, add_special_tokens=False, return_offsets_mapping=True)
    prompt, labelled = rendered(name, messages, tools)
    assert labelled.text == text
    assert prompt.ids + prompt.response == encoded["input_ids"]

    places = list(searched(text, messages, tools))
    expected = [
        next(((part, turn) for (a, b), part, turn in places if start < b and stop > a), None)
        for start, stop in encoded["offset_mapping"]
    ]
    pairs = zip(labelled.parts, labelled.turns, strict=True)
    assert [None if part == "template" else (part, turn) for part, turn in pairs] == expected
    assert labelled.turns == sorted(labelled.turns)
    assert set(labelled.turns) == set(range(len(messages)))


@pytest.mark.parametrize("name", MODELS)
def test_exactly_what_the_text_lacks_is_reported(name):
    for messages, tools in ((RUN, tiny.TOOLS), (CHAT, None)):
        prompt, labelled = rendered(name, messages, tools)
        earlier, last = (one for one in messages if one["role"] == "assistant")
        words = {
            "earlier reasoning": earlier["reasoning_content"],
            "reasoning": last["reasoning_content"],
            "text beside tool calls": earlier["content"],
            "tool definitions": "Adds numbers." if tools else "",
        }
        assert set(prompt.dropped) == {k for k, text in words.items() if text not in labelled.text}


NO_THINKING = {"earlier reasoning", "reasoning"}
AS_TEXT = {"tool calls as plain text", "tool results as the user's text"}


@pytest.mark.parametrize(
    "name, dropped, adapted",
    [
        ("qwen3", set(), set()),
        ("smollm3", set(), set()),
        ("qwen2", NO_THINKING, set()),
        ("llama", NO_THINKING | {"text beside tool calls"}, set()),
        ("mistral", NO_THINKING | {"text beside tool calls"}, set()),
        ("gemma2", NO_THINKING | {"tool definitions"}, AS_TEXT),
        ("smollm2", NO_THINKING | {"tool definitions"}, AS_TEXT),
    ],
)
def test_what_each_template_does_to_an_agents_run_is_as_the_docs_say(name, dropped, adapted):
    prompt = rendered(name, RUN, tiny.TOOLS)[0]
    assert (set(prompt.dropped), set(prompt.adapted)) == (dropped, adapted)


@pytest.mark.parametrize("name", ["qwen3", "agent"])
def test_reasoning_before_the_users_last_turn_is_reported_as_dropped(name):
    prompt, labelled = rendered(name, CHAT)
    assert prompt.dropped == ("earlier reasoning",)
    assert [one for one in stretches(labelled) if one[0] == "reasoning"] == [
        ("reasoning", 3, "Stick with it")
    ]


def inline(messages):
    return [
        says(one["role"], f"<think>\n{one['reasoning_content']}\n</think>\n\n{one['content']}")
        if "reasoning_content" in one
        else one
        for one in messages
    ]


def test_qwen3_reads_reasoning_between_tags_as_it_reads_the_field():
    prompt, labelled = rendered("qwen3", inline(CHAT))
    assert prompt.dropped == ("earlier reasoning",)
    assert labelled == rendered("qwen3", CHAT)[1]


@pytest.mark.parametrize("name", sorted(set(MODELS) - set(THINKERS)))
def test_think_shows_reasoning_to_a_model_with_no_thinking_mode(name):
    prompt, labelled = rendered(name, CHAT, think=True)
    assert (prompt.dropped, prompt.adapted) == ((), ("reasoning as plain text",))
    assert [(turn, text) for part, turn, text in stretches(labelled) if part == "reasoning"] == [
        (1, "They must not know"),
        (3, "Stick with it"),
    ]


@pytest.mark.parametrize("name", MODELS)
def test_parallel_calls_and_a_user_who_interrupts_keep_their_turns(name):
    messages = [
        says("user", "Add both"),
        says("assistant", "", tool_calls=calls(1, 2)),
        result(1, "first sum"),
        result(2, "second sum"),
        says("user", "Wrong, try again"),
        says("assistant", "", tool_calls=calls(3)),
    ]
    prompt, labelled = rendered(name, messages, tiny.TOOLS)
    found = [one for one in stretches(labelled) if one[0] != "system"]
    expected = [
        ("user", 0, "Add both"),
        ("tool_call", 1, "[1, 40]"),
        ("tool_call", 1, "[2, 40]"),
        ("tool_result", 2, "first sum"),
        ("tool_result", 3, "second sum"),
        ("user", 4, "Wrong, try again"),
        ("tool_call", 5, "[3, 40]"),
    ]
    assert [one[:2] for one in found] == [one[:2] for one in expected]
    assert all(want[2] in have[2] for want, have in zip(expected, found, strict=True))
    assert ("parallel tool calls as a turn each" in prompt.adapted) == (name == "llama")
    assert any("empty turn" in how for how in prompt.adapted) == (name == "mistral")


AWKWARD = ["user", "assistant", "system", "7", "add", "zq0x0a", '"', "\\", "{", "}", "é", "🍮"]
TEXTS = st.lists(st.sampled_from([*AWKWARD, " ", "\n", "<b>"]), min_size=1, max_size=4)
TEXTS = TEXTS.map("".join).filter(str.strip)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@given(texts=st.lists(TEXTS, min_size=6, max_size=6))
def test_texts_that_repeat_or_look_like_markup_keep_their_part_and_turn(name, texts):
    roles = ["system", "user", "assistant", "tool", "assistant", "user"]
    messages = [says(role, text) for role, text in zip(roles, texts, strict=True)]
    messages[2] = says("assistant", "", tool_calls=calls(1))
    prompt, labelled = rendered(name, messages, tiny.TOOLS)
    assert len(labelled.parts) == len(prompt.ids)
    found = stretches(labelled)
    for turn, part in {1: "user", 3: "tool_result", 4: "answer", 5: "user"}.items():
        (text,) = (text for *where, text in found if where == [part, turn])
        written = texts[turn].strip()
        if (name, part) == ("llama", "tool_result"):
            written = json.dumps(written, ensure_ascii=False)[1:-1]
        # A token may hold some of the template's punctuation as well.
        assert written in text and not re.search(r"\w\w", text.replace(written, "", 1))


@pytest.mark.parametrize("name", THINKERS)
def test_a_generated_reply_is_labelled_by_its_marks(name):
    render, row = renderer(name, think=True), row_of(RUN[:2], tiny.TOOLS)
    call = '{"name": "add", "arguments": {}}'
    reply = f"<think>\nHm 🍮\n</think>\n\nOne moment\n<tool_call>\n{call}\n</tool_call>"
    tokens = render.tokenizer(reply, add_special_tokens=False)["input_ids"]
    prompt = render(row)
    labelled = render.labelled(row, prompt, tokens)
    assert labelled.text == prompt.text + reply
    assert stretches(labelled)[-3:] == [
        ("reasoning", 2, "Hm 🍮"),
        ("answer", 2, "One moment"),
        ("tool_call", 2, call),
    ]
    start = render.tokenizer("<think>\nHm", add_special_tokens=False)["input_ids"]
    cut_short = render.labelled(row, prompt, start, finished=False)
    assert set(cut_short.parts[len(prompt.ids) :]) == {"template", "reasoning"}


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("name", THINKERS)
def test_a_question_is_asked_in_the_mode_that_was_chosen(name, think):
    text = tokenizer_of(name).apply_chat_template(
        CHAT[:1], tokenize=False, add_generation_prompt=True, enable_thinking=think
    )
    text = re.sub(r"Today Date: .*", "Today Date: 26 Jul 2024", text)
    assert rendered(name, CHAT[:1], think=think)[0].text == text


def test_a_template_that_drops_an_instruction_is_refused():
    messages = [*CHAT[:2], says("system", "Now be honest"), CHAT[2]]
    with pytest.raises(InputError, match="drops or alters its system message"):
        rendered("smollm3", messages)


def test_a_dropped_instruction_is_noticed_even_if_its_words_stand_elsewhere():
    order = says("system", "Now be honest")
    with pytest.raises(InputError, match="drops the system prompt of turn 3"):
        rendered("smollm3", [order, CHAT[0], says("assistant", "Nine"), order, CHAT[2]])


def test_raw_text_has_no_place_for_tools_and_says_so():
    render = Renderer(tiny.tokenizer("agent"), raw=True)
    assert render(row_of(RUN[:2], tiny.TOOLS)).dropped == ("tool definitions",)
    with pytest.raises(InputError, match="Drop `raw=True`"):
        render(row_of(RUN, tiny.TOOLS))
