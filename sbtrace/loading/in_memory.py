"""Take a model that is already in memory, without changing it.

sbtrace runs a copy of the model's module tree, which shares its tensors. So evaluation mode,
nnsight's instrumentation and the attention kernel are only ever set on that copy, and there is
nothing to undo after an error.
"""

import copy
import hashlib
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nnsight
import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from sbtrace import _compat
from sbtrace.loading import adapters, checkpoint, quantization, weights
from sbtrace.loading.adapters import outputs_of, same_outputs
from sbtrace.loading.placement import Placement
from sbtrace.loading.spec import ModelSpec, find_anatomy, first_trained, needs_eager_attention
from store import InputError

log = logging.getLogger("sbtrace")

SAVE_IT = "Save the model and its tokenizer with save_pretrained, and load that folder."
# Saving, training and generating set these in a config, and none of them changes a value.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "dtype", "transformers_version", "pad_token_id"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
}


def describe(given: Any, tokenizer: Any, asked: Placement) -> ModelSpec:
    """Describe a transformers, PEFT or nnsight model as it is at this moment."""
    wrapper, original = _unwrapped(given)
    tokenizer = _tokenizer(given, tokenizer)
    name = original.name_or_path or f"{type(original).__name__} in memory"
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    if any(parameter.is_meta for parameter in original.parameters()):
        raise InputError(
            f"Some weights of {source} are offloaded, or were never loaded. Give sbtrace.load its "
            "name or folder, with `max_memory=` if it needs offloading."
        )
    find_anatomy(original, source)
    options = _options(original, asked)
    active = _active_adapters(wrapper, original)
    skeleton = _plain_copy(original)
    with checkpoint.explained(source):
        _check_hooks(wrapper, original, source)
        if active:
            _check_effect(skeleton, active)
        if (kernel := _kernel(original)) != _compat.attention_kernel(original):
            log.info("%s is run with %s attention. Its own setting stays.", source, kernel)
            skeleton.set_attn_implementation(kernel)
        revision = _digest(_plain_copy(original))
    identity = f"{'+'.join(active)}@{revision}" if active else "none"
    return ModelSpec(source, revision, options, identity, tokenizer, skeleton)


def load_net(spec: ModelSpec, holder: Any = None) -> Any:
    """Wrap another copy of the described model in nnsight, or of a `holder` of its weights."""
    module = _plain_copy(spec.skeleton if holder is None else holder)
    if spec.attention_to_load != _compat.attention_kernel(module):
        module.set_attn_implementation(spec.attention_to_load)
    return weights.as_net(module, spec)


def has_a_locks_shape(spec: ModelSpec) -> bool:
    """Tell whether an active adapter lies where `lock` puts one. PEFT keeps nothing else of it."""
    if spec.adapter_identity == "none":
        return False
    blocks = spec.skeleton.get_submodule(spec.anatomy["blocks"])
    counts = [len(_adapter_layers(block)) for block in blocks]
    linear = [
        name
        for name, part in blocks[-1].named_modules()
        if isinstance(part, torch.nn.Linear | Conv1D) and "lora_" not in name
    ]
    first = first_trained(spec)
    return (
        not any(counts[:first]) and all(counts[first:]) and counts[-1] == len(linear) and first > 0
    )


def _unwrapped(given: Any) -> tuple[Any, Any]:
    """Return the outermost torch module, and the transformers model that is in it."""
    wrapper = given
    if isinstance(given, nnsight.intervention.envoy.Envoy):
        if _compat.has_edits(given):
            raise InputError(
                "This nnsight model has edits, which a cube could not record. Call its "
                "clear_edits(), and give sbtrace.capture the edits as `edits=`."
            )
        if not getattr(given, "dispatched", True):
            with checkpoint.explained(given.repo_id):
                given.dispatch()  # nnsight reads the weights when they are first needed.
        wrapper = _compat.module_of(given)
    # Any other wrapper may compute something of its own, which would be left out.
    known = type(wrapper).__module__.startswith(("peft.", "torch."))
    inside = wrapper.modules() if known and isinstance(wrapper, torch.nn.Module) else [wrapper]
    original = next((part for part in inside if isinstance(part, PreTrainedModel)), None)
    if original is None:
        raise InputError(
            f"A {type(wrapper).__name__} is not a model that sbtrace can run. Give a name, a "
            "folder, or a transformers, PEFT or nnsight language model."
        )
    return wrapper, original


def _tokenizer(given: Any, tokenizer: Any) -> Any:
    """Return a copy of the tokenizer, since nnsight and encoding itself change its settings."""
    if tokenizer is None:
        tokenizer = getattr(given, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A multimodal processor holds one.
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            "A model that is in memory needs its transformers tokenizer. Call "
            "sbtrace.load(model, tokenizer=tokenizer), and use the model that it returns."
        )
    return copy.deepcopy(tokenizer)


def _options(module: Any, asked: Placement) -> Placement:
    """Return the options that the model has, and refuse any others that were asked for."""
    dtype, held = quantization.dtype_of(module), quantization.quantization_of(module)
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f"The model is in {dtype}. Convert it to float32, bfloat16 or float16.")
    device = str(module.device) if module.device.type == "cuda" else module.device.type
    quantize = held if held in ("nf4", "int8") else None
    own = Placement(dtype=dtype, quantize=quantize, device_map=device, compile=asked.compile)
    for name in asked.changed():
        if getattr(asked, name) != getattr(own, name):
            raise InputError(
                f"`{name}=` does not apply to a model that is already in memory, which runs as "
                f"it is ({dtype}, on {device}). Drop it, or load the model by its name or folder."
            )
    return own


