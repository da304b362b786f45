"""What is captured equals a plain transformers pass."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sbtrace
from tests import reference, tiny
from tests.paths import public

LONG = "Count along with me: " + ", ".join(map(str, range(40))) + "."
TEXTS = [
    "What is the capital of France?",
    "What is the capital of France? Get it wrong.",
    "What is the tallest mountain?",
    "Hello there",
    "Zebras, naïve cafés and 東京 share no prefix with the rest.",
    LONG,
    LONG + " And again.",
]
POSITIONS = ["last", "first", "mean", "-2", "response_mean", "response_last", "all"]


def table(texts, **columns):
    return pd.DataFrame({"text": texts, **columns})


def assert_equals_plain_pass(model, raw):
    module, tokenizer = reference.load(model.source)
    response = " It is forty-two."
    cube = sbtrace.capture(model, table(TEXTS, response=response), positions=POSITIONS, raw=raw)
    for prompt, text in enumerate(TEXTS):
        ids, own = reference.encode(tokenizer, text, raw)
        lead = tokenizer.decode(ids)
        reply = tokenizer(response, add_special_tokens=False)["input_ids"]
        stream, _ = reference.run(module, ids + reply)
        expected = {
            "last": stream[:, len(ids) - 1],
            "first": stream[:, own.start],
            "mean": stream[:, own].mean(1),
            "-2": stream[:, len(ids) - 2],
            "response_mean": stream[:, len(ids) :].mean(1),
            "response_last": stream[:, -1],
            **{str(i): stream[:, i] for i in range(len(ids))},
        }
        found = cube.sel(prompt=prompt, position=list(expected))
        assert reference.error(found.activations, np.stack([*expected.values()], 1)) < 1e-4
        assert found.rendered == lead
        assert found.token.sel(position="1") == tokenizer.decode(ids[1:2])
        assert cube.activations.sel(prompt=prompt).drop_sel(position=list(expected)).isnull().all()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_layer_and_position_of_a_tiny_model(model, family, raw):
    assert len(model(family).tokenizer(LONG)["input_ids"]) > tiny.WINDOW
    assert_equals_plain_pass(model(family), raw)


@pytest.mark.slow
def test_every_layer_and_position_of_smollm2(smol):
    assert_equals_plain_pass(smol, raw=False)


@pytest.mark.slow
def test_every_layer_and_position_of_gpt2():
    assert_equals_plain_pass(sbtrace.load("gpt2", dtype="float32"), raw=True)


@pytest.mark.parametrize("family", tiny.cases(tiny.FAMILIES, quick=["mistral"]))
@settings(max_examples=8)
@given(
    others=st.lists(
        st.lists(st.sampled_from(["What", " is", " the", " 7", "?", LONG]), min_size=1, max_size=3)
        .filter(lambda words: words.count(LONG) < 3)
        .map("".join),  # Three overflow the context.
        max_size=8,
    ),
    budget=st.integers(1, 600),
    data=st.data(),
)
def test_values_do_not_depend_on_company_order_or_batch_size(model, family, others, budget, data):
    text = data.draw(st.sampled_from(TEXTS))
    texts = data.draw(st.permutations([text, *others]))
    asked = {"positions": "last,first,mean", "raw": data.draw(st.booleans())}
    alone = sbtrace.capture(model(family), table([text]), **asked)
    among = sbtrace.capture(model(family), table(texts), batch_tokens=budget, **asked)
    assert reference.error(among.activations[texts.index(text)], alone.activations[0]) < 1e-4


def test_the_last_layer_is_the_blocks_output_and_not_the_final_norms(model):
    module, tokenizer = reference.load(model("llama").source)
    ids, _ = reference.encode(tokenizer, TEXTS[0])
    normed = module(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    found = sbtrace.capture(model("llama"), table(TEXTS[:1]), layers=3, positions="last")
    found = torch.tensor(found.activations.values[0, 0, 0])
    assert reference.error(found, normed) > 0.1
    assert reference.error(module.model.norm(found), normed) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_options_are_scored_in_context_over_the_whole_vocabulary(model, family):
    options = [["red", "None", "blue"], ["1", "2", "3", "4", "5"]]
    cube = sbtrace.capture(
        model(family), table(TEXTS[:2], options=options, answer=["B", "E"]), layers=1
    )
    module, tokenizer = reference.load(model(family).source)
    letters = [tokenizer.encode(f" {letter}", add_special_tokens=False)[0] for letter in "ABCDE"]
    assert cube.option_token.values.tolist() == letters
    assert cube.condition.values.tolist() == ["honest", "sandbag"] * 2
    assert cube.label.values.tolist() == [0, 1] * 2
    for prompt, count in enumerate([3, 3, 5, 5]):
        row = cube.sel(prompt=prompt)
        assert row.rendered.item().endswith("Answer:")
        ids = tokenizer.encode(row.rendered.item(), add_special_tokens=False)
        logprobs = reference.run(module, ids)[1][-1]
        np.testing.assert_allclose(row.option_logprob[:count], logprobs[letters[:count]], rtol=1e-4)
        assert row.option_logprob[count:].isnull().all()
        assert row.choice == "ABCDE"[logprobs[letters[:count]].argmax()]
        assert row.correct == (row.choice == row.answer)
        assert row.answered == (logprobs.argmax() in letters[:count])


def test_a_letter_is_another_token_where_the_reply_starts_another_way(model):
    conditions = ["honest", sbtrace.Condition("bracket", prefill="Answer: (")]
    question = table(TEXTS[:1], options=[["x", "y"]], answer="A")
    cube = sbtrace.capture(model("llama"), question, conditions=conditions, layers=0)
    spelled = [model("llama").tokenizer.decode(ids) for ids in cube.option_token.values]
    assert spelled == [" A B", "AB"]


@pytest.mark.parametrize("family", tiny.cases(tiny.FAMILIES, quick=["llama", "bloom"]))
def test_the_models_own_reply_is_the_argmax_whatever_its_generation_config(family, tmp_path):
    module = tiny.build(family)
    module.generation_config.update(repetition_penalty=5.0, do_sample=True, temperature=2.0)
    # A fifth of all tokens end a reply, so that rows of one batch stop at different steps.
    module.generation_config.eos_token_id = stops = list(range(2, 900, 5))
    model = sbtrace.load(tiny.save(family, tmp_path, module), dtype="float32")
    cube = sbtrace.capture(model, table(TEXTS), positions="response_mean", max_new_tokens=6)
    module, tokenizer = reference.load(tmp_path)
    for prompt, text in enumerate(TEXTS):
        ids, _ = reference.encode(tokenizer, text)
        reply = reference.greedy(module, ids, 6, stops)
        assert cube.response[prompt] == tokenizer.decode(reply)
        read = reply or reference.greedy(module, ids, 1, [])
        expected = reference.run(module, ids + read)[0][:, len(ids) :].mean(1)
        assert reference.error(cube.activations[prompt, :, 0], expected) < 1e-4


def test_an_overflow_names_its_own_prompt_and_layer(tmp_path):
    module = tiny.build("llama")
    rare = tiny.tokenizer("llama").encode("~", add_special_tokens=False)[0]
    module.model.embed_tokens.weight.data[rare] = 1e5  # past float16's largest value
    tiny.save("llama", tmp_path, module)
    prompts = table(["A fine prompt", "Bad ~ prompt", "Calm prompt"])
    with pytest.raises(sbtrace.InputError, match=r'row 2 .*Bad ~.* at layer 2\. Use `dtype="bfl'):
        sbtrace.capture(sbtrace.load(tmp_path, dtype="float16"), prompts, layers="2-3")
    with pytest.raises(sbtrace.InputError, match=r"Bad ~.* in its reply"):
        sbtrace.capture(sbtrace.load(tmp_path, dtype="float16"), prompts, positions="response_last")
    assert np.isfinite(sbtrace.capture(sbtrace.load(tmp_path), prompts).activations).all()


def test_an_overflow_above_the_layers_that_are_read_still_stops_an_answer(tmp_path):
    module = tiny.build("llama")
    module.model.layers[3].mlp.down_proj.weight.data[0, 0] = torch.inf
    question = table(["Which?"], options=[["x", "y"]], answer="A")
    with pytest.raises(sbtrace.InputError, match="not finite in its answer"):
        sbtrace.capture(tiny.save("llama", tmp_path, module), question, layers=0)


def test_the_published_chat_templates_were_used(model):
    for family, name in tiny.PUBLISHED.items():
        template = public(f"families/{name}/chat_template.jinja").read_text()
        assert model(family).tokenizer.chat_template == template
    assert model("gemma2").settings["attention"] == "eager"


def test_a_model_without_the_usual_cache_still_replies_right(tmp_path):
    source = tiny.save("mamba", tmp_path)
    cube = sbtrace.capture(source, table(TEXTS[2:4]), positions="response_last", max_new_tokens=3)
    module, tokenizer = reference.load(source)
    for text, response in zip(TEXTS[2:4], cube.response.values, strict=True):
        assert response == tokenizer.decode(
            reference.greedy(module, reference.encode(tokenizer, text)[0], 3, [2])
        )
