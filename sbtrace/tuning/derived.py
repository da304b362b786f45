"""Make models that differ from a loaded one by an adapter or by noise, without loading it again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sbtrace import _compat
from sbtrace.engine.backend import Backend, LocalBackend
from sbtrace.loading import weights
from sbtrace.loading.adapters import Adapter
from sbtrace.loading.spec import ModelSpec
from sbtrace.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class DerivedModel(Model):
    """A model whose weights are made from those of `base`, when they are first needed.

    Attributes:
        make: Returns the nnsight model.
        changed: What was done to the weights, beyond any adapter. It is part of a cube's identity.
    """

    base: Model
    make: Callable[[], Any]
    changed: str
    shares_weights = property(lambda self: self.base.shares_weights)

    @classmethod
    def of(cls, base: Model, make: Callable[[], Any], changed: str = "") -> "DerivedModel":
        described = {field.name: getattr(base, field.name) for field in fields(ModelSpec)}
        return cls(**described, base=base, make=make, changed=changed)

    @cached_property
    def backend(self) -> Backend:
        backend = _DerivedBackend(self)
        backend.findings.tree_support = self.base.backend.findings.tree_support
        return backend

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"weights": self.changed} if self.changed else {})

    def _generation_settings(self) -> Any:
        return self.base._generation_settings()


class _DerivedBackend(LocalBackend):
    spec: DerivedModel

    def _load(self) -> Any:
        return self.spec.make()


def with_adapter(base: Model, folder: Path) -> Model:
    """Return a plain model with a saved LoRA adapter on it, as `load` with `adapter=` would."""
    options = replace(base.options, adapter=str(folder.resolve()))
    adapter = Adapter.find(str(options.adapter), base.source, options)

    def make() -> Any:
        module = _compat.sharing_copy(_compat.module_of(base.net))
        adapter.attach(module, base.source)
        return weights.as_net(module, base)

    return replace(DerivedModel.of(base, make), options=options, adapter_identity=adapter.identity)


@contextmanager
def with_noise(model: Model, scale: float, seed: int) -> Iterator[Model]:
    """Add Gaussian noise to each matrix of the blocks, at `scale` times its standard deviation.

    The true weights wait in the CPU's memory, and are copied back at the end. Both changes are made
    in place, since other models share these tensors and would keep a second set on the GPU. A model
    that its user holds, or that a worker's threads share, gets a copy even so.
    """
    with ExitStack() as undo:

        def make() -> Any:
            module, seeds = _compat.module_of(model.net), torch.Generator().manual_seed(seed)
            for name, weight in module.get_submodule(model.anatomy["blocks"]).named_parameters():
                if weight.ndim < 2 or "lora_" in name:  # Experts are one tensor of three axes.
                    continue
                values, device = weight.data, weight.device
                own_seed = int(torch.randint(2**31, (), generator=seeds))
                generator = torch.Generator(device).manual_seed(own_seed)
                noise = torch.randn(values.shape, generator=generator, device=device)
                if model.shares_weights:
                    undo.callback(setattr, weight, "data", values)
                    weight.data = values = values.clone()
                else:
                    undo.callback(values.copy_, values.to("cpu", copy=True))
                values.copy_(noise.mul_(scale * values.std().item()).add_(values))
            return model.net

        yield DerivedModel.of(model, make, f"noise(scale={scale}, seed={seed})")
