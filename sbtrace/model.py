"""The public model: a description of a checkpoint, joined to the backend that runs it."""

import os
from collections.abc import MutableMapping, Sequence
from functools import cached_property, lru_cache
from importlib.metadata import version
from typing import Any

from sbtrace.engine.backend import Backend, backend_for
from sbtrace.engine.job_types import Job
from sbtrace.loading import checkpoint
from sbtrace.loading.placement import Options
from sbtrace.loading.spec import ModelSpec
from store import InputError
from store.disk.folder import Address


class Model(ModelSpec):
    """A causal language model. Make one with `sbtrace.load`.

    Its `source`, `revision`, `tokenizer`, `depth` and `width` are known at once. Its weights are
    read at the first forward pass.
    """

    def __repr__(self) -> str:
        return f"Model({self.source!r}, device={self.options.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a cluster's worker the way to load the model, which it then does once."""
        return _on_worker, (self.source, self.options, self.revision, self.adapter_identity)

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

    def run(self, jobs: Sequence[Job], notes: MutableMapping[str, str]) -> list[Any]:
        """Run batches that are already tokenised and packed. Most callers want `sbtrace.capture`.

        Args:
            jobs: One job for each batch.
            notes: Where the id of a remote job is kept, so that a later call can pick it up.

        Returns:
            The result of each job, in order.

        Raises:
            InputError: The weights cannot be loaded, or the server refuses the jobs.
        """
        return self.backend.run(jobs, notes)

    def unload(self) -> None:
        """Free the weights. They are read again if they are needed."""
        self.backend.unload()


def load(
    name: Address,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    device_map: str | None = None,
    max_memory: str | None = None,
    adapter: Address | None = None,
    revision: str | None = None,
    remote: bool = False,
    deadline: float = 3600.0,
) -> Model:
    """Find a model, and read its config and tokenizer. The weights are read when first needed.

    Args:
        name: A short name such as "gemma-2-9b", a Hub id, or a folder.
        dtype: "float32", "bfloat16" or "float16". By default bfloat16 where the checkpoint and
            the hardware suit it, and otherwise float32.
        quantize: "nf4" or "int8", to hold the blocks' weights in 4 or 8 bits.
        device_map: "cpu", "mps", "cuda" or "cuda:N" for one device, or "auto" to share the model
            over the GPUs, the CPU and the disk. By default the best device of this machine.
        max_memory: How much of the model each device may hold, such as "0=20GiB,cpu=40GiB".
        adapter: The folder or Hub id of a PEFT adapter to put on the model.
        revision: A branch, tag or commit on the Hub.
        remote: Whether to run on an NDIF server. No weights are then downloaded.
        deadline: How many seconds to wait for each remote job.

    Returns:
        The model, ready for `sbtrace.capture`, `sbtrace.sweep` or `sbtrace.lock`.

    Raises:
        InputError: The model or the adapter cannot be found or read, or the options conflict.
    """
    source = checkpoint.resolve(os.fspath(name))
    dtype = str(dtype).removeprefix("torch.") if dtype else None
    adapter = checkpoint.resolve(os.fspath(adapter)) if adapter else None
    options = Options(dtype, quantize, device_map, max_memory, adapter, revision, remote, deadline)
    return Model.find(source, options)


def as_model(model: Model | Address) -> Model:
    """Return the model itself, or load the one that is named with the default options."""
    return model if isinstance(model, Model) else load(model)


@lru_cache(maxsize=1)
def _on_worker(source: str, options: Options, revision: str, adapter_identity: str) -> Model:
    model = Model.find(checkpoint.resolve(source), options)
    if (model.revision, model.adapter_identity) != (revision, adapter_identity):
        raise InputError(f"A worker has another copy of {source}. Give every worker the same one.")
    return model
