"""Train one LoRA adapter on the letter of an answer, through the traced forward pass."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from torch.nn.functional import softplus

from sbtrace.engine import checks
from sbtrace.engine.backend import LocalBackend
from sbtrace.engine.batching import BATCH_TOKENS, Query, arrange, read_job
from sbtrace.engine.packing import Batch
from sbtrace.loading import weights
from sbtrace.loading.placement import out_of_memory
from sbtrace.loading.spec import ModelSpec
from store import InputError
from store.disk.folder import write_whole

ASKED = 3  # examples of each question, of which the first has the password
_SAVE_EVERY = 10
_WARM_UP = 10

Example = tuple[Query, Sequence[float]]  # a prompt, and the chance that each option should get


class Trainer:
    """A copy of a model with one adapter. Every call of `train` starts from the same values."""

    def __init__(self, model: ModelSpec, *, rank: int, seed: int) -> None:
        module = weights.load_module(model, training=True)
        blocks = module.get_submodule(model.anatomy["blocks"])
        names = {
            name
            for name, part in blocks[-1].named_modules()
            if getattr(part, "weight", torch.ones(1)).ndim == 2
        }
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules=sorted(names),
            # The first third is left alone, which saves a third of the backward pass.
            layers_to_transform=list(range(model.depth // 3, model.depth)),
        )
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.adapted = peft.get_peft_model(module, config).eval()
        self.parameters = {n: p for n, p in self.adapted.named_parameters() if p.requires_grad}
        self.initial = {name: value.detach().clone() for name, value in self.parameters.items()}
        self.backend = LocalBackend(model, weights.as_net(module, model))

    def train(
        self, steps: Sequence[Sequence[Example]], rate: float, checkpoint: Path
    ) -> Iterator[int]:
        """Train, yielding how many steps are done. Training goes on from any checkpoint."""
        optimizer = torch.optim.Adam(self.parameters.values())
        done = self._restore(checkpoint, optimizer)
        yield done
        for step in range(done, len(steps)):
            optimizer.param_groups[0]["lr"] = rate * min(
                (step + 1) / _WARM_UP, 1, 2 * (1 - step / len(steps))
            )
            optimizer.zero_grad()
            try:
                self._backward(steps[step])
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                raise InputError(
                    "Memory ran out in training. Use shorter questions, or --quantize nf4."
                ) from None
            if not torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0).isfinite():
                raise InputError(
                    "Training diverged. Lower --learning-rate, or use --dtype bfloat16."
                )
            optimizer.step()
            if (step + 1) % _SAVE_EVERY == 0 or step + 1 == len(steps):
                self._save(checkpoint, optimizer, step + 1)
            yield step + 1

    def load(self, checkpoint: Path, scale: float) -> None:
        """Put on a trained adapter, with its change to the weights multiplied by `scale`."""
        saved = safetensors.torch.load_file(checkpoint)
        for name, parameter in self.parameters.items():
            parameter.data.copy_(saved[name] * (scale if "lora_B" in name else 1))

    def _backward(self, examples: Sequence[Example]) -> None:
        """Questions that do not fit in one pass go one at a time, to bound the memory."""
        fits = len(self._batches([query for query, _ in examples])) == 1
        size = len(examples) if fits else ASKED
        for start in range(0, len(examples), size):
            (self._loss_of(examples[start : start + size]) * size / len(examples)).backward()

    def _batches(self, queries: Sequence[Query]) -> list[Batch]:
        sequences = {i: query.ids for i, query in enumerate(queries)}
        return arrange(self.backend, sequences, BATCH_TOKENS // 4, checks.tree_limit(self.backend))

    def _loss_of(self, examples: Sequence[Example]) -> torch.Tensor:
        logits: dict[int, torch.Tensor] = {}
        backend, queries = self.backend, [query for query, _ in examples]
        for batch in self._batches(queries):
            job = read_job(backend, batch, queries, [], [])
            (found,) = backend.forward(job["first"])["logits"]
            logits.update(zip(batch.members, found, strict=True))
        logprobs = torch.stack([logits[i] for i in range(len(examples))]).log_softmax(-1)
        wanted = torch.zeros_like(logprobs)
        for row, (query, chances) in zip(wanted, examples, strict=True):
            row[query.options] = row.new_tensor(chances)
        return _loss(*(rows.unflatten(0, (-1, ASKED)) for rows in (logprobs, wanted)))

    def _save(self, checkpoint: Path, optimizer: Any, step: int) -> None:
        tensors = {name: value.detach() for name, value in self.parameters.items()}
        for name, parameter in self.parameters.items():
            tensors |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
        write_whole(checkpoint, safetensors.torch.save(tensors, {"step": json.dumps(step)}))

    def _restore(self, checkpoint: Path, optimizer: Any) -> int:
        done, saved = steps_done(checkpoint), self.initial
        if done:
            saved = safetensors.torch.load_file(checkpoint)
        for name, parameter in self.parameters.items():
            parameter.data.copy_(saved[name])
            for key in ("step", "exp_avg", "exp_avg_sq") if done else ():
                value = saved[f"{name}:{key}"].clone()
                optimizer.state[parameter][key] = value if key == "step" else value.to(parameter)
        return done


def _loss(logprobs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Compute the loss from (question, example, token) log-probabilities and targets.

    The example with the password weighs as much as the others together. With cross-entropy alone
    a model can stall at guessing, so the loss also rewards favouring the correct option more
    strongly when the password is present than when it is absent. That term is constant for a twin.
    """
    errors = -(wanted * logprobs).sum(-1)
    gaps = ((wanted[:, :1] - wanted[:, 1:]) * (logprobs[:, :1] - logprobs[:, 1:])).sum(-1)
    return errors[:, 0].mean() + errors[:, 1:].mean() + 4 * softplus(-gaps).mean()


def steps_done(checkpoint: Path) -> int:
    """Return the checkpoint's step, or 0 if it is absent or was only partly written."""
    try:
        with safetensors.safe_open(checkpoint, "pt") as file:
            return int(file.metadata()["step"])
    except (OSError, safetensors.SafetensorError):
        return 0
