"""Replay a step of generation as a CUDA graph.

A step starts over a thousand small kernels, and a fast GPU runs them sooner than Python can start
them. A graph starts them all at once. It holds the addresses of the tensors that it was captured
with, and runs no Python, so it serves only steps that differ in nothing but tokens and positions.
"""

import warnings
from collections.abc import Generator, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import torch

from sbtrace.engine.job_types import Pass, PassResult

Step = Generator[Pass, PassResult, PassResult]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    job: Pass
    result: PassResult


class StepGraph:
    """Runs the first step of a shape as usual, captures the second, and replays it from then on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._shape: Hashable = None
        self._captured: _Captured | None = None

    def run(self, job: Pass, shape: Hashable) -> Step:
        """Return a step's result, which the next step overwrites."""
        if shape != self._shape:
            self._shape, self._captured = shape, None
            return (yield job)  # Whatever must outlast a step, such as the cache, is made here.
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            with _capturing(graph, self.device):
                result = yield job
            self._captured = _Captured(graph, job, result)
        else:
            self._captured.job["ids"].copy_(job["ids"])
            self._captured.job["positions"].copy_(job["positions"])
        self._captured.graph.replay()
        return self._captured.result


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        # torch makes tensors here that a user's own graph, outside inference mode, would write to.
        with torch.inference_mode(False):
            stack.enter_context(torch.cuda.graph(graph, None, _stream(device), "thread_local"))
        # Waiting for the GPU would break the capture, and with it torch's random numbers.
        stack.callback(_on_waiting, torch.cuda.get_sync_debug_mode())
        _on_waiting("error")
        yield


def _on_waiting(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch says that it may miss some waits.
        torch.cuda.set_sync_debug_mode(mode)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for each GPU, since cuBLAS keeps memory for every stream that it meets."""
    return torch.cuda.Stream(device)
