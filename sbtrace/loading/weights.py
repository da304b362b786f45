"""Load a model's weights into nnsight: plain, quantized or sharded, and with any adapter."""

import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import nnsight
import torch
from huggingface_hub import constants
from transformers import BitsAndBytesConfig

from sbtrace import _compat
from sbtrace.loading import checkpoint, placement, quantization
from sbtrace.loading.adapters import Adapter, check_kind
from sbtrace.loading.spec import ModelSpec, auto_class
from store import InputError

log = logging.getLogger("sbtrace")


class _Net(nnsight.TransformersModel):
    @property
    def device(self) -> torch.device:
        """Where nnsight puts the inputs. Offloaded weights say "meta", which would empty them."""
        device = super().device
        return torch.device("cpu") if device.type == "meta" else device


def load_net(spec: ModelSpec, *, training: bool = False) -> Any:
    """Load the nnsight model, with its adapter."""
    module = load_module(spec, training=training)
    if spec.adapter:
        adapter = Adapter.of(spec.adapter_identity)
        with checkpoint.explained(spec.source):
            adapter.attach(module, spec.source)
    return as_net(module.requires_grad_(False).eval(), spec)


def as_net(module: Any, spec: ModelSpec) -> Any:
    """Wrap a transformers model in nnsight, leaving its weights where they are."""
    if spec.quantization != "none":
        # It would otherwise say at every matrix product that it computes in float16.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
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
        _compat.import_bitsandbytes()
        extras["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=options.quantize == "int8",
            load_in_4bit=options.quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=getattr(torch, dtype),
        )
    scratch = None
    if options.sharded:
        # Beside the Hub's cache, since the system's temporary folder is often memory itself.
        Path(constants.HF_HOME).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="sbtrace-offload-", dir=constants.HF_HOME)
        limits = placement.with_the_rest(placement.memory_limits(options.max_memory))
        extras |= {"max_memory": limits, "offload_folder": scratch.name}
    with checkpoint.explained(spec.source):
        module, report = auto_class(spec.skeleton.config).from_pretrained(
            spec.source,
            revision=spec.revision,
            dtype=dtype,
            device_map=options.device_map or ("auto" if options.sharded else options.device),
            attn_implementation=spec.attention_to_load,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU it would download code from the Hub, and run it.
            output_loading_info=True,
            **extras,
        )
    if report["missing_keys"]:
        raise InputError(
            f"{spec.source} lacks weights such as {min(report['missing_keys'])}, which would "
            "be filled at random. Give a whole causal language model."
        )
    # transformers itself puts on an adapter that lies beside the weights.
    for config in getattr(module, "peft_config", {}).values():
        check_kind(config, f"The adapter in {spec.source}")
        if spec.adapter:
            raise holds_an_adapter(spec)
    quantization.verify(spec.source, module, dtype, spec.quantization)
    _compat.avoid_packed_cpu_format(module, training=training)
    if scratch:
        module.sbtrace_offload_folder = scratch  # It is removed when the model goes.
        places = Counter(getattr(module, "hf_device_map", {"": module.device}).values())
        log.info("Parts of the model: %s.", ", ".join(f"{n} on {at}" for at, n in places.items()))
    return module.requires_grad_(False)


def holds_an_adapter(spec: ModelSpec) -> InputError:
    return InputError(
        f"{spec.source} holds an adapter, which would act as well as the other one. "
        "Move its adapter_config.json and adapter_model.safetensors to their own folder."
    )
