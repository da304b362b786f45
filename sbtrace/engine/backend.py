"""Hold a model's weights and run jobs on them, on this machine or on an NDIF server."""

from abc import ABC, abstractmethod
from collections.abc import MutableMapping, Sequence
from functools import cached_property
from typing import Any

import torch

from sbtrace.engine import remote, trace
from sbtrace.engine.job_types import Job, Pass, ReadJob
from sbtrace.loading import in_memory, weights
from sbtrace.loading.placement import release_memory
from sbtrace.loading.spec import ModelSpec


class Backend(ABC):
    """Runs the jobs of one model. It loads `net` when that is first needed, unless given one."""

    def __init__(self, spec: ModelSpec, net: Any = None) -> None:
        self.spec, self._net = spec, net
        # What `sbtrace.engine.checks` has found out about this model so far.
        self.tree_limit: float | None = None  # the longest prompt that may share a prefix
        self.starts: dict[int, bool] = {}  # whether a pass may start from a layer's output
        self.ablates = False  # whether full ablation has been seen to work

    @property
    def net(self) -> Any:
        """The nnsight model."""
        if self._net is None:
            self._net = self._load()
        return self._net

    @property
    def loaded(self) -> bool:
        return self._net is not None

    def unload(self) -> None:
        self._net = None
        release_memory()

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The name of the dtype in which the model computes."""

    @abstractmethod
    def run(self, jobs: Sequence[Job], notes: MutableMapping[str, str]) -> list[Any]:
        """Return each job's result. `notes` keeps what is needed to pick up an interrupted job."""

    @abstractmethod
    def _load(self) -> Any: ...


class LocalBackend(Backend):
    @property
    def dtype(self) -> str:
        return str(self.spec.options.dtype)

    def run(self, jobs: Sequence[Job], notes: MutableMapping[str, str]) -> list[Any]:
        # A caller's autocast would compute in another dtype than the one that is recorded.
        kind = torch.device(self.spec.options.device).type
        with torch.no_grad(), torch.autocast(kind, enabled=False):
            return trace.run(self.net, self.spec.anatomy, jobs)

    def _load(self) -> Any:
        return weights.load_net(self.spec)


class InMemoryBackend(LocalBackend):
    def _load(self) -> Any:
        return in_memory.load_net(self.spec)


class NdifBackend(Backend):
    @cached_property
    def dtype(self) -> str:
        """A server chooses its own dtype, so it is asked, by reading one token."""
        one_token: Pass = {
            "ids": torch.ones(1, 1, dtype=torch.long),
            "answers": torch.zeros(0, dtype=torch.long),
            "runs": [[]],
            "layers": [0],
            "tokens": torch.tensor([0]),
            "offsets": torch.tensor([0]),
        }
        job: ReadJob = {"kind": "read", "first": one_token, "options": torch.zeros(0), "groups": []}
        return self.run([job], {})[0]["dtype"]

    def run(self, jobs: Sequence[Job], notes: MutableMapping[str, str]) -> list[Any]:
        return remote.run(self.spec, self.net, jobs, notes)

    def _load(self) -> Any:
        return remote.weightless_net(self.spec)


def backend_for(spec: ModelSpec) -> Backend:
    return NdifBackend(spec) if spec.options.remote else LocalBackend(spec)
