"""Gather the requests of concurrent tasks into batches, and run those off the event loop."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")
R = TypeVar("R")

LARGEST_BATCH = 64
_GATHERING = 0.05  # Seconds. Samples that were generated together arrive within this time.

# All scorers take turns on one thread, since they may share a model and its tokenizer.
_thread = ThreadPoolExecutor(1, thread_name_prefix="sbtrace")
# Each event loop has a limiter of its own, so that waiting takes none of Inspect's threads.
_waiters: RunVar[anyio.CapacityLimiter] = RunVar("sbtrace_waiters")


class Batcher(Generic[T, R]):
    """Turns a function of many requests into a coroutine of one. It serves any event loop.

    Args:
        run: Returns a result for each request, or in its place the exception to raise for it.
    """

    def __init__(self, run: Callable[[list[T]], Sequence[R | Exception]]) -> None:
        self._run = run
        self._pending: deque[tuple[T, Future[R]]] = deque()

    async def __call__(self, request: T) -> R:
        if (limiter := _waiters.get(None)) is None:
            _waiters.set(limiter := anyio.CapacityLimiter(LARGEST_BATCH))
        future: Future[R] = Future()
        self._pending.append((request, future))
        try:
            _thread.submit(self._run_batch)
            return await anyio.to_thread.run_sync(
                future.result, abandon_on_cancel=True, limiter=limiter
            )
        finally:
            future.cancel()  # A cancelled task's request is dropped, unless it is under way.

    def _run_batch(self) -> None:
        if 0 < len(self._pending) < LARGEST_BATCH:
            time.sleep(_GATHERING)
        batch: list[tuple[T, Future[R]]] = []
        while self._pending and len(batch) < LARGEST_BATCH:
            request, future = self._pending.popleft()
            if future.set_running_or_notify_cancel():
                batch.append((request, future))
        if not batch:
            return
        try:
            results = self._run([request for request, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        except BaseException as error:  # Nobody may be left waiting.
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
