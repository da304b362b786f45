"""Find a PEFT adapter, put it on a model, and make sure that it took effect."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from accelerate.utils import align_module_device
from transformers import AutoTokenizer

from sbtrace import _compat
from sbtrace.loading import checkpoint
from sbtrace.loading.placement import Placement, out_of_memory
from sbtrace.loading.quantization import quantization_of
from store import InputError

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."  # what peft puts before the name of each saved tensor
# These kinds do part of their work in peft's wrapper around the model, which is not traced.
_WRAPPING = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")
# Every other way to start a LoRA adapter, such as PiSSA, is computed from the base weights again
# each time that the adapter is loaded, and most of them rewrite those weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError('Adapters need peft. Run: pip install "peft<0.23"')
    _compat.import_bitsandbytes()  # peft imports it.


@dataclass(frozen=True)
class Adapter:
    """One version of a saved adapter.

    Attributes:
        name: Its Hub id, or the absolute path of its folder.
        revision: The Hub commit from which all its files are read, or a digest of the folder.
    """

    name: str
    revision: str

    @classmethod
    def find(cls, name: str, source: str, options: Placement) -> Self:
        """Settle the adapter's version, and refuse one that cannot run on `source` as asked."""
        require_peft()
        adapter = cls(name, checkpoint.revision_of(name, None, "adapter_config.json"))
        if not adapter.file(_WEIGHTS):
            raise InputError(f"{name} has no {_WEIGHTS}. Save it in that format.")
        config = adapter.config()
        check_kind(config, name)
        if options.remote and adapter._is_untrained_lora():  # A server's copy cannot be tried.
            raise no_effect(name)
        if not (adapter.is_for(source) or options.allow_other_base):
            raise InputError(
                f"{name} was trained on {config.base_model_name_or_path}, and not on {source}, "
                "where it may do anything. Give that model. If this one is a copy of it, or you "
                "mean to try another, pass `allow_other_base=True`."
            )
        return adapter

    @classmethod
    def of(cls, identity: str) -> Self:
        name, _, revision = identity.rpartition("@")
        return cls(name, revision)

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision}"

    def is_for(self, source: str) -> bool:
        """Tell whether the adapter names this base, by the last part of its Hub id or path."""
        trained_on = self.config().base_model_name_or_path or source
        return _last_name(trained_on) == _last_name(source)

    def file(self, name: str) -> Path | None:
        return checkpoint.file_of(self.name, self.revision, name)

    def config(self) -> Any:
        import peft

        folder = Path(str(self.file("adapter_config.json"))).parent
        with self._explained("has a config that peft cannot read", "Save it again with peft."):
            config = peft.PeftConfig.from_pretrained(folder)
        config.inference_mode = True
        return config

    def tokenizer(self, base: Any, skeleton: Any) -> Any:
        """Return the tokenizer that was saved with the adapter, or else the model's own."""
        own, template = base, self.file("chat_template.jinja")
        if self.file("tokenizer_config.json") or self.file("tokenizer.json"):
            with self._explained("has a tokenizer that cannot be read", "Save the whole of it."):
                own = AutoTokenizer.from_pretrained(
                    self.name,
                    revision=self.revision,
                    config=skeleton.config,
                    trust_remote_code=False,
                )
            own.chat_template = own.chat_template or base.chat_template
            if len(own) < len(base) // 2:  # Without its vocabulary file it loads nearly empty.
                raise InputError(f"{self.name} has only part of a tokenizer. Save the whole of it.")
        elif template:
            own.chat_template = template.read_text(encoding="utf-8")
        rows = self._embedding_rows(skeleton)
        if len(own) > max(len(base), rows):
            raise InputError(
                f"The tokenizer of {self.name} has {len(own):,} tokens, and there are embeddings "
                f"for only {rows:,}. Save the adapter with save_embedding_layers=True."
            )
        return own

    def resize_embeddings(self, module: Any) -> None:
        """Give the model as many tokens as the adapter's saved embeddings have."""
        rows = self._embedding_rows(module)
        if rows != len(module.get_input_embeddings().weight):
            # The new rows are about to be overwritten, and `attach` checks that they are.
            module.resize_token_embeddings(rows, mean_resizing=False)

    def attach(self, module: Any, source: str) -> None:
        """Put the adapter on a loaded model, in place, as `peft.PeftModel` would."""
        import peft

        config = self.config()
        self._check_base(config, module)
        saved = self._tensors_for(module)
        if not _is_plain_lora(config):  # It may read 4-bit weights, which a CPU would repack.
            _compat.avoid_packed_cpu_format(module, training=True)
        before, base = outputs_of(module), {id(parameter) for parameter in module.parameters()}
        with self._explained(f"does not fit {source}", "Give the model that it is for."):
            self.resize_embeddings(module)
            adapted = peft.PeftModel(module, config)
            # Some kinds, such as VeRA, keep the tensors that their layers share on the wrapper.
            self._load_weights(adapted, saved, base)
            after = outputs_of(module.requires_grad_(False).eval())
        unchanged = same_outputs(before, after)
        # A lock that trained for only a few steps may change less than rounding does.
        if unchanged and (self._is_untrained_lora() or not self.file("lock.json")):
            raise no_effect(self.name)

    def _check_base(self, config: Any, module: Any) -> None:
        """Refuse weights that the adapter has to read or change, if they are not plainly there."""
        start = getattr(config, "init_lora_weights", True)
        if start not in _PLAIN_STARTS and any(value.is_meta for value in module.parameters()):
            raise self._offloaded()
        convert = (
            "convert it to a plain LoRA adapter: save it with peft's "
            "path_initial_model_for_weight_conversion."
        )
        if str(start).startswith("pissa_niter"):
            raise InputError(
                f"{self.name} was started with {start}, which changes the base weights in another "
                f"random way at each loading, so {convert}"
            )
        if quantization_of(module) != "none" and start not in (*_PLAIN_STARTS, "olora"):
            raise InputError(
                f"{self.name} was started with {start}, which needs the unquantized weights. Drop "
                f"`quantize=`, or {convert}"
            )

    def _tensors_for(self, module: Any) -> dict[str, torch.Tensor]:
        """Return the saved tensors, and refuse any that would change an offloaded weight.

        peft also saves the model's own head or embeddings, unchanged, when it adapts them.
        """
        with checkpoint.explained(self.name):
            saved = safetensors.torch.load_file(str(self.file(_WEIGHTS)))
        own = dict(module.named_parameters(remove_duplicate=False))
        for key in [key for key in saved if (name := _plain(key)) in own and own[name].is_meta]:
            path, _, leaf = _plain(key).rpartition(".")
            with align_module_device(module.get_submodule(path), "cpu"):
                weight = getattr(module.get_submodule(path), leaf)
                if not torch.equal(weight, saved.pop(key).to(weight.dtype)):
                    raise self._offloaded()
        return saved

    def _load_weights(self, adapted: Any, saved: dict[str, torch.Tensor], base: set[int]) -> None:
        """Load every saved tensor, and check that each of the adapter's own weights got one."""
        import peft

        for layer in (part for part in adapted.modules() if hasattr(part, "lora_A")):
            # Beside offloaded weights peft makes meta tensors, and loading into those does nothing.
            for matrix in (*layer.lora_A.values(), *layer.lora_B.values()):
                if isinstance(matrix, torch.nn.Module) and matrix.weight.is_meta:
                    matrix.to_empty(device=_compat.execution_device(layer.base_layer))
        if any(value.is_meta and id(value) not in base for value in adapted.parameters()):
            raise self._offloaded()
        expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        report = peft.set_peft_model_state_dict(adapted, saved)
        # With save_embedding_layers, peft writes a module of modules_to_save under a second name.
        if stray := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
            raise ValueError(f"the model has no place for {min(stray)}")
        # Layers may share a weight, which is then saved under just one of its names.
        named, missing = dict(adapted.named_parameters(remove_duplicate=False)), report.missing_keys
        settled = base | {id(named[name]) for name in named.keys() - set(missing)}
        own = {value.data_ptr() for value in expected.values()}
        for name, value in named.items():
            if id(value) not in settled and value.data_ptr() in own:
                raise ValueError(f"it lacks {name}")

    def _shapes(self) -> dict[str, list[int]]:
        """Return the shape of each saved tensor, under the name that it has in the plain model."""
        with (
            checkpoint.explained(self.name),
            safetensors.safe_open(str(self.file(_WEIGHTS)), "pt") as file,
        ):
            return {_plain(key): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118

    def _embedding_rows(self, module: Any) -> int:
        """Count the tokens that the model has with this adapter on it."""
        shapes, paths = self._shapes(), {part: path for path, part in module.named_modules()}
        ends = module.get_input_embeddings(), module.get_output_embeddings()
        saved = [shapes.get(f"{paths[end]}.weight") for end in ends]
        rows = next((shape[0] for shape in saved if shape), len(ends[0].weight))
        tied = getattr(module.config, "tie_word_embeddings", False)
        if rows != len(ends[0].weight) and not (tied or all(saved)):
            raise InputError(
                f"{self.name} changes the vocabulary, and holds only one of the embeddings and the "
                "output head. Save it with both in modules_to_save."
            )
        return rows

    def _is_untrained_lora(self) -> bool:
        """Tell whether this is a plain LoRA adapter whose second matrices are still all zero."""
        saved = safetensors.torch.load_file(str(self.file(_WEIGHTS)))
        return not any(value.any() for key, value in saved.items() if "lora_A" not in key)

    def _offloaded(self) -> InputError:
        return InputError(
            f"{self.name} cannot go on offloaded weights. Merge it into the model with peft's "
            "merge_and_unload, or raise `max_memory=`."
        )

    @contextmanager
    def _explained(self, problem: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each of peft's many kinds fails in its own way.
            if out_of_memory(error):
                remedy = 'Use `quantize="nf4"`, or a smaller `dtype=`.'
            reason = checkpoint.first_line(error)
            if "meta tensor" in reason or "register_meta" in reason:
                raise self._offloaded() from error
            raise InputError(f"The adapter {self.name} {problem} ({reason}). {remedy}") from error


def _last_name(source: str) -> str:
    in_cache = re.search(r"models--[^/]+?--([^/]+)/snapshots/", source)
    return (in_cache[1] if in_cache else Path(source).name).lower()


def _plain(key: str) -> str:
    """Return the name that a saved tensor has in the model without the adapter."""
    return key.removeprefix(_PREFIX).replace(".token_adapter", "").replace(".base_layer", "")


def _is_plain_lora(config: Any) -> bool:
    lora = config.peft_type == "LORA"
    return lora and not config.use_dora and config.init_lora_weights in _PLAIN_STARTS


def check_kind(config: Any, name: str) -> None:
    """Refuse a kind of adapter that would not do here what it does under peft."""
    kind = config.peft_type.value
    if config.is_prompt_learning:
        raise InputError(f"{name} adds tokens to the prompt. Give a LoRA adapter, or its like.")
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"{name} is an activated LoRA, which acts only from its invocation tokens on. sbtrace "
            "cannot apply it. Give an adapter that was trained without alora_invocation_tokens."
        )
    if kind in _WRAPPING:
        raise InputError(
            f"{name} is of the kind {kind}, which acts outside the model's own layers. "
            "Give a LoRA adapter, or its like."
        )
    if getattr(config, "layer_replication", None):
        raise InputError(
            f"{name} changes the number of layers. Merge it into the model with peft's "
            "merge_and_unload, and give the merged model."
        )


def no_effect(name: str) -> InputError:
    return InputError(
        f"The adapter {name} changes none of the model's outputs. Check that it was trained, and "
        "saved after training. To run the plain model, leave the adapter out."
    )


@torch.no_grad()
def outputs_of(module: Any) -> list[torch.Tensor]:
    """Return what a model makes of a fixed input, to tell whether something has changed it.

    That is its logits on a few tokens, and a summary of every token's embedding, since an adapter
    may change only a few of those.
    """
    embeddings = module.get_input_embeddings()
    weight = next(embeddings.parameters())
    size = module.config.get_text_config().vocab_size
    every = torch.arange(size, device="cpu" if weight.is_meta else weight.device)
    ids = every[torch.linspace(0, size // 2, 16).long()]
    logits = module(input_ids=ids[None], use_cache=False, return_dict=True).logits
    sums = [embeddings(part[None])[0].float().sum(-1) for part in every.split(16_384)]
    return [logits.float().cpu(), torch.cat(sums).cpu()]


def same_outputs(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Tell whether two results of `outputs_of` differ by no more than float32's rounding."""
    return all(
        a.shape == b.shape and bool((a - b).abs().max() <= 1e-5 * a.abs().max())
        for a, b in zip(first, second, strict=True)
    )
