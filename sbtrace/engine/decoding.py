"""Generate many replies at once on this machine, starting a new one wherever one has ended.

All the passes run in one trace. The device is waited for only every few tokens, and a reply's
activations are summed as they are made.

transformers' continuous batching does the like, but it runs the model in a thread of its own,
where no trace can edit it, and what it samples for a prompt depends on the other prompts.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from sbtrace.engine import memory, trace
from sbtrace.engine.backend import LocalBackend
from sbtrace.engine.batching import Query, arrange_queries, batch_edits, first_pass
from sbtrace.engine.graphs import Step, StepGraph
from sbtrace.engine.job_types import Edits, Pass, PassResult
from sbtrace.engine.patterns import SLOT_GROWTH, DecodeStep, Prefill, Slots
from sbtrace.loading.spec import ModelSpec

Passes = Generator[Pass, PassResult, None]

MOST_SLOTS = 256
# How many tokens are written before the CPU looks at them. On the CPU itself, looking is free.
STRIDE = {"cpu": 1, "other": 16}


@dataclass
class Generation:
    """One reply.

    Attributes:
        tokens: With the stop token that ended it, if one did. -1 stands for logits that were NaN.
        mean: The (layer, dim) mean over its tokens, where that was taken while it was written. A
            stop token counts only if it is the whole reply.
        last: Likewise, the last of those tokens.
    """

    tokens: list[int] = field(default_factory=list)
    mean: np.ndarray | None = None
    last: np.ndarray | None = None


def groups(queries: Sequence[Query], steps: int) -> Iterator[list[int]]:
    """Group the queries by length, since every slot is as long as the longest."""
    left = sorted(range(len(queries)), key=lambda i: len(queries[i].ids))
    while left:
        longest = len(queries[left[-1]].ids) + steps
        alike = [i for i in left if 2 * (len(queries[i].ids) + steps) >= longest]
        left = left[: -len(alike)]
        yield sorted(alike, key=lambda i: queries[i].ids)  # Neighbours then share prefixes.


def slots_for(spec: ModelSpec, queries: Sequence[Query], steps: int, budget: int) -> int:
    """Return how many of these replies fit in the cache at once."""
    longest = max(len(query.ids) for query in queries) + steps
    fitting = memory.fitting_replies(spec, longest + -longest % SLOT_GROWTH, budget)
    return max(1, min(fitting, MOST_SLOTS, len(queries)))


class Decoder:
    """Generates the replies to some queries of similar length. Call `run` once.

    Attributes:
        replies: For each query, its reply.
        computed: How many tokens have gone through the model.
    """

    def __init__(
        self,
        backend: LocalBackend,
        queries: Sequence[Query],
        *,
        steps: int,
        edits: Edits,
        layers: list[int],
        budget: int,
        graphs: bool = False,
    ) -> None:
        self.backend, self.queries, self.steps = backend, queries, steps
        self.edits, self.layers, self.budget = edits, layers, budget
        self.replies, self.computed = [Generation() for _ in queries], 0
        self.slots = Slots(slots_for(backend.spec, queries, steps, budget))
        self.device = backend.net.device
        self._graph = StepGraph(self.device) if graphs else None
        self._stops = torch.tensor(backend.spec.stops, dtype=torch.long, device=self.device)
        self._waiting = deque(range(len(queries)))
        self._active: list[int] = []  # the query in each slot; the slots in use come first
        self._fed = [0] * len(queries)  # how many of a reply's tokens the model has read
        self._draws: dict[int, np.ndarray] = {}
        self._choose = partial(trace.choose, top=queries[0].top)
        shape = (self.slots.count, len(layers), backend.spec.width)
        self._sums, self._last = torch.zeros(2, *shape, device=self.device)

    def run(self, with_kernels: Callable[[Pass], Pass] = lambda job: job) -> list[Generation]:
        """Generate the replies. `with_kernels` may swap in other kernels to read the prompts."""
        self._with_kernels = with_kernels
        self.backend.follow(self._passes())
        return self.replies

    def _passes(self) -> Passes:
        while self._waiting or self._active:
            # Starting replies takes a pass of its own, so it waits until several can start.
            free = self.slots.count - len(self._active)
            if self._waiting and free >= min(len(self._waiting), -(-self.slots.count // 8)):
                yield from self._start(min(free, len(self._waiting)))
            else:
                yield from self._advance()
            self._retire()

    def _start(self, count: int) -> Passes:
        """Read some waiting prompts into free slots, and choose the first token of each reply."""
        chosen = [self._waiting.popleft() for _ in range(count)]
        prompts = {i: self.queries[i] for i in chosen}
        for batch in arrange_queries(self.backend, prompts, self.budget, float("inf")):
            members, first = batch.members, len(self._active)
            self._active += members
            self._draws |= {i: self.queries[i].draws(self.steps + 1) for i in members}
            self._sums[first : len(self._active)] = 0
            ends = [path[-1] for path in batch.paths]
            edits = batch_edits(self.edits, batch, self.queries)
            job = self._with_kernels(first_pass(self.backend, batch, ends, edits))
            job["pattern"] = Prefill(job["pattern"], self.slots, first, batch.paths, self.device)
            temperatures, draws = self._sampling_inputs(members, 1)
            result = yield job
            self._append(members, self._choose(result["logits"][0], temperatures, draws[:, 0]))
            self.computed += batch.ids.size

    def _advance(self) -> Passes:
        """Add a few tokens to every reply under way. Nothing in the loop waits for the device."""
        active, rows = self._active, len(self._active)
        stride = STRIDE.get(self.device.type, STRIDE["other"])
        stride = min(stride, *(self._to_feed(i) for i in active))
        places = [len(self.queries[i].ids) + self._fed[i] for i in active]
        positions = torch.tensor(places, device=self.device)
        token = torch.tensor([self.replies[i].tokens[-1] for i in active], device=self.device)
        temperatures, draws = self._sampling_inputs(active, stride)
        every = torch.arange(rows, device=self.device)
        going = torch.ones(rows, dtype=torch.bool, device=self.device)
        edits: Edits = [
            {**edit, "vector": edit["vector"].to(self.device)} if "vector" in edit else edit
            for edit in self.edits
            if edit.get("in_replies", True)
        ]
        written = []
        for step in range(stride):
            job: Pass = {
                "ids": token.clamp(min=0)[:, None],
                "positions": positions + step,
                "answers": every,
                "each": every,
                "layers": self.layers,
                "runs": [edits],
                "by_inputs": self.backend.findings.by_inputs,
            }
            result = yield from self._step(job, max(places) + step + 1)
            if self.layers:
                self._accumulate(trace.by_layer(result["each"]).to(self.device), going)
            going = going & ~self._ends(token)
            token = self._choose(result["logits"][0], temperatures, draws[:, step]).to(self.device)
            going = going & ~self._ends(token)
            written.append(token)
        for i in active:
            self._fed[i] += stride
        self._append(active, torch.stack(written, dim=1))
        self.computed += rows * stride

    def _step(self, job: Pass, length: int) -> Step:
        """Run one token of each reply, of which the longest then has `length`."""
        if self._graph:
            length += -length % SLOT_GROWTH  # One graph then serves many steps.
        job["pattern"] = DecodeStep(self.slots, job["positions"], length)
        if not self._graph:
            return (yield job)
        shape = len(job["ids"]), length, max(length, self.slots.length)
        return (yield from self._graph.run(job, shape))

    def _ends(self, token: torch.Tensor) -> torch.Tensor:
        return (token[:, None] == self._stops).any(dim=1) | (token < 0)

    def _accumulate(self, values: torch.Tensor, going: torch.Tensor) -> None:
        """Take the (slot, layer, dim) activations of the replies that have not ended."""
        rows, going = len(values), going[:, None, None]
        self._sums[:rows] += torch.where(going, values, 0)
        self._last[:rows] = torch.where(going, values, self._last[:rows])

    def _sampling_inputs(
        self, members: list[int], count: int
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Return the temperatures, unless all are 0, and the draws of the next `count` tokens."""
        temperatures = [self.queries[i].temperature for i in members]
        draws = np.stack([self._draws[i][len(self.replies[i].tokens) :][:count] for i in members])
        sampled = torch.tensor(temperatures, device=self.device) if any(temperatures) else None
        return sampled, torch.as_tensor(draws, device=self.device)

    def _append(self, members: list[int], tokens: torch.Tensor) -> None:
        for i, row in zip(members, tokens.reshape(len(members), -1).tolist(), strict=True):
            reply = self.replies[i].tokens
            for token in row:
                if len(reply) < self.steps and not self._stopped(reply):
                    reply.append(token)

    def _stopped(self, reply: list[int]) -> bool:
        return bool(reply) and (reply[-1] < 0 or reply[-1] in self.backend.spec.stops)

    def _has_stop_text(self, i: int) -> bool:
        texts, tokens = self.queries[i].stop_texts, self.replies[i].tokens
        written = self.backend.spec.tokenizer.decode(tokens) if texts else ""
        return any(text in written for text in texts)

    def _reads(self, i: int) -> bool:
        return bool(self.layers) and self.queries[i].reads_reply

    def _to_feed(self, i: int) -> int:
        """Return the most tokens of a reply that the model has yet to read."""
        reply = self.replies[i].tokens
        if self._stopped(reply):
            return int(self._reads(i) and self._fed[i] == 0 and reply[-1] >= 0)
        if self._has_stop_text(i):
            return 0
        return self.steps - (not self._reads(i)) - self._fed[i]

    def _retire(self) -> None:
        """Free the slots of the finished replies, moving the last one under way into each."""
        for slot in reversed(range(len(self._active))):
            if self._to_feed(i := self._active[slot]):
                continue
            reply, last = self.replies[i], len(self._active) - 1
            if self._reads(i):
                words = max(1, len(reply.tokens) - self._stopped(reply.tokens))
                reply.mean = (self._sums[slot] / words).cpu().numpy()
                reply.last = self._last[slot].cpu().numpy().copy()
            if slot != last:
                self.slots.move(last, slot)
                self._sums[slot], self._last[slot] = self._sums[last], self._last[last]
                self._active[slot] = self._active[last]
            del self._active[last], self._draws[i]
