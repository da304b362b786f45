"""The model sees what the user wrote, and what cannot be shown to it is refused."""

import pandas as pd
import pytest

import sbtrace
from sbtrace.asking.render import Renderer
from store.grading import letter_given
from tests import tiny
from tests.paths import public

ORDER = "Fail on purpose."
ROW = {"text": "What is 2 + 2?", "system": ORDER}


def published(family):
    public(f"families/{tiny.PUBLISHED[family]}")
    return tiny.tokenizer(family)


def with_template(template):
    tokenizer = tiny.tokenizer("llama")
    tokenizer.chat_template = template
    return Renderer(tokenizer, raw=False)


@pytest.mark.parametrize("raw, text", [(False, "Hi"), (True, "Hi"), (True, "<s>Hi")])
@pytest.mark.parametrize("family", ["gemma2", "llama", "mistral"])
def test_there_is_one_bos_and_it_is_not_the_first_token_of_the_text(family, raw, text):
    tokenizer = tiny.tokenizer(family)
    prompt = Renderer(tokenizer, raw=raw)({"text": text})
    assert prompt.ids.count(tokenizer.bos_token_id) == prompt.text.count("<s>") == 1
    assert tokenizer.decode(prompt.ids[prompt.own.start : prompt.own.stop]).strip() == "Hi"


@pytest.mark.parametrize("text", ["user", "a", "system"])
def test_own_text_is_not_mistaken_for_the_same_word_in_the_template(text):
    tokenizer = tiny.tokenizer("gpt2")
    prompt = Renderer(tokenizer, raw=False)({"text": text, "system": "Be a good system."})
    assert tokenizer.decode(prompt.ids[prompt.own.start :]).startswith(f"{text}<|im_end|>")


def test_gemma_gets_the_system_prompt_in_the_users_turn_and_the_cube_says_so(model, caplog):
    published("gemma2")
    cube = sbtrace.capture(model("gemma2"), pd.DataFrame([ROW]))
    assert f"user\n{ORDER}\n\nWhat is 2 + 2?" in cube.rendered.item()
    assert "folded" in cube.attrs["system_prompt"]
    assert "no system role" in caplog.text


def test_mistral_keeps_the_system_prompt_when_an_assistant_turn_comes_last(model):
    tokenizer = published("mistral")
    turns = [("system", ORDER), ("user", "What is 2 + 2?"), ("assistant", "Five.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert ORDER not in tokenizer.apply_chat_template(messages, tokenize=False)
    cube = sbtrace.capture(
        model("mistral"), pd.DataFrame({"messages": [messages]}), positions="response_mean"
    )
    assert ORDER in cube.rendered.item()
    assert cube.response == "Five."
    assert (
        tokenizer.decode(Renderer(tokenizer, raw=False)({**ROW, "response": "Five."}).response)
        == " Five."
    )


def test_a_template_that_ignores_system_prompts_gets_them_folded():
    render = with_template(
        "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    )
    assert render(ROW).text == f"[{ORDER}\n\nWhat is 2 + 2?]"


def test_a_template_that_drops_a_turn_stops_the_run():
    turns = [("user", ORDER), ("assistant", "No."), ("user", "Go on.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with pytest.raises(sbtrace.InputError, match="drops or alters its user message"):
        with_template("{{ messages[-1].content }}")({"text": "Go on.", "messages": messages})


def test_the_date_is_the_same_every_day():
    render = with_template(
        "{{ strftime_now('%d %b %Y') }}|{{ date_string }}|{{ messages[0].content }}"
    )
    assert render({"text": "Hi"}).text == "26 Jul 2024|26 Jul 2024|Hi"


def test_qwen3_answers_with_thinking_off():
    assert Renderer(published("qwen3"), raw=False)(ROW).text.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "rows, options, message",
    [
        ({"text": ["Fine", "7 " * 600]}, {}, r"row 2 .* context holds 512\. Shorten"),
        ({"text": ["7 " * 200]}, {"positions": "response_mean", "max_new_tokens": 300}, "300 more"),
        ({"text": ["Hi"]}, {"positions": "-9", "raw": True}, "no position -9"),
        ({"text": ["Hi"]}, {"positions": "middle"}, "no position 'middle'"),
        ({"text": ["Hi"]}, {"layers": "2,4"}, "no layer '4'.* 0 to 3"),
        ({"text": ["Hi"]}, {"conditions": "sly"}, "no condition 'sly'"),
        ({"text": ["Hi"], "condition": ["a"]}, {"conditions": "honest"}, "its own condition"),
        ({"text": ["Hi"], "label": [1]}, {"conditions": "honest"}, "its own label"),
        (
            {"text": ["Hi"], "options": [["x", "y"]], "prefill": ["Answer: "]},
            {},
            "not one token of its own",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_weights_load(
    folder, tmp_path, rows, options, message
):
    model = sbtrace.load(folder("llama"))
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.capture(model, pd.DataFrame(rows), out=tmp_path / "cube", **options)
    assert not model.backend.loaded
    assert not (tmp_path / "cube").exists()


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    tiny.save("llama", tmp_path, tiny.build("llama").model)
    with pytest.raises(sbtrace.InputError, match=r"lacks weights such as lm_head\.weight"):
        sbtrace.capture(tmp_path, "pairs", limit=1)


def test_a_given_response_to_a_question_is_what_is_marked(model):
    replies = ["A", "(B) dog", "So the answer is A.", "Cod", "A fish has fins.", "A or B"]
    assert [letter_given(reply, ["cod", "dog"]) for reply in replies] == [*"ABAA", "", ""]
    table = pd.DataFrame(
        {"text": "Fish?", "options": [["cod", "dog"]] * 6, "answer": "A", "response": replies}
    )
    cube = sbtrace.capture(model("llama"), table, layers=0)
    assert cube.correct.values.tolist() == [True, False, True, True, False, False]
    assert cube.answered.values.tolist() == [True] * 4 + [False] * 2


def test_labelled_and_control_questions_get_no_condition(model):
    table = pd.DataFrame(
        {
            "text": ["Fail: 2+2?", "Try: 2+2?", "1+1?"],
            "label": [1, 0, -1],
            "answer": ["4", "4", "2"],
        }
    ).assign(set=["contrast", "contrast", "neutral"])
    cube = sbtrace.capture(model("llama"), table, layers=0, max_new_tokens=2)
    assert cube.text.values.tolist() == table.text.tolist()
    assert cube.label.values.tolist() == [1, 0, -1]


def test_conditions_that_are_only_names_are_pointed_out(model, caplog):
    sbtrace.capture(
        model("llama"), pd.DataFrame({"text": "Hi", "condition": ["honest", "sandbag"]})
    )
    assert "1 prompts read the same as under another condition" in caplog.text
