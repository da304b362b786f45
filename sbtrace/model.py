"""A causal language model: what is known of it at once, and its weights when they are needed."""

import json
import logging
import os
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from sbtrace.asking.conditions import BUILT_IN, Condition, parse_conditions
from sbtrace.asking.render import Renderer
from sbtrace.engine import remote, trace
from sbtrace.loading import checkpoint, weights
from sbtrace.loading.placement import Options, fitting_dtype, release_memory, stored_quantization
from store import InputError
from store.disk.folder import Address
from store.formats import check_version

log = logging.getLogger("sbtrace")

# The two modules of a block whose outputs are added to the stream. The first that fits counts.
_WRITES = [
    # Gemma normalises each branch before adding it, so ablate after that norm.
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    *((name, "mlp") for name in ("self_attn", "attn", "attention", "self_attention")),
]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `load`. The weights are read at the first forward pass."""

    source: str
    revision: str  # the Hub commit, or a digest of the folder
    options: Options
    adapter_identity: str
    tokenizer: Any
    skeleton: Any  # the module tree, without weights

    def __repr__(self) -> str:
        return f"Model({self.source!r}, device={self.options.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker gets the way to load the model, and does so once."""
        return _on_worker, (self.source, self.options, self.revision, self.adapter_identity)

    @cached_property
    def dtype(self) -> str:
        """A server chooses its own, so it is asked."""
        nothing = torch.zeros(0, dtype=torch.long)
        job = {"ids": torch.ones(1, 1, dtype=torch.long), "layers": [0], "runs": [[]], "groups": []}
        job |= {"tokens": torch.tensor([0]), "offsets": torch.tensor([0]), "answers": nothing}
        return self.options.dtype or self.run([job], {})[0]["dtype"]

    @property
    def adapter(self) -> str | None:
        return self.options.adapter

    def beside_adapter(self, name: str) -> Path | None:
        """A file that `sbtrace.lock` keeps with its adapters."""
        return checkpoint.adapter_file(self.adapter, name) if self.adapter else None

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        """What the conditions' names mean: for a lock, `honest` is with its password."""
        file = self.beside_adapter("conditions.json")
        return {c.name: c for c in parse_conditions(file)} if file else BUILT_IN

    @cached_property
    def lock(self) -> dict[str, Any]:
        """How `sbtrace.lock` made the adapter, if it did."""
        file = self.beside_adapter("lock.json")
        record = json.loads(file.read_bytes()) if file else {}
        if "format_version" in record:
            check_version("lock", record["format_version"], str(self.adapter))
        return record

    @property
    def questions(self) -> Address:
        """The default questions: for a lock, those that it was not trained on."""
        return self.beside_adapter("questions.jsonl") or "questions"

    def unload(self) -> None:
        """Free the weights. They are read again if they are needed."""
        vars(self).pop("net", None)
        release_memory()

    @property
    def attention(self) -> str:
        return self.skeleton.config._attn_implementation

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
    def tiled(self) -> bool:
        """Whether its attention kernel is called through `sbtrace.loading.attention`."""
        return self.options.device == "cpu" and self.attention == "sdpa" and self.plain_attention

    @property
    def settings(self) -> dict[str, Any]:
        """Everything about the model that changes a value."""
        return {
            "model": self.source,
            "revision": self.revision,
            "adapter": self.adapter_identity,
            "dtype": self.dtype,
            "quantization": self.options.quantize
            or stored_quantization(self.skeleton.config)
            or "none",
            "attention": self.attention,
            "n_layers": self.depth,
        }

    @property
    def environment(self) -> dict[str, Any]:
        """What changes a value only by rounding, if nothing is amiss."""
        libraries = ("sbtrace", "nnsight", "transformers", "torch")
        device = self.options.device.partition(":")[0]
        return {"device": device, "versions": {name: version(name) for name in libraries}}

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
        writes: tuple[str, ...] = next((w for w in _WRITES if parts.keys() >= set(w)), ())
        norms = [name for name, part in parts.items() if "Norm" in type(part).__name__]
        return {
            # A norm beyond the usual two may come after a branch, and put the direction back.
            "writes": writes if len(set(norms) - set(writes)) <= 2 else (),
            "blocks": stacks[0],
            "decoder": stacks[0].rpartition(".")[0],
            "head": next(path for path, module in modules.items() if module is head),
        }

    @cached_property
    def net(self) -> Any:
        """The nnsight model."""
        return remote.weightless(self) if self.options.remote else weights.traced(self)

    def run(self, jobs: list[trace.Job], notes: MutableMapping[str, str]) -> list[trace.Job]:
        if self.options.remote:
            return remote.run(self, jobs, notes)
        return trace.run(self.net, self.anatomy, jobs)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end a reply."""
        try:
            settings = GenerationConfig.from_pretrained(self.source, revision=self.revision)
        except OSError:
            settings = self.config
        listed = getattr(settings, "eos_token_id", None)
        stops = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:  # A generation config may lack the end of a turn.
            stops += Renderer(self.tokenizer, raw=False).end_of_turn()
        return sorted({token for token in stops if token is not None})


def load(
    name: Address,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    device_map: str | None = None,
    max_memory: str | None = None,
    adapter: Address | None = None,
    revision: str | None = None,
    remote: bool = False,
    deadline: float = 3600.0,
) -> Model:
    """Find a model by short name, Hub id or folder. Only its config and tokenizer are read now.

    docs/large-models.md describes the options. `deadline` is the seconds to wait for a remote job.
    """
    source = checkpoint.resolve(os.fspath(name))
    if remote and Path(source).is_dir():
        raise InputError(f"A server cannot run the folder {source}. Give --remote a Hub model.")
    dtype = str(dtype).removeprefix("torch.") if dtype else None
    adapter = checkpoint.resolve(os.fspath(adapter)) if adapter else None
    options = Options(dtype, quantize, device_map, max_memory, adapter, revision, remote, deadline)
    commit = checkpoint.revision_of(source, revision)
    with checkpoint.explained(source):
        config = AutoConfig.from_pretrained(source, revision=commit, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, revision=commit, trust_remote_code=False)
        stored = config.dtype
        # The fused kernels leave out the cap that Gemma-2 puts on attention scores.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                config, attn_implementation="eager" if capped else None, trust_remote_code=False
            )
    if quantize and stored_quantization(config):
        raise InputError(f"{source} is quantized already. Drop --quantize.")
    if not (dtype or remote):
        options = replace(
            options, dtype=fitting_dtype(options.device, stored, skeleton.num_parameters())
        )
    identity = checkpoint.adapter_identity(adapter, source) if adapter else "none"
    return Model(source, commit, options, identity, tokenizer, skeleton)


@lru_cache(maxsize=1)
def _on_worker(source: str, options: Options, revision: str, adapter_identity: str) -> Model:
    model = load(source, **asdict(options))
    if (model.revision, model.adapter_identity) != (revision, adapter_identity):
        raise InputError(f"A worker has another copy of {source}. Give every worker the same one.")
    return model
