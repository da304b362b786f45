"""Run a model on the weights that Inspect's `hf/` provider has loaded, where they are its own."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sbtrace.engine.backend import Backend, LocalBackend
from sbtrace.loading import checkpoint, in_memory, quantization
from sbtrace.loading.placement import Placement
from sbtrace.model import Model

# The provider hands any argument that it does not know to `from_pretrained`, where it could change
# the weights or the config. These change neither, or are checked below.
_HARMLESS = {
    *("device", "dtype", "torch_dtype", "model_path", "revision", "attn_implementation"),
    *("tokenizer", "tokenizer_path", "tokenizer_call_args", "chat_template", "use_chat_template"),
    *("batch_size", "do_sample", "enable_thinking", "generation_config", "hidden_states"),
    *("local_files_only", "trust_remote_code"),
}
_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, eq=False, repr=False)
class SharingModel(Model):
    """A model that was found by its name, and whose weights another module holds.

    It has its own tokenizer and its own copy of the module tree, so the provider can go on
    generating in its thread, with its own attention kernel and without nnsight's hooks.
    """

    holder: Any

    @cached_property
    def backend(self) -> Backend:
        return LocalBackend(self, in_memory.load_net(self, self.holder))


def holder_of(evaluated: Any) -> Any:
    """Return the transformers model behind one of Inspect's models, or None if there is none."""
    return getattr(evaluated.api, "model", None) if str(evaluated).startswith("hf/") else None


def shared(model: Model, asked: Placement, evaluated: Any) -> SharingModel | None:
    """Return the model on the provider's weights, or None if they may differ from its own.

    A dtype or a device that the user did not ask for becomes the provider's.
    """
    holder, arguments = holder_of(evaluated), evaluated.model_args
    if holder is None or asked.quantize or asked.adapter or asked.sharded:
        return None
    name = str(arguments.get("model_path") or evaluated.api.model_name)
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    if arguments.keys() - _HARMLESS or source != model.source:
        return None
    if _commit(model, asked, arguments.get("revision")) != model.revision:
        return None
    if _outline(holder) != _outline(model.skeleton):  # It is quantized, or has an adapter.
        return None
    if any(parameter.is_meta for parameter in holder.parameters()):  # It is offloaded.
        return None
    dtype, device = quantization.dtype_of(holder), holder.device
    devices = (None, str(device), device.type)
    if dtype not in _DTYPES or asked.dtype not in (None, dtype) or asked.device_map not in devices:
        return None
    place = str(device) if device.type == "cuda" else device.type
    described = {field.name: getattr(model, field.name) for field in fields(model)}
    described["options"] = replace(model.options, dtype=dtype, device_map=place)
    return SharingModel(**described, holder=holder)


def _commit(model: Model, asked: Placement, revision: str | None) -> str:
    if revision == asked.revision or model.revision.startswith("sha256:"):  # A folder has one only.
        return model.revision
    return checkpoint.revision_of(model.source, revision)


def _outline(module: Any) -> list[tuple[str, type]]:
    return [(name, type(part)) for name, part in module.named_modules()]
