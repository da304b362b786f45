"""Put a trainable LoRA adapter on a model, estimate its memory, and save it as peft would.

peft's own layers compute in float32, and keep a float32 copy of every input for the backward pass.
These keep only their weights in float32. They are hooks, so they also go on top of another adapter.
"""

from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from sbtrace.loading.spec import ModelSpec, first_trained
from store.disk.folder import write_whole

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")  # in the order written
_GAIN = 2  # peft's lora_alpha, divided by the rank


def _matrices(model: ModelSpec, first: int) -> dict[str, torch.nn.Linear | Conv1D]:
    """Return the linear layers of the model's skeleton by their paths, from a block up."""
    found: dict[str, torch.nn.Linear | Conv1D] = {}
    for layer in range(first, model.depth):
        block = f"{model.anatomy['blocks']}.{layer}"
        for path, part in model.skeleton.get_submodule(block).named_modules(prefix=block):
            if isinstance(part, torch.nn.Linear | Conv1D) and "lora_" not in path:
                found[path] = part
    return found


class Lora:
    """The two small matrices of each linear layer in the upper blocks of `module`."""

    def __init__(self, module: Any, model: ModelSpec, rank: int) -> None:
        self.model, self.rank = model, rank
        self.layers = _matrices(model, first_trained(model))
        self.parameters: dict[str, torch.Tensor] = {}
        for path, plain in self.layers.items():
            layer = module.get_submodule(path)
            device = next(layer.parameters()).device
            if isinstance(plain, Conv1D):
                inputs, outputs = plain.nx, plain.nf
            else:
                inputs, outputs = plain.in_features, plain.out_features
            down, up = (
                torch.zeros(shape, device=device, requires_grad=True)
                for shape in ((rank, inputs), (outputs, rank))
            )
            for letter, matrix in (("A", down), ("B", up)):
                self.parameters[f"base_model.model.{path}.lora_{letter}.default.weight"] = matrix
            layer.register_forward_hook(partial(_adapted, down, up))

    def reset(self, seed: int) -> None:
        """Start again from an adapter that changes nothing."""
        generator = torch.Generator().manual_seed(seed)
        for name, matrix in self.parameters.items():
            bound = matrix.shape[1] ** -0.5 if ".lora_A." in name else 0.0
            matrix.data.copy_(
                torch.empty(matrix.shape).uniform_(-bound, bound, generator=generator)
            )

    def save(self, folder: Path) -> None:
        """Write the adapter's two files, which peft and `sbtrace.load` read."""
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=self.model.source,
            r=self.rank,
            lora_alpha=_GAIN * self.rank,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in self.layers.values()),
            inference_mode=True,
        )
        # peft would make these a set, whose order varies by process and would change the digest.
        config.target_modules = list(self.layers)
        config.save_pretrained(str(folder))
        tensors = {n.replace(".default.", "."): m.detach() for n, m in self.parameters.items()}
        content = safetensors.torch.save(tensors, {"format": "pt"})
        write_whole(folder / ADAPTER_FILES[-1], content)


def _adapted(
    down: torch.Tensor, up: torch.Tensor, _layer: Any, inputs: tuple[Any, ...], output: torch.Tensor
) -> torch.Tensor:
    dtype = output.dtype
    narrow = inputs[0].flatten(0, -2).to(output) @ down.to(dtype).T
    return torch.addmm(output.flatten(0, -2), narrow, (_GAIN * up).to(dtype).T).view_as(output)


def kept_bytes(model: ModelSpec, tokens: int, *, checkpointed: bool) -> int:
    """Return the bytes that a row of `tokens` tokens keeps, a little high.

    With gradient checkpointing, each block keeps only its input, and one at a time is run again.
    """
    config, size, inner = model.config, model.value_bytes, model.inner_width
    # The MLP keeps four inner values. Up to four norms keep two each in float32, and attention
    # keeps its input and output, its queries, and copies of the keys and values for each tile.
    block = tokens * (4 * size * inner + (32 + 8 * size) * model.width)
    block += tokens**2 * size * model.width // 96
    if model.attention == "eager":  # It keeps the scores before and after the softmax.
        block += tokens**2 * getattr(config, "num_attention_heads", 1) * (4 + 2 * size)
    trained = model.depth - first_trained(model)
    return 2 * block + trained * tokens * size * model.width if checkpointed else trained * block
