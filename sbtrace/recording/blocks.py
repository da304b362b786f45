"""Fill the missing blocks of a store, in this process or on a cluster's workers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from sbtrace.engine import compiling
from sbtrace.engine.batching import default_budget
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.recording.plan import Plan
from store import InputError
from store.cluster import connected, map_calls
from store.disk import ledger
from store.disk.encoding import Layout
from store.disk.folder import Address, Folder
from store.disk.writer import MemoryWriter, Writer, writing

log = logging.getLogger("sbtrace")

Compute = Callable[[Plan, Forward], dict[str, np.ndarray]]

# Threads share a model and its tokenizer. They take turns, except while one waits for the device.
_turn = threading.Lock()


@dataclass
class Work:
    """What one call computed, leaving out the blocks that it found finished."""

    prompts_computed: int = 0
    tokens_computed: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Where and how a recipe is carried out. None of it changes a value by more than rounding.

    Attributes:
        out: Where the store is written. With None it is held in memory.
        overwrite: Whether to replace a store that is already there, instead of resuming it.
        batch_tokens: The most tokens in one forward pass.
        scheduler: A Dask client, or a scheduler's address.
        progress: Whether to show a progress bar.
        quiet: Whether to leave the run undescribed, because it is one of many.
    """

    out: Address | None = None
    overwrite: bool = False
    batch_tokens: int | None = None
    scheduler: Any = None
    progress: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise InputError(f"--batch-tokens must be at least 1, and it is {self.batch_tokens}.")

    @contextmanager
    def writer(
        self, model: Model, layout: Layout, settings: dict[str, Any], size: int
    ) -> Iterator[Writer | MemoryWriter]:
        """Connect to any cluster, and open the store. `size` is the whole store's, in bytes."""
        if self.scheduler is not None and model.options.remote:
            raise InputError("--scheduler and --remote are two places to run. Choose one.")
        # A store keeps the sizes with which it was begun, though they depend on the device.
        begun = {} if self.out is None or self.overwrite else ledger.read_manifest(Folder(self.out))
        layout = replace(layout, block=begun.get("settings", {}).get("block_size", layout.block))
        batch_tokens = self.batch_tokens or begun.get("environment", {}).get("batch_tokens")
        with connected(self.scheduler):
            (environment,) = map_calls(_environment, [(model, batch_tokens)])
            layout.skeleton.attrs.update(environment)
            with writing(
                self.out,
                layout,
                settings=settings,
                environment=environment,
                size=size,
                overwrite=self.overwrite,
            ) as writer:
                if (done := layout.blocks - len(writer.missing)) and not self.quiet:
                    log.info("%d of %d blocks are already there.", done, layout.blocks)
                yield writer

    def fill(self, writer: Writer | MemoryWriter, plan: Plan, compute: Compute, title: str) -> Work:
        """Compute and write each block that the store lacks."""
        layout, here = writer.layout, self.scheduler is None
        if writer.missing and here:
            plan.model.net  # noqa: B018 (load the weights before the bar starts its clock)
        start = time.perf_counter()
        expected = {key: layout.skeleton.attrs[key] for key in ("device", "versions")}
        replies = int(plan.generated.sum()) * (1 + plan.decoding.samples)
        tokens = int(plan.lengths.sum()) + replies * plan.decoding.max_new_tokens
        block = partial(
            _block,
            compute,
            expected=expected,
            notes=writer.notes if here else {},
            batch_tokens=layout.skeleton.attrs["batch_tokens"],
            compile=compiling.is_wanted(plan.model, tokens),
        )
        calls = ((plan.part(layout.rows(i)),) for i in writer.missing)
        results = track(
            map_calls(block, calls, threads=2 if _overlaps(plan) else 0),
            title,
            total=len(writer.missing),
            console=Console(stderr=True),
            disable=not (self.progress and writer.missing),
        )
        work = Work()
        for number, (values, computed) in enumerate(results):
            index = writer.missing[number]
            writer.write(index, values)
            work.prompts_computed += len(plan.lengths[layout.rows(index)])
            work.tokens_computed += computed
            work.seconds = time.perf_counter() - start
        return work


def _environment(model: Model, batch_tokens: int | None) -> dict[str, Any]:
    return {**model.environment, "batch_tokens": batch_tokens or default_budget(model)}


def _overlaps(plan: Plan) -> bool:
    """Tell whether the CPU prepares and writes blocks while the device computes another.

    Replies take so long to write that it would gain little, and an interrupt would wait for them.
    """
    return plan.model.options.device.startswith("cuda") and not plan.writes_replies


def _block(
    compute: Compute,
    plan: Plan,
    *,
    expected: dict[str, Any],
    notes: MutableMapping[str, str],
    batch_tokens: int,
    compile: bool,
) -> tuple[dict[str, np.ndarray], int]:
    if plan.model.environment != expected:
        raise InputError(
            f"One worker has {plan.model.environment} and another {expected}, so their blocks "
            "would differ. Give every worker the same hardware and libraries."
        )
    with _turn:
        forward = Forward(
            plan.model.backend, batch_tokens, notes, compile=compile, waiting=_yielded
        )
        return compute(plan, forward), forward.tokens_computed


@contextmanager
def _yielded() -> Iterator[None]:
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()
