"""Every use that sbtrace makes of another library's private names.

These can change in any release of that library, so each has a test of its own in
`tests/sbtrace/test_compat.py`, which names the one to mend.
"""

from typing import Any

import torch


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


def avoid_packed_cpu_format(module: Any, *, training: bool) -> None:
    """Stop bitsandbytes from repacking 4-bit layers for the CPU where that would fail.

    Its packed format has no backward pass, and takes only layers of round sizes.
    """
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and (
            training or layer.out_features % 32 or layer.in_features % 64
        ):
            layer.support_avx512bf16_for_cpu = False


def remote_environment(net: Any) -> dict[str, Any]:
    """Return what nnsight sends to a server beside a job, such as the adapter's name."""
    return net._remoteable_get_env()


def trust_hub_name(name: str) -> None:
    """Keep nnsight from asking the Hub how a model's name is spelled."""
    from nnsight.modeling import huggingface

    huggingface._ID_CACHE.setdefault(name, name)
