"""Load a model's weights into nnsight: plain, quantized or sharded, and with any adapter."""

import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import nnsight
import safetensors.torch
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from sbtrace import _compat
from sbtrace.loading import attention, checkpoint, placement
from sbtrace.loading.spec import ModelSpec
from store import InputError

log = logging.getLogger("sbtrace")


class _Net(nnsight.TransformersModel):
    @property
    def device(self) -> torch.device:
        """Where nnsight puts the inputs. Offloaded weights say "meta", which would empty them."""
        device = super().device
        return torch.device("cpu") if device.type == "meta" else device


def load_net(spec: ModelSpec) -> Any:
    """Load the nnsight model, with its adapter."""
    module = load_module(spec)
    if spec.adapter:
        with checkpoint.explained(spec.adapter):
            _attach(module, spec.adapter, spec.source)
    return as_net(module.requires_grad_(False).eval(), spec)


def _attach(module: Any, adapter: str, source: str) -> None:
    """Put a PEFT adapter on in place, and make sure that every one of its weights arrived."""
    import peft.functional

    misfit = InputError(f"The adapter {adapter} does not fit {source}. Give its own --model.")
    config = peft.PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:
        raise InputError(f"{adapter} adds tokens to the prompt. Give a LoRA adapter, or its like.")
    base = {id(parameter) for parameter in module.parameters()}
    peft.inject_adapter_in_model(config, module)
    peft.functional.cast_adapter_dtype(module, "default")
    for layer in (part for part in module.modules() if hasattr(part, "lora_A")):
        # Beside offloaded weights peft makes meta tensors, and loading into those does nothing.
        for matrix in (*layer.lora_A.values(), *layer.lora_B.values()):
            if matrix.weight.is_meta:
                matrix.to_empty(device=_compat.execution_device(layer.base_layer))
    added = {name: p for name, p in module.named_parameters() if id(p) not in base}
    if any(parameter.is_meta for parameter in added.values()):
        raise InputError(f"{adapter} cannot go on offloaded weights. Use --quantize nf4 instead.")
    saved = safetensors.torch.load_file(
        checkpoint.adapter_file(adapter, "adapter_model.safetensors") or ""
    )
    try:
        report = peft.set_peft_model_state_dict(
            module, {key.removeprefix("base_model.model."): value for key, value in saved.items()}
        )
    except RuntimeError as error:
        raise misfit from error
    if report.unexpected_keys or added.keys() & set(report.missing_keys):
        raise misfit


def as_net(module: Any, spec: ModelSpec) -> Any:
    """Wrap a transformers model in nnsight, leaving its weights where they are."""
    if next(iter(getattr(module, "hf_device_map", {}).values()), None) == "disk":
        # The pipeline takes the map's first entry for the inputs' device.
        module.hf_device_map = {"inputs": "cpu", **module.hf_device_map}
    # Without a device map of its own, the pipeline would move it to the first GPU.
    place = {} if hasattr(module, "hf_device_map") else {"device": module.device}
    return _Net(module, task="text-generation", tokenizer=spec.tokenizer, **place)


def load_module(spec: ModelSpec, *, training: bool = False) -> Any:
    """Load the transformers model, without its adapter."""
    options, dtype, extras = spec.options, str(spec.options.dtype), {}
    placement.check_fit(spec.source, spec.skeleton, dtype, options)
    if options.quantize:
        extras["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=options.quantize == "int8",
            load_in_4bit=options.quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=getattr(torch, dtype),
        )
        # It would otherwise say at every matrix product that it computes in float16.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    scratch = None
    if options.sharded:
        # Beside the Hub's cache, since the system's temporary folder is often memory itself.
        Path(constants.HF_HOME).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="sbtrace-offload-", dir=constants.HF_HOME)
        limits = placement.with_the_rest(placement.memory_limits(options.max_memory))
        extras |= {"max_memory": limits, "offload_folder": scratch.name}
    with checkpoint.explained(spec.source):
        module, report = AutoModelForCausalLM.from_pretrained(
            spec.source,
            revision=spec.revision,
            dtype=dtype,
            device_map=options.device_map or ("auto" if options.sharded else options.device),
            attn_implementation=attention.NAME if spec.tiled else spec.attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **extras,
        )
    if report["missing_keys"]:
        raise InputError(
            f"{spec.source} lacks weights such as {min(report['missing_keys'])}, which would "
            "be filled at random. Give a whole causal language model."
        )
    if training and any(parameter.is_meta for parameter in module.parameters()):
        raise InputError("An offloaded model cannot be trained. Use --quantize nf4 instead.")
    _compat.avoid_packed_cpu_format(module, training=training)
    if scratch:
        module.sbtrace_offload_folder = scratch  # It is removed when the model goes.
        places = Counter(getattr(module, "hf_device_map", {"": module.device}).values())
        log.info("Parts of the model: %s.", ", ".join(f"{n} on {at}" for at, n in places.items()))
    return module.requires_grad_(False)
