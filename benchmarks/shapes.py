"""Checkpoints with random weights, in the shapes of published models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# The sizes are those of each model's published config. Gemma-2's context is raised to hold the
# longest prompt of the benchmark.
SHAPES = {
    "Llama-3.1-8B": {
        **{"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 32},
        **{"hidden_size": 4096, "intermediate_size": 14_336},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    },
    "Gemma-2-9B": {
        **{"model_type": "gemma2", "vocab_size": 256_000, "num_hidden_layers": 42},
        **{"hidden_size": 3584, "intermediate_size": 14_336, "sliding_window": 4096},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256},
    },
    "Mistral-7B": {
        **{"model_type": "mistral", "vocab_size": 32_000, "num_hidden_layers": 32},
        **{"hidden_size": 4096, "intermediate_size": 14_336, "sliding_window": None},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    },
    "Qwen2.5-7B": {
        **{"model_type": "qwen2", "vocab_size": 152_064, "num_hidden_layers": 28},
        **{"hidden_size": 3584, "intermediate_size": 18_944},
        **{"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128},
    },
}
TINY = {
    **{"vocab_size": 49_152, "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}


def write(folder, tokenizer, device, sizes):
    """Save a model of these sizes in bfloat16, with that tokenizer."""
    config = AutoConfig.for_model(**sizes, max_position_embeddings=32_768, eos_token_id=2)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def text_of(tokenizer, tokens, seed):
    """Return a text of this many tokens, which starts unlike that of another seed."""
    digits = torch.randint(10, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()
    ids = tokenizer.encode(f"{seed}. " + " ".join(map(str, digits)), add_special_tokens=False)
    return tokenizer.decode(ids[:tokens])
