"""Predict the dtype and quantization that a checkpoint will have once loaded, and verify them.

Both are part of a cube's identity, which is settled before any weights are read.
"""

import copy
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from sbtrace import _compat
from store import InputError


def stored_settings(config: Any) -> dict[str, Any]:
    """Return how a checkpoint was quantized before it was published. It is empty if it was not."""
    found = getattr(config, "quantization_config", None)
    return dict(found or getattr(config.get_text_config(), "quantization_config", None) or {})


def stored_quantization(config: Any) -> str | None:
    """Name the method by which a checkpoint was quantized, in the words that cubes store."""
    found = stored_settings(config)
    method = found.get("quant_method", "unknown")
    return f"as stored ({getattr(method, 'value', method)})" if found else None


def predict(source: str, config: Any, dtype: str, device: str) -> tuple[str, str]:
    """Return the dtype and the quantization with which a quantized checkpoint will load here.

    transformers changes the dtype for some methods. It also unpacks the weights of others, such as
    FP8 and MXFP4, on a machine that has no kernels for them.
    """
    settings, label = copy.deepcopy(stored_settings(config)), str(stored_quantization(config))
    # It would load the packed numbers of a method that it does not know as if they were weights.
    if not AutoHfQuantizer.supports_quant_method(settings):
        raise InputError(
            f"{source} is quantized by a method that transformers does not know "
            f'({settings["quant_method"]}). Give the unquantized model, with `quantize="nf4"`.'
        )
    _compat.import_bitsandbytes()
    try:
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, RuntimeError):
        # A finished cube needs neither the library nor the GPU. Loading will say what is missing.
        return dtype, label
    unpacked = getattr(quantizer.quantization_config, "dequantize", False)
    return _name(quantizer.update_dtype(getattr(torch, dtype))), "none" if unpacked else label


def dtype_of(module: Any) -> str:
    """Return the dtype in which a loaded model computes. Norms and routers may keep float32."""
    return _name(next(module.get_input_embeddings().parameters()).dtype)


def quantization_of(module: Any) -> str:
    """Return how a loaded model's weights are held, such as "nf4", "int8" or "none"."""
    for parameter in module.parameters():
        if type(parameter).__name__ == "Params4bit":
            return parameter.quant_type
        if type(parameter).__name__ == "Int8Params":
            return "int8"
    settings = stored_settings(module.config)
    if settings.get("dequantize") or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "none"
    return stored_quantization(module.config) or "none"


def verify(source: str, module: Any, dtype: str, quantization: str) -> None:
    """Refuse a model that did not load with the dtype and quantization that cubes will record."""
    found = quantization_of(module)
    as_stored = quantization.startswith("as stored") and found != "none"
    if dtype_of(module) != dtype:
        raise InputError(
            f"{source} loaded in {dtype_of(module)}, where {dtype} was expected. "
            f'Give `dtype="{dtype_of(module)}"`.'
        )
    if found != quantization and not as_stored:
        raise InputError(
            f"{source} loaded with quantization {found}, where {quantization} was expected. Give "
            "the unquantized model without `quantize=`, and run on workers like this machine."
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