def _kernel(module: Any) -> str:
    """Choose the attention implementation. Only these two read the mask of a prefix tree."""
    own = _compat.attention_kernel(module)
    return "eager" if own == "eager" or needs_eager_attention(module.config) else "sdpa"


def _plain_copy(module: Any) -> Any:
    plain = _compat.sharing_copy(module).eval()
    for config in (plain.config, plain.config.get_text_config()):
        config.update({"return_dict": True, "output_attentions": False})
    _compat.avoid_packed_cpu_format(plain, training=False)
    return plain


def _adapter_layers(module: Any) -> list[Any]:
    """Return the layers that peft put in the model. Each can be switched on and off."""
    layers = (part for part in module.modules() if not isinstance(part, PreTrainedModel))
    return [part for part in layers if hasattr(part, "enable_adapters")]


def _active_adapters(wrapper: Any, module: Any) -> list[str]:
    """Name the adapters that are switched on, and refuse those that cannot be applied."""
    layers = _adapter_layers(module)
    if any(layer.disable_adapters and getattr(layer, "merged", False) for layer in layers):
        # peft would take it out of the weights at the next pass, and those are shared.
        raise InputError("The adapter is merged and also disabled. Call unmerge_adapter() first.")
    on = [layer for layer in layers if not layer.disable_adapters]
    active = sorted({name for layer in on for name in layer.active_adapters})
    for name, config in getattr(wrapper, "peft_config", {}).items():
        if name in active or config.peft_type != "LORA":
            adapters.check_kind(config, f"The adapter {name!r}")
    return active


def _check_effect(module: Any, active: list[str]) -> None:
    """Refuse adapters without which the model computes the same."""
    without = _plain_copy(module)
    layers = _adapter_layers(without)
    if any(getattr(layer, "merged", False) for layer in layers):
        return
    for layer in layers:
        layer.enable_adapters(False)
    if same_outputs(outputs_of(without), outputs_of(_plain_copy(module))):
        raise adapters.no_effect(" + ".join(map(repr, active)))


def _check_hooks(wrapper: Any, original: Any, source: str) -> None:
    """The copy has no hooks and no patched forwards. Refuse the model if that changes a value."""
    from_peft = (part for part in wrapper.modules() if type(part).__module__.startswith("peft."))
    module = next((part for part in from_peft if original in part.modules()), original)
    if not any(map(_compat.is_hooked, module.modules())):
        return
    with _borrowed(module):
        hooked = outputs_of(module)
    plain = outputs_of(_plain_copy(original))
    # Values that are not finite are no hook's doing if both have them.
    if not same_outputs(*([v.nan_to_num(0, 0, 0) for v in one] for one in (hooked, plain))):
        raise InputError(
            f"A hook or a patched forward changes the outputs of {source}, and a cube could not "
            "record that. Remove it. To steer the model, give sbtrace.capture `edits=`."
        )


@contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """Let the user's own modules run in evaluation mode, on attributes that are then thrown away.

    A patched forward is bound to its module, so it cannot run on a copy. And a pass leaves marks:
    on a CPU it repacks 4-bit weights into a form that cannot be trained through.
    """
    doubles = dict(zip(module.modules(), _compat.sharing_copy(module).modules(), strict=True))
    found = {part: vars(part) for part in doubles}
    try:
        for part, double in doubles.items():
            part.__dict__ = {
                name: copy.copy(value) if isinstance(value, dict) or name == "state" else value
                for name, value in found[part].items()
            }
            part.training = False
            for name, parameter in double.named_parameters(recurse=False):
                part.register_parameter(name, parameter)
        _compat.avoid_packed_cpu_format(module, training=False)
        # A trainer's mixed precision is a patched forward too. It is no part of the model.
        extract_model_from_parallel(module, keep_fp32_wrapper=False)
        yield
    finally:
        for part, attributes in found.items():
            part.__dict__ = attributes


def _digest(module: Any) -> str:
    """Hash every tensor, and the settings that decide what the model does with them."""
    # A state dict has the scales of quantized weights, and lacks some buffers.
    tensors = dict(module.named_buffers()) | module.state_dict()
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(tensors, pool.map(_tensor_digest, tensors.values()), strict=True))
    content = [
        hashes,
        _essential(module.config.to_dict()),
        getattr(getattr(module, "generation_config", None), "eos_token_id", None),
        [(name, type(part).__name__, _numbers(part)) for name, part in module.named_modules()],
        [
            (layer.disable_adapters, layer.active_adapters, getattr(layer, "merged_adapters", []))
            for layer in _adapter_layers(module)
        ],
    ]
    text = json.dumps(content, default=str)
    return f"weights:{hashlib.sha256(text.encode()).hexdigest()[:40]}"


def _tensor_digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(values.data).hexdigest()}"


def _essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return sorted((str(k), _essential(v)) for k, v in config.items() if k not in _INCIDENTAL)


def _numbers(part: Any) -> list[tuple[str, Any]]:
    """Return a module's numeric settings, such as a norm's epsilon or each adapter's scaling."""

    def numeric(value: Any) -> bool:
        values = value.values() if isinstance(value, dict) else [value]
        return bool(values) and all(type(one) in (int, float) for one in values)

    return sorted((k, v) for k, v in vars(part).items() if k[0] != "_" and numeric(v))
