"""Put one trainable steering vector on a model. It is added to a block's output at every token."""

from typing import Any

import torch

from sbtrace.loading.spec import ModelSpec


class Vector:
    """An adapter with only as many parameters as the model is wide, so it can be taught little."""

    def __init__(self, module: Any, model: ModelSpec, layer: int) -> None:
        block = module.get_submodule(model.anatomy["blocks"])[layer]
        device = next(block.parameters()).device
        self.parameters = {"vector": torch.zeros(model.width, device=device, requires_grad=True)}
        block.register_forward_hook(self._added)

    def reset(self, seed: int) -> None:
        """Start again from a vector that changes nothing, whatever the seed."""
        self.parameters["vector"].data.zero_()

    def _added(self, _block: Any, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (self._added(_block, _inputs, output[0]), *output[1:])
        return output + self.parameters["vector"].to(output)
