"""Loading a model's weights into nnsight: plain, quantized or sharded, with any adapter."""

import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nnsight
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from sbtrace import checkpoint, placement
from store import InputError

if TYPE_CHECKING:
    from sbtrace.model import Model

log = logging.getLogger("sbtrace")


class _Net(nnsight.TransformersModel):
    @property
    def device(self) -> torch.device:
        """Where nnsight puts the inputs. Offloaded weights say "meta", which would empty them."""
        device = super().device
        return torch.device("cpu") if device.type == "meta" else device


def traced(model: "Model") -> Any:
    module = plain(model)
    net = wrapped(module, model)
    if model.adapter:
        with checkpoint.explained(model.adapter):
            try:
                net.load_adapter(model.adapter)
            except RuntimeError as error:
                raise InputError(
                    f"The adapter {model.adapter} does not fit {model.source}. "
                    "Give the --model that it was trained on."
                ) from error
    module.requires_grad_(False).eval()
    return net


def wrapped(module: Any, model: "Model") -> Any:
    if next(iter(getattr(module, "hf_device_map", {}).values()), None) == "disk":
        # The pipeline takes the map's first entry for the inputs' device.
        module.hf_device_map = {"inputs": "cpu", **module.hf_device_map}
    # Without a device map of its own, the pipeline would move it to the first GPU.
    place = {} if hasattr(module, "hf_device_map") else {"device": module.device}
    return _Net(module, task="text-generation", tokenizer=model.tokenizer, **place)


def plain(model: "Model", *, training: bool = False) -> Any:
    """The transformers model, without its adapter."""
    options, extras = model.options, {}
    placement.check_fit(model.source, model.skeleton, model.dtype, options)
    if options.quantize:
        extras["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=options.quantize == "int8",
            load_in_4bit=options.quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=getattr(torch, model.dtype),
        )
        # It would otherwise say at every matrix product that it computes in float16.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    scratch = None
    if options.sharded:
        # Beside the Hub's cache, since the system's temporary folder is often memory itself.
        Path(constants.HF_HOME).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="sbtrace-offload-", dir=constants.HF_HOME)
        limits = placement.memory_limits(options.max_memory)
        extras |= {"max_memory": limits, "offload_folder": scratch.name}
    with checkpoint.explained(model.source):
        module, report = AutoModelForCausalLM.from_pretrained(
            model.source,
            revision=model.revision,
            dtype=model.dtype,
            device_map=options.device_map or ("auto" if options.sharded else options.device),
            attn_implementation=model.attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **extras,
        )
    if report["missing_keys"]:
        raise InputError(
            f"{model.source} lacks weights such as {min(report['missing_keys'])}, which would "
            "be filled at random. Give a whole causal language model."
        )
    for part in (m for m in module.modules() if hasattr(m, "support_avx512bf16_for_cpu")):
        # bitsandbytes's packed CPU format has no backward pass, and takes only round sizes.
        if training or part.out_features % 32 or part.in_features % 64:
            part.support_avx512bf16_for_cpu = False
    if scratch:
        module._offload_folder = scratch  # It is removed when the model goes.
        places = Counter(getattr(module, "hf_device_map", {"": module.device}).values())
        log.info("Parts of the model: %s.", ", ".join(f"{n} on {at}" for at, n in places.items()))
    return module.requires_grad_(False)
