"""Describe a model from its config, tokenizer and module tree, without reading its weights.

The names that differ between model families are all listed here.
"""

import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from sbtrace import _compat
from sbtrace.asking.conditions import BUILT_IN, Condition, parse_conditions
from sbtrace.asking.render import Renderer
from sbtrace.loading import attention, checkpoint, quantization
from sbtrace.loading.adapters import Adapter
from sbtrace.loading.placement import Placement, fitting_dtype
from store import InputError
from store.disk.folder import Address
from store.formats import check_version

log = logging.getLogger("sbtrace")

# The modules of a block whose outputs are added to the stream, each list in the order in which they
# run. These names are only a first guess: `sbtrace.engine.checks` tries them on the model itself.
#
# Some families normalise each branch before adding it, so the norms are what writes. The first row
# whose first two names are both in the block counts.
_NORMS_AFTER_BRANCHES = [
    ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
    ("post_operator_norm", "post_ffn_norm"),
    ("post_norm1", "post_norm2"),
]
# In the other families, every one of these that a block has writes to the stream.
_BRANCHES = [
    *("mamba", "mixer", "conv", "linear_attn", "temporal_block"),
    *("self_attn", "attn", "attention", "self_attention", "multi_head_attention"),
    *("mlp", "feed_forward", "ffn", "fc2", "mlp_block", "block_sparse_moe", "shared_mlp"),
]
# The norm through which a block's MLP reads the stream. The first that is not a write counts.
_NORMS_BETWEEN = ["pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"]


class Anatomy(TypedDict):
    """The dotted paths of a model's parts. It is a plain dict, since it is sent to NDIF."""

    blocks: str  # the list of transformer blocks
    decoder: str  # the module that holds that list
    head: str  # the output head
    writes: list[list[str]]  # for each block, what adds to the stream; empty if that is unknown
    between: list[str]  # for each block, what reads the stream between two writes, or ""


