"""The simulated GPUs refuse what real ones do."""

import pytest
import torch
from transformers.utils import is_torch_cuda_available

from tests.simulated_gpus import gpus


def on(device):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: on(0) + on("cpu"),
        lambda: on(0) + on(1),
        lambda: torch.cat([on(0)[1:], on("cpu")]),
        lambda: on(0).numpy(),
        lambda: on("cpu")[on(0).long()],
        lambda: on(0).gather(0, on("cpu").long()),
        lambda: torch.nn.Linear(3, 3).cuda()(on("cpu")),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
        lambda: torch.zeros(2**20, device="cuda"),
        lambda: on(2),
    ],
)
def test_a_mistake_is_refused(mistake):
    with gpus(2, gibibytes=0.001), pytest.raises((RuntimeError, TypeError)):
        mistake()


def test_waits_are_counted():
    with gpus() as seen:
        values = on(0) * torch.tensor(2.0)
        assert not seen.waits
        assert values[values > 0].sum().item() == 6
    assert sorted(reason for reason, _ in seen.waits) == ["index by value", "item"]


def test_transformers_forgets_the_gpus_afterwards():
    is_torch_cuda_available.cache_clear()
    with gpus():
        assert is_torch_cuda_available()
    assert is_torch_cuda_available() == torch.cuda.is_available()
