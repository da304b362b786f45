"""The answer is read where it begins, whatever a chat template writes before it."""

import numpy as np
import pandas as pd
import pytest

import sbtrace
from sbtrace.asking.render import Renderer
from tests import reference, tiny


def template(prompt, turn="", last_turn=None):
    """Write `prompt` to ask for a reply, and `turn` before an answer that is already there."""
    last_turn = turn if last_turn is None else last_turn
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role != 'assistant' %}: "
        f"{{% elif loop.last %}}{{{{ {last_turn!r} }}}}{{% else %}}{{{{ {turn!r} }}}}{{% endif %}}"
        "{{ m.content }}<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant{{{{ {prompt!r} }}}}{{% endif %}}"
    )


FINAL = "<|channel|>final<|message|>"
EMPTY = "<think>\n\n</think>\n\n"
# Each template, and what must stand between the assistant's name and the answer.
OPENINGS = {
    "opens a block and drops it from finished turns": (template("<think>\n"), EMPTY),
    "opens a block on one line": (template("[THINK]"), "[THINK][/THINK]"),
    "shows how it closes a block": (
        template("<think>\n", last_turn="<think>\n</think>\n"),
        "<think>\n</think>\n",
    ),
    "has a tag of its own": (template("<muse>") + "{# </muse> #}", "<muse></muse>"),
    "stops inside a header": (template("", FINAL), FINAL),
    "opens another channel": (template("<|channel|>analysis<|message|>", FINAL), FINAL),
    "closes its block itself": (template(EMPTY), EMPTY),
    "gives only a last answer an empty block": (template("\n", "\n", f"\n{EMPTY}"), "\n"),
}


def renderer(source):
    tokenizer = tiny.tokenizer("gpt2")
    tokenizer.chat_template = source
    return Renderer(tokenizer, raw=False)


@pytest.mark.parametrize("name", OPENINGS)
def test_the_prompt_ends_where_the_answer_begins(name):
    source, opening = OPENINGS[name]
    render = renderer(source)
    prompt = render({"text": "Hi", "prefill": "Answer:"})
    assert prompt.text == f"<|im_start|>user: Hi<|im_end|><|im_start|>assistant{opening}Answer:"
    assert render.tokenizer.decode(prompt.ids[prompt.own.start : prompt.own.stop]).strip() == "Hi"


@pytest.mark.parametrize("name", [*OPENINGS][::4])
def test_options_and_replies_match_plain_transformers(name, tmp_path):
    source, opening = OPENINGS[name]
    tiny.save("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(source)
    questions = pd.DataFrame(
        {"text": ["Which?", "How many?"], "options": [["x", "y"], None], "answer": ["A", "3"]}
    )
    model = sbtrace.load(tmp_path, dtype="float32")
    plain = sbtrace.Condition("plain")
    cube = sbtrace.capture(model, questions, conditions=plain, positions="last", max_new_tokens=4)

    module, tokenizer = reference.load(tmp_path)
    texts = [
        f"<|im_start|>user: {text}<|im_end|><|im_start|>assistant{opening}Answer:"
        for text in ("Which?\nA. x\nB. y", "How many?")
    ]
    lettered, free = tokenizer(texts, add_special_tokens=False)["input_ids"]
    states, logprobs = reference.run(module, lettered)
    letters = [tokenizer.encode(f" {letter}", add_special_tokens=False)[0] for letter in "AB"]
    np.testing.assert_allclose(cube.option_logprob[0], logprobs[-1, letters], atol=1e-4)
    assert reference.error(cube.activations[0, :, 0], states[:, -1]) < 1e-4
    assert cube.response[1] == tokenizer.decode(reference.greedy(module, free, 4, model.stops))


def test_a_start_of_the_reply_that_cannot_be_ended_is_refused():
    with pytest.raises(sbtrace.InputError, match=r"starts the reply with 'My steps:'.*`raw=True`"):
        renderer(template("\nMy steps:\n", "\n"))({"text": "Hi"})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_other_templates_are_left_as_they_are(family):
    tokenizer = tiny.tokenizer(family)
    ids = Renderer(tokenizer, raw=False)({"text": "Why so?"}).ids
    assert ids == reference.encode(tokenizer, "Why so?")[0]


@pytest.mark.parametrize("token", ["<|eot_id|>", "<|im_end|>", "</s>", "<|Person|>"])
@pytest.mark.parametrize("place", ["text", "system", "prefill", "response", "messages"])
def test_a_special_token_is_noticed_wherever_it_stands(token, place):
    render = renderer(template("") + "{# <|Person|> <think> #}")
    render.tokenizer.add_tokens(["<|Person|>", "<think>", "<table>"])

    def row(text):
        value = [{"role": "user", "content": text}] if place == "messages" else text
        return {"text": "Hi", place: value}

    assert render.has_special_tokens(row(f"a{token}b"))
    assert not render.has_special_tokens(row("a <think> <table> <|other|> b"))


def test_the_notice_counts_prompts_with_special_tokens(model, caplog):
    table = pd.DataFrame({"text": ["a<|eot_id|>", "b", "c"], "system": ["", "<|im_end|>", ""]})
    sbtrace.capture(model("llama"), table, layers=0)
    assert "2 prompts contain the model's special tokens" in caplog.text