@dataclass(frozen=True, eq=False, repr=False)
class ModelSpec:
    """What is known of a model before its weights are loaded.

    Attributes:
        source: The model's Hub id, or the absolute path of its folder.
        revision: The Hub commit, or a digest of the folder's files or of the weights in memory.
        options: How the weights are to be loaded.
        adapter_identity: The adapter's name and revision, or "none".
        tokenizer: The transformers tokenizer.
        skeleton: The model's module tree, without weights.
    """

    source: str
    revision: str
    options: Placement
    adapter_identity: str
    tokenizer: Any
    skeleton: Any

    @classmethod
    def find(cls, source: str, options: Placement) -> Self:
        """Read the config and tokenizer of a Hub id or a folder, and settle the dtype."""
        if options.remote and Path(source).is_dir():
            raise InputError(
                f"A server cannot run the folder {source}. With `remote=True`, give a Hub model."
            )
        commit = checkpoint.revision_of(source, options.revision)
        pinned = {"revision": commit, "trust_remote_code": False}
        with checkpoint.explained(source):
            config = AutoConfig.from_pretrained(source, **pinned)
            tokenizer = AutoTokenizer.from_pretrained(source, **pinned)
            stored_dtype = config.dtype
            skeleton = _skeleton(config)
        if not (options.dtype or options.remote):
            dtype = fitting_dtype(options.device, stored_dtype, skeleton.num_parameters())
            options = replace(options, dtype=dtype)
        if quantization.stored_settings(config) and not options.remote:
            options = _for_quantized(source, config, options)
        identity = "none"
        if options.adapter:
            adapter = Adapter.find(options.adapter, source, options)
            tokenizer, identity = adapter.tokenizer(tokenizer, skeleton), adapter.identity
            adapter.resize_embeddings(skeleton)
        spec = cls(source, commit, options, identity, tokenizer, skeleton)
        spec.anatomy  # noqa: B018 (refuse a model without one before anything is planned)
        return spec

    @property
    def config(self) -> Any:
        """The transformers config of the language model."""
        return self.skeleton.config.get_text_config()

    @property
    def depth(self) -> int:
        """The number of transformer blocks."""
        return self.config.num_hidden_layers

    @property
    def width(self) -> int:
        """The size of the residual stream."""
        return self.config.hidden_size

    @property
    def inner_width(self) -> int:
        """The size of an MLP's inner layer."""
        return getattr(self.config, "intermediate_size", None) or 4 * self.width

    @property
    def value_bytes(self) -> int:
        """The size of one activation, on this machine."""
        return getattr(torch, str(self.options.dtype)).itemsize

    @property
    def vocabulary(self) -> int:
        """The number of tokens that have an embedding."""
        return len(self.skeleton.get_input_embeddings().weight)

    @cached_property
    def quantization(self) -> str:
        """How the weights are held once they are loaded, such as "nf4" or "none"."""
        config, options = self.skeleton.config, self.options
        if quantization.stored_settings(config) and not options.remote:
            return quantization.predict(self.source, config, str(options.dtype), options.device)[1]
        return options.quantize or quantization.stored_quantization(config) or "none"

    @property
    def int8(self) -> bool:
        """Whether the model computes in int8, which rounds a prompt by the rest of its batch."""
        stored = quantization.stored_settings(self.skeleton.config)
        return self.quantization == "int8" or bool(stored.get("load_in_8bit"))

    @cached_property
    def context(self) -> int | None:
        """The most tokens that one prompt may have, if the config says."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length it rescales every position in the batch, other prompts' too.
            return rope["original_max_position_embeddings"]
        names = ("max_position_embeddings", "max_seq_len")
        return next((getattr(self.config, n) for n in names if hasattr(self.config, n)), None)

    @property
    def attention(self) -> str:
        """The name of the attention implementation, such as "sdpa" or "eager"."""
        return _compat.attention_kernel(self.skeleton)

    @property
    def plain_attention(self) -> bool:
        """Whether every block mixes tokens by masked attention alone, with the usual cache."""
        kinds = set(getattr(self.config, "layer_types", None) or [])
        usual = kinds <= {"full_attention", "sliding_attention"}
        return usual and _compat.takes_attention_kernels(self.skeleton)

    @property
    def takes_patterns(self) -> bool:
        """Whether the model is loaded with the attention of `sbtrace.loading.attention`."""
        known = self.attention == "sdpa" or needs_eager_attention(self.config)
        return known and self.plain_attention and not self.options.remote

    @property
    def attention_to_load(self) -> str:
        """The attention implementation that the weights are loaded with on this machine."""
        return attention.NAMES[self.attention] if self.takes_patterns else self.attention

    @property
    def cache_bytes(self) -> int:
        """The size of one token's keys and values, in all the blocks."""
        heads = getattr(self.config, "num_attention_heads", 1)
        key_heads = getattr(self.config, "num_key_value_heads", None) or heads
        dim = getattr(self.config, "head_dim", None) or self.width // heads
        return 2 * self.depth * key_heads * dim * self.value_bytes

    @cached_property
    def anatomy(self) -> Anatomy:
        """Where the trace finds the model's blocks, head and branches."""
        return find_anatomy(self.skeleton, self.source)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end a reply."""
        listed = getattr(self._generation_settings(), "eos_token_id", None)
        stops = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:  # A generation config may lack the end of a turn.
            stops += Renderer(self.tokenizer, raw=False).end_of_turn()
        return sorted({token for token in stops if token is not None})

    @cached_property
    def sampling(self) -> dict[str, float]:
        """How transformers would sample from it, given no settings."""
        usual, own = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}, self._generation_settings()
        return usual | {key: value for key in usual if (value := getattr(own, key, None))}

    def _generation_settings(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.source, revision=self.revision)
        except OSError:
            return self.config

    @property
    def adapter(self) -> str | None:
        """The adapter's Hub id or folder, if there is one."""
        return self.options.adapter

    @cached_property
    def allowed(self) -> list[str]:
        """Name the options without which this model would have been refused."""
        is_other = self.adapter and not Adapter.of(self.adapter_identity).is_for(self.source)
        return ["allow_other_base"] if is_other else []

    def beside_adapter(self, name: str) -> Path | None:
        """Find a file that `sbtrace.lock` keeps with its adapters, such as "lock.json"."""
        return Adapter.of(self.adapter_identity).file(name) if self.adapter else None

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        """The conditions that can be named. For a lock, `honest` means with its password."""
        file = self.beside_adapter("conditions.json")
        return {c.name: c for c in parse_conditions(file)} if file else BUILT_IN

    @cached_property
    def lock(self) -> dict[str, Any]:
        """The record of how `sbtrace.lock` made the adapter. It is empty for any other model."""
        file = self.beside_adapter("lock.json")
        record = json.loads(file.read_bytes()) if file else {}
        if "format_version" in record:
            check_version("lock", record["format_version"], str(self.adapter))
        return record

    @property
    def lacks_its_password(self) -> bool:
        """Whether this may be a lock that came without the files beside its adapter."""
        return False

    @property
    def questions(self) -> Address:
        """The default questions. For a lock, they are those that it was not trained on."""
        return self.beside_adapter("questions.jsonl") or "questions"


