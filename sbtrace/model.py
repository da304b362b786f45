"""A causal language model: what is known of it at once, and its weights when they are needed."""

import logging
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import nnsight
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sbtrace import checkpoint, trace
from store import InputError

log = logging.getLogger("sbtrace")

DTYPES = ("float32", "bfloat16", "float16")

# The two modules of a block whose outputs are added to the stream. The first that fits counts.
_WRITES = [
    # Gemma normalises each branch before adding it, so ablate after that norm.
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    *((name, "mlp") for name in ("self_attn", "attn", "attention", "self_attention")),
]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `load`. The weights are read at the first forward pass."""

    source: str
    revision: str
    dtype: str
    device: str
    tokenizer: Any
    skeleton: Any  # the module tree, without weights

    def __repr__(self) -> str:
        return f"Model({self.source!r}, dtype={self.dtype!r}, device={self.device!r})"

    @property
    def config(self) -> Any:
        return self.skeleton.config.get_text_config()

    @property
    def depth(self) -> int:
        return self.config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def context(self) -> int | None:
        """The most tokens that one prompt may have."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length it rescales every position in the batch, other prompts' too.
            return rope["original_max_position_embeddings"]
        names = ("max_position_embeddings", "max_seq_len")
        return next((getattr(self.config, n) for n in names if hasattr(self.config, n)), None)

    @property
    def plain_attention(self) -> bool:
        """Whether every block mixes tokens by masked attention alone, with the usual cache."""
        kinds = set(getattr(self.config, "layer_types", None) or [])
        usual = kinds <= {"full_attention", "sliding_attention"}
        return usual and self.skeleton._supports_attention_backend

    @property
    def settings(self) -> dict[str, Any]:
        """Everything about the model that changes a value."""
        return {
            "model": self.source,
            "revision": self.revision,
            "adapter": "none",
            "dtype": self.dtype,
            "quantization": "none",
            "attention": self.skeleton.config._attn_implementation,
            "n_layers": self.depth,
        }

    @property
    def environment(self) -> dict[str, Any]:
        """What changes a value only by rounding, if nothing is amiss."""
        libraries = ("sbtrace", "nnsight", "transformers", "torch")
        return {"device": self.device, "versions": {name: version(name) for name in libraries}}

    @cached_property
    def anatomy(self) -> dict[str, Any]:
        """Where the trace finds the model's parts, from the module tree and not from its name."""
        modules = dict(self.skeleton.named_modules())
        stacks = [
            path
            for path, module in modules.items()
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.depth
        ]
        head = self.skeleton.get_output_embeddings()
        if not stacks or head is None:
            raise InputError(
                f"{self.source} has no stack of {self.depth} blocks under an output head. "
                "Choose a decoder-only language model."
            )
        parts = dict(modules[stacks[0]][0].named_children())
        return {
            "writes": next((names for names in _WRITES if parts.keys() >= set(names)), ()),
            "blocks": stacks[0],
            "decoder": stacks[0].rpartition(".")[0],
            "head": next(path for path, module in modules.items() if module is head),
        }

    @cached_property
    def net(self) -> Any:
        """The nnsight model."""
        log.info("Loading %s in %s on %s.", self.source, self.dtype, self.device)
        with checkpoint.explained(self.source):
            module, report = AutoModelForCausalLM.from_pretrained(
                self.source,
                revision=self.revision,
                dtype=self.dtype,
                device_map=self.device,
                attn_implementation=self.settings["attention"],
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if report["missing_keys"]:
            raise InputError(
                f"{self.source} lacks weights such as {min(report['missing_keys'])}, which would "
                "be filled at random. Give a whole causal language model."
            )
        module.requires_grad_(False)
        return nnsight.TransformersModel(module, task="text-generation", tokenizer=self.tokenizer)

    def run(self, jobs: list[trace.Job]) -> list[trace.Job]:
        return trace.run(self.net, self.anatomy, jobs)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end a reply."""
        listed = self.net.generation_config.eos_token_id
        stops = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return sorted({token for token in stops if token is not None})


def load(
    name: str | os.PathLike[str], *, dtype: str | None = None, revision: str | None = None
) -> Model:
    """Find a model by short name, Hub id or folder. Only its config and tokenizer are read now."""
    dtype = str(dtype).removeprefix("torch.") if dtype else None
    if dtype not in (None, *DTYPES):
        raise InputError(f"There is no dtype {dtype!r}. Give --dtype {', '.join(DTYPES)}.")
    source = checkpoint.resolve(os.fspath(name))
    revision = checkpoint.revision_of(source, revision)
    with checkpoint.explained(source):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
        stored = config.dtype
        # The fused kernels leave out the cap that Gemma-2 puts on attention scores.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                config, attn_implementation="eager" if capped else None, trust_remote_code=False
            )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator.type if accelerator else "cpu"
    dtype = dtype or _fitting_dtype(device, stored, skeleton.num_parameters())
    return Model(source, revision, dtype, device, tokenizer, skeleton)


def _fitting_dtype(device: str, stored: Any, parameters: int) -> str:
    """bfloat16 where it is fast or memory demands it. Never float16, which overflows on Gemma."""
    if parameters > 3e9:
        return "bfloat16"
    if device == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device == "mps" or torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if fast and stored == torch.bfloat16 else "float32"
