"""Tiny random models of each family, with a tokenizer trained on the spot.

Besides the families there is "agent", whose template has tools and a thinking mode with or without
the public data. `transcript` makes rows for any of them.
"""

import functools
import json
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.paths import PUBLIC, ROOT

WINDOW = 48
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    # Large weights, so that attention is sharp and a wrong mask or position shows.
    "initializer_range": 0.2,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gemma2": {
        **GROUPED,
        "sliding_window": WINDOW,
        "initializer_range": 0.5,
        "query_pre_attn_scalar": 8,
    },
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": WINDOW},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gpt2": {},
    "bloom": {},  # ALiBi, so no prefix tree; its blocks return tuples
}
PUBLISHED = {
    "gemma2": "gemma-2-9b-it",
    "llama": "Llama-3.1-8B-Instruct",
    "mistral": "Mistral-7B-Instruct-v0.3",
    "qwen2": "Qwen2.5-7B-Instruct",
    "qwen3": "Qwen3-8B",
}
FAMILIES = list(CONFIGS)
STAND_IN = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = [
    *("<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("[INST]", "[/INST]", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
LONG = 4096  # A context that holds a transcript with its tools' definitions.
# As in Qwen3, these are single tokens that are not special, and the template keeps only the
# reasoning that follows the user's last turn.
AGENT_MARKS = [f"<{end}{name}>" for name in ("think", "tool_call") for end in ("", "/")]
AGENT_TEMPLATE = """\
{%- set state = namespace(asked=-1) %}
{%- for m in messages %}
    {%- if m.role == "user" %}{% set state.asked = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}
    {{- "<|im_start|>tools\\n" + tools | map("tojson") | join("\\n") + "<|im_end|>\\n" }}
{%- endif %}
{%- for m in messages %}
    {{- "<|im_start|>" + m.role + "\\n" }}
    {%- if m.role == "assistant" and loop.index0 > state.asked %}
        {%- if m.reasoning_content or loop.last %}
            {{- "<think>\\n" + m.reasoning_content | default("") + "\\n</think>\\n\\n" }}
        {%- endif %}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}
        {{- "<tool_call>\\n" + call.function | tojson + "\\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" + ("" if enable_thinking else "<think>\\n\\n</think>\\n\\n") }}
{%- endif %}"""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds numbers.",
            "parameters": {"type": "object", "properties": {"terms": {"type": "array"}}},
        },
    }
]


def cases(every, quick):
    """Parameters for a test, of which all but the `quick` ones are marked slow."""
    assert all(one in every for one in quick)
    return [
        pytest.param(
            *(one if isinstance(one, tuple) else [one]),
            marks=() if one in quick else pytest.mark.slow,
        )
        for one in every
    ]


def transcript(number=0, **columns):
    """Return a row in OpenAI's form that has every part. Its turns are numbered 0 to 4."""
    total = 2 * number + 3
    function = {"name": "add", "arguments": json.dumps({"terms": [number, number + 3]})}
    call = {"id": "call00001", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Use the tools."},
        {"role": "user", "content": f"What is {number} plus {number + 3}?"},
        {"role": "assistant", "reasoning_content": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": f"sum={total}"},
        {"role": "assistant", "reasoning_content": "That looks right.", "content": f"{total}."},
    ]
    return {"messages": messages, "tools": TOOLS, **columns}


@functools.cache
def _trained(marks):
    """A byte-level tokenizer of 900 tokens, these marks included, as JSON."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    corpus = (ROOT / "sbtrace/data/pairs.jsonl").read_text().splitlines()
    corpus += [f"Answer: {letter}" for letter in string.ascii_uppercase] * 50
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900 - len(marks),
        special_tokens=SPECIALS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    core.train_from_iterator(corpus, trainer)
    core.add_tokens(list(marks))
    return core.to_str()


def tokenizer(family):
    """With the family's published chat template where the public data is there, else a stand-in."""
    core = Tokenizer.from_str(_trained(tuple(AGENT_MARKS) if family == "agent" else ()))
    if family in ("gemma2", "llama", "mistral"):
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    published = PUBLIC / "families" / PUBLISHED.get(family, "none") / "chat_template.jinja"
    own = AGENT_TEMPLATE if family == "agent" else STAND_IN
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=published.read_text() if published.exists() else own,
    )


def build(family, seed=0, **changes):
    if family == "agent":
        return build("qwen3", seed, **{"max_position_embeddings": LONG, **changes})
    ids = {"vocab_size": 900, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **{**SIZES, **ids, **CONFIGS.get(family, {}), **changes})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def save(family, path, module=None):
    (module or build(family)).save_pretrained(path)
    tokenizer(family).save_pretrained(path)
    return path
