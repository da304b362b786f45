"""Run independent pieces of work on Dask workers, or one after another in this process."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from store.errors import InputError

log = logging.getLogger("sbtrace")

T = TypeVar("T")

_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def connected(scheduler: Any) -> Iterator[None]:
    """Make `map_calls` use this Dask client or scheduler's address, or with None this process."""
    client = _connect(scheduler) if isinstance(scheduler, str) else scheduler
    token = _client.set(client)
    try:
        if client is not None and not client.nthreads():
            address = client.scheduler.address
            log.warning(
                "The scheduler at %s has no workers yet, so this waits for one. Start one with: "
                "dask worker %s",
                *(address, address),
            )
        yield
    finally:
        _client.reset(token)
        if client is not scheduler:
            client.close()


def map_calls(
    function: Callable[..., T], calls: Iterable[tuple[Any, ...]], *, threads: int = 0
) -> Iterator[T]:
    """Yield each call's result, in order. Only a few run at once, so memory stays flat.

    Dask gives a dead worker's calls to another. Without a cluster, `threads` calls run ahead while
    the caller uses a result.
    """
    client = _client.get()
    if client is None and threads:
        yield from _in_threads(function, calls, threads)
        return
    if client is None:
        yield from (function(*arguments) for arguments in calls)
        return
    from distributed import KilledWorker

    pending: deque[Any] = deque()
    try:
        for arguments in calls:
            # Bound beforehand, so that Dask does not search the arguments for tasks of its own.
            pending.append(client.submit(_BoundCall(function, arguments), pure=False))
            while len(pending) > 2 * max(1, len(client.nthreads())):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KilledWorker as error:
        raise InputError(
            "Several workers died on the same piece of work, most likely out of memory. "
            "Give them more with `dask worker --memory-limit`, and run this again."
        ) from error
    finally:
        client.cancel(list(pending))


def _in_threads(
    function: Callable[..., T], calls: Iterable[tuple[Any, ...]], threads: int
) -> Iterator[T]:
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[T]] = deque()
    try:
        for arguments in calls:
            pending.append(pool.submit(function, *arguments))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _BoundCall:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self) -> Any:
        return self.function(*self.arguments)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('`scheduler=` needs Dask. Run: pip install "dask[distributed]"') from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give "
            "`scheduler=` its address, such as tcp://127.0.0.1:8786."
        ) from error
