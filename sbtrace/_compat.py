"""Every use that sbtrace makes of another library's private names.

These can change in any release of that library, so each has a test of its own in
`tests/sbtrace/test_compat.py`, which names the one to fix.
"""

import copy
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig


def attention_kernel(module: Any) -> str:
    """Return the name of the attention implementation that a transformers model uses."""
    return module.config._attn_implementation


def takes_attention_kernels(module: Any) -> bool:
    """Return whether a transformers model calls attention through the shared interface."""
    return module._supports_attention_backend


def execution_device(layer: Any) -> Any:
    """Return the device on which accelerate runs a layer whose weights are offloaded."""
    return layer._hf_hook.execution_device


def cpu_has_bfloat16() -> bool:
    """Return whether this CPU has instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def compiled(function: Any, **options: Any) -> Any:
    """Compile a function, allowing for more kinds of input than torch's usual eight.

    A function that is called from a block with dynamic shapes would inherit that setting, and
    FlexAttention cannot be compiled with a symbol for its cap or its block size.
    """
    settings = {"recompile_limit": 64, "specialize_float": True, "assume_static_by_default": True}
    dynamo: Any = torch._dynamo
    patched = dynamo.config.patch(settings)
    made: Any = torch.compile(function, **options)
    return patched(made.__call__)


def import_bitsandbytes() -> None:
    """Import bitsandbytes before another library does, without letting it reach the Hub.

    On a CPU with bfloat16 it would download a kernel through `kernels`, and run it. Told that there
    is none, it uses its own.
    """
    if "bitsandbytes" in sys.modules:
        return
    real, no_kernel = sys.modules.get("kernels"), SimpleNamespace(gemm_4bit_forward=None)
    stand_in: Any = SimpleNamespace(get_kernel=lambda *_, **__: no_kernel)
    sys.modules["kernels"] = stand_in
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": real} if real else {})


def avoid_packed_cpu_format(module: Any, *, training: bool) -> None:
    """Stop bitsandbytes from repacking 4-bit layers for the CPU where that would fail.

    Its packed format has no backward pass, and takes only layers of round sizes.
    """
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and (
            training or layer.out_features % 32 or layer.in_features % 64
        ):
            layer.support_avx512bf16_for_cpu = False


def module_of(envoy: Any) -> Any:
    """Return the torch module that an nnsight model wraps."""
    return envoy._module


def has_edits(envoy: Any) -> bool:
    """Return whether an nnsight model applies edits to every trace."""
    return bool(envoy._edits)


def is_hooked(module: Any) -> bool:
    """Return whether a module has a forward hook, or a forward that is not its class's own."""
    state = vars(module).get("__nnsight__")  # nnsight wraps whichever forward it found.
    patched = state.original is not type(module).forward if state else "forward" in vars(module)
    patched |= bool(state) and getattr(module.forward, "state", None) is not state
    return bool(patched or module._forward_hooks or module._forward_pre_hooks)


def sharing_copy(module: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy a module tree and its configs, sharing the memory of its tensors.

    The copy needs no gradients. It has no hooks, no patched forwards and nothing of nnsight's or
    of torch.compile's. `copies` holds what has been copied so far, so that tied parts stay tied.
    """
    copies = {} if copies is None else copies
    if module is None or id(module) in copies:
        return copies.get(id(module))
    new = copies[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            vars(new)[name] = copy.deepcopy(value, copies)
        elif name not in ("forward", "_old_forward", "__nnsight__", "_compiled_call_impl"):
            # An int8 layer keeps what it has worked out in its `state`.
            mutable = isinstance(value, dict | list | set) or name == "state"
            vars(new)[name] = copy.copy(value) if mutable else value
    vars(new).update({name: v for name, v in vars(torch.nn.Module()).items() if "hook" in name})
    for name, child in module._modules.items():
        new._modules[name] = sharing_copy(child, copies)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            new._parameters[name] = copies.setdefault(id(parameter), _sharing_parameter(parameter))
    if "_hf_hook" in vars(new):  # It moves the inputs to the right GPU, and is bound to a forward.
        from accelerate.hooks import add_hook_to_module

        hook = vars(new).pop("_hf_hook")
        add_hook_to_module(new, copy.copy(hook))
    return new


def _sharing_parameter(parameter: Any) -> Any:
    if not type(parameter).__module__.startswith("bitsandbytes"):
        return torch.nn.Parameter(parameter.detach(), requires_grad=False)
    new = torch.Tensor._make_subclass(type(parameter), parameter.data, False)
    vars(new).update(vars(parameter))
    if hasattr(new, "quant_state"):  # On a CPU, the first pass rewrites it.
        new.quant_state = copy.copy(new.quant_state)
    return new


def remote_environment(net: Any) -> dict[str, Any]:
    """Return what nnsight sends to a server beside a job, such as the adapter's name."""
    return net._remoteable_get_env()


def trust_hub_name(name: str) -> None:
    """Keep nnsight from asking the Hub how a model's name is spelled."""
    from nnsight.modeling import huggingface

    huggingface._ID_CACHE.setdefault(name, name)