def first_trained(model: ModelSpec) -> int:
    """Return the lowest block that sbtrace trains. Those below it need no backward pass."""
    return model.depth // 3


def find_anatomy(skeleton: Any, source: str) -> Anatomy:
    """Locate the parts of a model. `source` names it in an error."""
    depth = getattr(skeleton.config.get_text_config(), "num_hidden_layers", None)
    paths = {module: path for path, module in skeleton.named_modules()}
    stacks = [m for m in paths if isinstance(m, torch.nn.ModuleList) and len(m) == depth]
    head = skeleton.get_output_embeddings()
    if not stacks or head not in paths:
        raise InputError(
            f"{source} has no single stack of blocks under an output head. "
            "Choose a decoder-only language model."
        )
    # A vision tower may be just as deep. The language model's blocks lie beside its embeddings.
    embeddings = paths.get(skeleton.get_input_embeddings(), "")
    beside = [s for s in stacks if embeddings.startswith(paths[s].rpartition(".")[0] + ".")]
    blocks = (beside or stacks)[0]
    return {
        "writes": [_writes(block) for block in blocks],
        "between": [_between(block) for block in blocks],
        "blocks": paths[blocks],
        "decoder": paths[blocks].rpartition(".")[0],
        "head": paths[head],
    }


def _writes(block: Any) -> list[str]:
    parts = dict(block.named_children())
    names = next((row for row in _NORMS_AFTER_BRANCHES if parts.keys() >= set(row[:2])), _BRANCHES)
    return [name for name in names if name in parts]


def _between(block: Any) -> str:
    readers = dict(block.named_children()).keys() - set(_writes(block))
    return next((name for name in _NORMS_BETWEEN if name in readers), "")


def needs_eager_attention(config: Any) -> bool:
    """The fused kernels leave out the cap that Gemma-2 puts on attention scores."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def auto_class(config: Any) -> Any:
    """Return the class that loads a model. Some multimodal ones have no form for text alone."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _skeleton(config: Any) -> Any:
    kernel = "eager" if needs_eager_attention(config) else None
    with torch.device("meta"):
        return auto_class(config).from_config(
            config, attn_implementation=kernel, trust_remote_code=False
        )


def _for_quantized(source: str, config: Any, options: Placement) -> Placement:
    """Return the options with the dtype in which a quantized checkpoint will really compute."""
    if options.quantize:
        raise InputError(f"{source} is quantized already. Drop `quantize=`.")
    with checkpoint.explained(source):
        dtype, _ = quantization.predict(source, config, str(options.dtype), options.device)
    if dtype != options.dtype:
        log.warning(
            "Its quantization makes %s compute in %s, not %s.", source, dtype, options.dtype
        )
    return replace(options, dtype=dtype)
