"""Filling a store's missing blocks, here or on a cluster's workers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from sbtrace.engine.forward import BATCH_TOKENS, Forward
from sbtrace.model import Model
from sbtrace.recording.plan import Plan
from store import InputError
from store.cluster import connected, map_calls
from store.disk.encoding import Layout
from store.disk.folder import Address
from store.disk.writer import MemoryWriter, Writer, writing

log = logging.getLogger("sbtrace")

Compute = Callable[[Plan, Forward], dict[str, np.ndarray]]

_one_at_a_time = threading.Lock()  # A worker's threads share its model, which runs one trace.


@dataclass
class Run:
    """How and where a command does its blocks, and what it has computed so far."""

    model: Model
    out: Address | None = None
    overwrite: bool = False
    batch_tokens: int | None = None
    scheduler: Any = None
    progress: bool = False
    counts: dict[str, float] = field(
        default_factory=lambda: {"prompts_computed": 0, "tokens_computed": 0, "seconds": 0.0}
    )

    def __post_init__(self) -> None:
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise InputError(f"--batch-tokens must be at least 1, and it is {self.batch_tokens}.")
        if self.scheduler is not None and self.model.options.remote:
            raise InputError("--scheduler and --remote are two places to run. Choose one.")

    @contextmanager
    def writer(
        self, layout: Layout, settings: dict[str, Any], size: int
    ) -> Iterator[Writer | MemoryWriter]:
        with connected(self.scheduler):
            (environment,) = map_calls(_environment, [(self.model, self.batch_tokens)])
            layout.skeleton.attrs.update(environment)
            with writing(
                self.out,
                layout,
                settings=settings,
                environment=environment,
                size=size,
                overwrite=self.overwrite,
            ) as writer:
                if done := layout.blocks - len(writer.missing):
                    log.info("%d of %d blocks are already there.", done, layout.blocks)
                yield writer

    def fill(self, writer: Writer | MemoryWriter, plan: Plan, compute: Compute, title: str) -> None:
        layout, here = writer.layout, self.scheduler is None
        if writer.missing and here:
            self.model.net  # noqa: B018 (load the weights before the bar starts its clock)
        start = time.perf_counter()
        expected = {key: layout.skeleton.attrs[key] for key in ("device", "versions")}
        calls = (
            (
                compute,
                plan.part(layout.rows(i)),
                self.batch_tokens,
                expected,
                writer.notes if here else {},
            )
            for i in writer.missing
        )
        results = track(
            map_calls(_block, calls),
            title,
            total=len(writer.missing),
            console=Console(stderr=True),
            disable=not (self.progress and writer.missing),
        )
        for number, (values, tokens) in enumerate(results):
            index = writer.missing[number]
            writer.write(index, values)
            self.counts["prompts_computed"] += len(plan.lengths[layout.rows(index)])
            self.counts["tokens_computed"] += tokens
            self.counts["seconds"] = time.perf_counter() - start


def _environment(model: Model, batch_tokens: int | None) -> dict[str, Any]:
    return {**model.environment, "batch_tokens": batch_tokens or BATCH_TOKENS}


def _block(
    compute: Compute,
    plan: Plan,
    batch_tokens: int | None,
    expected: dict[str, Any],
    notes: MutableMapping[str, str],
) -> tuple[dict[str, np.ndarray], int]:
    if plan.model.environment != expected:
        raise InputError(
            f"One worker has {plan.model.environment} and another {expected}, so their blocks "
            "would differ. Give every worker the same hardware and libraries."
        )
    with _one_at_a_time:
        forward = Forward(plan.model, batch_tokens, notes)
        return compute(plan, forward), forward.tokens_computed
