"""The public model: a description of a checkpoint, joined to the backend that runs it."""

import os
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache
from importlib import metadata
from typing import Any

from sbtrace.engine.backend import Backend, InMemoryBackend, backend_for
from sbtrace.loading import checkpoint, in_memory, quantization
from sbtrace.loading.placement import Placement
from sbtrace.loading.spec import ModelSpec
from sbtrace.options import Loading
from store import InputError
from store.disk.folder import Address
from store.options import takes

version = cache(metadata.version)  # Each call would otherwise parse the library's whole README.


class Model(ModelSpec):
    """A causal language model. Make one with `sbtrace.load`.

    Its `source`, `revision`, `tokenizer`, `depth` and `width` are known at once. Its weights are
    read at the first forward pass.
    """

    # Whether its tensors also serve others, so that they must not be changed even for a while.
    shares_weights = property(lambda self: False)

    def __repr__(self) -> str:
        return f"Model({self.source!r}, device={self.options.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a cluster the way to find the model, and none of its contents."""
        return _SentModel, (self.source, self.revision, self.options, self.adapter_identity)

    @cached_property
    def backend(self) -> Backend:
        """The holder of the weights, on this machine or on an NDIF server."""
        return backend_for(self)

    @property
    def net(self) -> Any:
        """The nnsight model. Asking for it loads the weights."""
        return self.backend.net

    @property
    def dtype(self) -> str:
        """The dtype in which the model computes, such as "bfloat16"."""
        return self.backend.dtype

    @property
    def settings(self) -> dict[str, Any]:
        """Everything about the model that changes a value. It is part of a cube's identity."""
        return {
            "model": self.source,
            "revision": self.revision,
            "adapter": self.adapter_identity,
            "dtype": self.dtype,
            "quantization": self.quantization,
            "attention": self.attention,
            "n_layers": self.depth,
        }

    @property
    def environment(self) -> dict[str, Any]:
        """The kind of device and the library versions, which should change only the rounding."""
        libraries = ("sbtrace", "nnsight", "transformers", "torch")
        device = self.options.device.partition(":")[0]
        return {"device": device, "versions": {name: version(name) for name in libraries}}

    def unload(self) -> None:
        """Free the weights. They are read again if they are needed."""
        self.backend.unload()


class _SentModel(Model):
    """A model as a cluster receives it.

    The scheduler unpickles it too, so making one reads nothing. A worker finds the model when it
    first runs a block, and keeps it for the later ones.
    """

    def __init__(
        self, source: str, revision: str, options: Placement, adapter_identity: str
    ) -> None:
        vars(self).update(
            source=source, revision=revision, options=options, adapter_identity=adapter_identity
        )

    def _found(self) -> Model:
        return _on_worker(self.source, self.options, self.revision, self.adapter_identity)

    shares_weights = property(lambda self: True)  # with the worker's other threads
    tokenizer = property(lambda self: self._found().tokenizer)
    skeleton = property(lambda self: self._found().skeleton)

    @cached_property
    def backend(self) -> Backend:
        return self._found().backend


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryModel(Model):
    """A model that its user holds, as it was at one moment. `as_model` looks at it again.

    Attributes:
        given: The user's model and tokenizer, as `sbtrace.load` got them.
    """

    given: tuple[Any, Any]
    shares_weights = property(lambda self: True)

    @classmethod
    def of(cls, module: Any, tokenizer: Any, asked: Placement) -> "InMemoryModel":
        spec = in_memory.describe(module, tokenizer, asked)
        described = {field.name: getattr(spec, field.name) for field in fields(spec)}
        return cls(**described, given=(module, tokenizer))

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask would bury an error that was raised here, and passes on one from a worker.
        return _UnsentModel, ()

    @cached_property
    def backend(self) -> Backend:
        return InMemoryBackend(self)

    @cached_property
    def quantization(self) -> str:
        return quantization.quantization_of(self.skeleton)

    @property
    def lacks_its_password(self) -> bool:
        return in_memory.has_a_locks_shape(self)

    def _generation_settings(self) -> Any:
        return getattr(self.skeleton, "generation_config", self.config)


class _UnsentModel:
    """What a cluster receives in place of a model that exists only in its user's process."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            "A model that is in memory cannot be sent to other processes, as `scheduler=` would "
            f"need. {in_memory.SAVE_IT}"
        )


@takes(Loading)
def load(name: Address | Any, *, tokenizer: Any = None, **keywords: Any) -> Model:
    """Find a model, and read its config and tokenizer. The weights are read when first needed.

    A model that is already in memory is used as it is, and is never changed. Each later call that
    runs it hashes its weights again, so cubes from before and after a change are never mixed.

    Args:
        name: A short name such as "gemma-2-9b", a Hub id or a folder; or a transformers, PEFT or
            nnsight model, to which only `tokenizer` and `compile` apply.
        tokenizer: The tokenizer of a model that is in memory. An nnsight model brings its own.

    Returns:
        The model, ready for `sbtrace.capture`, `sbtrace.sweep` or `sbtrace.lock`.

    Raises:
        InputError: The model or the adapter cannot be found or read, or the options conflict.
    """
    dtype, adapter = keywords.pop("dtype", None), keywords.pop("adapter", None)
    options = Placement(
        dtype=str(dtype).removeprefix("torch.") if dtype else None,
        adapter=checkpoint.resolve(os.fspath(adapter)) if adapter else None,
        **keywords,
    )
    if not isinstance(name, str | os.PathLike):
        return InMemoryModel.of(name, tokenizer, options)
    if tokenizer is not None:
        raise InputError(
            f"`tokenizer=` is for a model that is in memory, and {name} brings its own. Drop it."
        )
    return Model.find(checkpoint.resolve(os.fspath(name)), options)


def load_like(model: Model, *, adapter: Any) -> Model:
    """Find the same base as a model's, with the same options but for its adapter."""
    return load(model.source, **model.options.as_keywords(adapter=adapter))


def as_model(model: Model | Address) -> Model:
    """Return the model as it is now, or load a named one with the default options."""
    if isinstance(model, InMemoryModel):
        return InMemoryModel.of(*model.given, Placement(compile=model.options.compile))
    return model if isinstance(model, Model) else load(model)


@lru_cache(maxsize=1)
def _on_worker(source: str, options: Placement, revision: str, adapter_identity: str) -> Model:
    model = Model.find(checkpoint.resolve(source), options)
    if (model.revision, model.adapter_identity) != (revision, adapter_identity):
        raise InputError(f"A worker has another copy of {source}. Give every worker the same one.")
    return model
