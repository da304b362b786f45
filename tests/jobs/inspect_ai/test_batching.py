"""Concurrent requests run together, off the event loop."""

import threading

import anyio
import pytest

from jobs.inspect_ai.batching import LARGEST_BATCH, Batcher


async def gathered(batcher, requests):
    results = {}

    async def ask(request):
        try:
            results[request] = await batcher(request)
        except ValueError as error:
            results[request] = str(error)

    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            for request in requests:
                tasks.start_soon(ask, request)
    return results


def test_each_request_gets_its_own_result_in_any_event_loop():
    sizes = []

    def run(numbers):
        sizes.append(len(numbers))
        return [ValueError("unlucky") if number == 13 else -number for number in numbers]

    batcher, expected = Batcher(run), {n: -n for n in range(150)} | {13: "unlucky"}
    for _ in range(2):
        assert anyio.run(gathered, batcher, range(150)) == expected
    assert max(sizes) <= LARGEST_BATCH
    assert len(sizes) < 15


def test_a_batch_that_fails_leaves_nobody_waiting():
    def run(numbers):
        if 0 in numbers:
            raise ValueError("broken")
        return numbers

    batcher = Batcher(run)
    assert anyio.run(gathered, batcher, [0]) == {0: "broken"}
    assert anyio.run(gathered, batcher, [1]) == {1: 1}


@pytest.mark.parametrize("cancelled", ["running", "waiting"])
def test_the_loop_runs_during_a_batch_and_a_task_can_be_cancelled_at_once(cancelled):
    started, release, seen = threading.Event(), threading.Event(), []

    def run(names):
        started.set()
        assert release.wait(20), "Only the event loop can end this batch."
        seen.extend(names)
        return names

    async def main():
        batcher, results = Batcher(run), []
        scopes = {name: anyio.CancelScope() for name in ("running", "waiting", "last")}

        async def ask(name):
            with scopes[name]:
                results.append(await batcher(name))
            if name == cancelled:
                release.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, "running")
            await anyio.to_thread.run_sync(started.wait)
            tasks.start_soon(ask, "waiting")
            tasks.start_soon(ask, "last")
            await anyio.wait_all_tasks_blocked()
            scopes[cancelled].cancel()
        return results

    assert set(anyio.run(main)) == {"running", "waiting", "last"} - {cancelled}
    assert ("waiting" in seen) == (cancelled != "waiting")
