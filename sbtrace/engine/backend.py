"""Hold a model's weights and run jobs on them, on this machine or on an NDIF server."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, MutableMapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from accelerate.utils import send_to_device
from torch.nn.attention import SDPBackend, sdpa_kernel

from sbtrace import _compat
from sbtrace.engine import remote, trace
from sbtrace.engine.job_types import Job, Pass, PassResult, ReadJob
from sbtrace.loading import in_memory, weights
from sbtrace.loading.placement import release_memory
from sbtrace.loading.spec import ModelSpec

T = TypeVar("T")

# All of torch's attention kernels but cuDNN's. Hopper GPUs would choose that one for a mask, and
# it has given NaN gradients (pytorch#196678) and wrong batched generation (pytorch#193893).
_KERNELS = [
    *(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION),
    *(SDPBackend.OVERRIDEABLE, SDPBackend.MATH),
]

# Where attention's and the MLP's writes are reached: at their own modules' outputs, or as the
# changes in the stream between the inputs that read it.
Route = Literal["outputs", "inputs"]


class TreeSupport(NamedTuple):
    limit: float  # the longest prompt that may go in a prefix tree, or 0 if none may
    patterns: bool  # whether attention takes a `Pattern` in place of a mask


@dataclass
class Findings:
    """What is known of a model from trying it.

    Each field is set by the function of the same name in `sbtrace.engine.checks`, and is None until
    a run has needed it.
    """

    tree_support: TreeSupport | None = None
    has_slots: bool | None = None
    replays: bool | None = None
    pads_left: bool | None = None
    compiles: bool | None = None
    branch_route: Route | None = None
    ablation_route: Route | None = None
    can_start_from: dict[int, bool] = field(default_factory=dict)  # for each layer that was tried

    @property
    def patterns(self) -> bool:
        return self.tree_support is not None and self.tree_support.patterns

    @property
    def by_inputs(self) -> bool:
        """Once either check needs the inputs, every pass goes by them."""
        return "inputs" in (self.branch_route, self.ablation_route)


class Backend(ABC):
    """Runs the jobs of one model. It loads `net` when that is first needed, unless given one."""

    def __init__(self, spec: ModelSpec, net: Any = None) -> None:
        self.spec, self._net = spec, net
        self.findings = Findings()
        # By the kind of work and its usual budget of tokens, the budget that memory allowed.
        self.lowered_budgets: dict[tuple[str, int], int] = {}

    @property
    def net(self) -> Any:
        """The nnsight model."""
        if self._net is None:
            self._net = self._load()
        return self._net

    @property
    def loaded(self) -> bool:
        return self._net is not None

    @cached_property
    def compiled_blocks(self) -> list[Any]:
        """A compiled copy of each block, or none if the weights are quantized or sharded.

        The copies share the weights, and lack nnsight's instrumentation, which would be compiled
        too. Nothing is compiled until they are called.
        """
        if self.spec.quantization != "none" or self.spec.options.sharded:
            return []
        blocks = _compat.module_of(self.net.get(self.spec.anatomy["blocks"]))
        return [_compat.compiled(block, dynamic=True) for block in _compat.sharing_copy(blocks)]

    def unload(self) -> None:
        if self.loaded:
            self._net = None
            self.findings.compiles = None
            self.lowered_budgets.clear()
            vars(self).pop("compiled_blocks", None)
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
    def __init__(self, spec: ModelSpec, net: Any = None) -> None:
        super().__init__(spec, net)
        self._busy = threading.Lock()  # A model runs one trace at a time.

    @property
    def dtype(self) -> str:
        return str(self.spec.options.dtype)

    def run(self, jobs: Sequence[Job], notes: MutableMapping[str, str]) -> list[Any]:
        with self._computing(), torch.no_grad():
            return trace.run(self.net, self.spec.anatomy, [self._placed(job) for job in jobs])

    def forward(self, job: Pass) -> PassResult:
        """Run one pass that gradients can flow back through."""
        with self._computing():
            return trace.forward(self.net, self.spec.anatomy, job)

    def backward(self, loss: torch.Tensor) -> None:
        """Compute gradients. A block that is run again for them gets the kernels that it had."""
        with self._computing():
            loss.backward()

    def follow(self, passes: Generator[Pass, PassResult, None]) -> None:
        """Run pass after pass in a single trace. The generator is sent the result of each."""
        net, anatomy = self.net, self.spec.anatomy
        due: list[torch.Tensor] = []

        def run_due(**_first: Any) -> None:
            while due:
                _compat.module_of(net)(input_ids=due.pop().to(net.device), use_cache=False)

        # Inference mode saves time on every small operation.
        with self._computing(), torch.inference_mode(), closing(passes):
            job = next(passes)
            # The trace's body and the model take turns, so a pass is due before the last one ends.
            with net.trace(input_ids=job["ids"][:1, :1], fn=run_due) as tracer:
                for _ in tracer.iter[:]:
                    due.append(job["ids"])
                    try:
                        job = passes.send(trace.follow(net, anatomy, self._placed(job)))
                    except StopIteration:
                        break

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # A caller's autocast would compute in another dtype than the one that is recorded.
        kind = torch.device(self.spec.options.device).type
        with self._busy, torch.autocast(kind, enabled=False), sdpa_kernel(_KERNELS):
            yield

    def _placed(self, job: T) -> T:
        """Move a job's tensors to the device now. A copy from the CPU in mid-pass waits for it."""
        device = self.net.device
        if device.type == "cpu" or (isinstance(job, dict) and job.get("kind") == "generate"):
            return job
        return send_to_device(job, device, skip_keys=["network", "function"])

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
