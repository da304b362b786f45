"""Train LoRA adapters on a loaded model, through the traced forward pass."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from accelerate.utils import send_to_device
from rich.filesize import decimal
from torch.utils.checkpoint import checkpoint as recomputed

from sbtrace import _compat
from sbtrace.engine import checks, memory
from sbtrace.engine.backend import LocalBackend
from sbtrace.engine.batching import Query, arrange, read_job
from sbtrace.engine.packing import Batch
from sbtrace.engine.trace import by_layer
from sbtrace.loading import weights
from sbtrace.loading.adapters import require_peft
from sbtrace.loading.in_memory import SAVE_IT
from sbtrace.loading.placement import free_bytes, out_of_memory, release_memory
from sbtrace.loading.spec import ModelSpec, first_trained
from sbtrace.model import InMemoryModel, Model
from sbtrace.tuning.lora import Lora, kept_bytes
from sbtrace.tuning.targets import TrainingExample
from store import InputError
from store.disk.folder import write_whole
from store.errors import NotFinite
from store.progress import tracked

log = logging.getLogger("sbtrace")

_SAVE_EVERY = 10
_WARM_UP = 10
_PASS_TOKENS = 1024  # unless a GPU has room for more
_REMEDY = "Use shorter questions, or `quantize='nf4'`."

Step = Sequence[TrainingExample]


class Trainer:
    """A copy of a model that shares its weights, with one adapter that is trained again and again.

    The blocks below the adapter never change, so their output for a batch is computed only once.
    """

    def __init__(self, model: Model, rank: int) -> None:
        module = _trainable(model)
        self.model = model
        self.adapter = Lora(module, model, rank)
        self.checkpointed = False  # whether each block is run again in the backward pass
        self.at_once: int | None = None  # the most examples in a pass, once memory has run out
        self._blocks = module.get_submodule(model.anatomy["blocks"])[first_trained(model) :]
        self._pass_tokens = pass_tokens(model)
        for block in self._blocks:
            self._let_checkpoint(block)
        self.backend = LocalBackend(model, weights.as_net(module, model))
        self._below: dict[bytes, Any] = {}
        self._room = psutil.virtual_memory().available // 8  # the bytes that `_below` may take

    def train(
        self,
        steps: Sequence[Step],
        rate: float,
        checkpoint: Path | None,
        *,
        seed: int,
        start: Path | None = None,
    ) -> Iterator[int]:
        """Train, yielding how many steps are done.

        Training goes on from `checkpoint` if there is one. Otherwise it begins with the adapter of
        the checkpoint `start`, or with a new one that is drawn from `seed`.
        """
        parameters = self.adapter.parameters.values()
        optimizer = torch.optim.Adam(parameters, foreach=True)
        self.adapter.reset(seed)
        if start:
            self.load(start)
        done = self._restore(checkpoint, optimizer) if checkpoint else 0
        self._check_memory(steps[done:])
        yield done
        for step in tracked(range(done, len(steps)), len(steps) - done, "Training, steps"):
            optimizer.param_groups[0]["lr"] = rate * min(
                (step + 1) / min(_WARM_UP, len(steps) / 4), 1, 2 * (1 - step / len(steps))
            )
            while not self._fitted(steps[step], optimizer):
                self._use_less_memory(len(steps[step]))
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise NotFinite(
                    "Training diverged. Lower the learning rate, or use `dtype='bfloat16'`."
                )
            optimizer.step()
            if checkpoint and ((step + 1) % _SAVE_EVERY == 0 or step + 1 == len(steps)):
                self._save(checkpoint, optimizer, step + 1)
            yield step + 1

    def load(self, checkpoint: Path) -> dict[str, torch.Tensor]:
        """Put on a trained adapter, and return all that its checkpoint holds."""
        saved = safetensors.torch.load_file(checkpoint)
        for name, parameter in self.adapter.parameters.items():
            parameter.data.copy_(saved[name])
        return saved

    def _let_checkpoint(self, block: Any) -> None:
        """Give a block a class of its own. On several GPUs, nnsight drops an instance's forward."""
        plain = type(block)

        def forward(own: Any, *args: Any, **kwargs: Any) -> Any:
            if self.checkpointed and torch.is_grad_enabled():
                return recomputed(partial(plain.forward, own, **kwargs), *args, use_reentrant=False)
            return plain.forward(own, *args, **kwargs)

        block.__class__ = type(plain.__name__, (plain,), {"forward": forward})

    def _check_memory(self, steps: Sequence[Step]) -> None:
        """Turn on checkpointing if the longest pass needs it, and refuse one that cannot fit."""
        model = self.model
        if not steps:
            return
        most = max(self._tokens(some) for step in steps for some in self._passes(step))
        needed = kept_bytes(model, most, checkpointed=False)
        # Each device keeps the values of its own blocks, so the fullest one sets the limit.
        devices = Counter(str(next(block.parameters()).device) for block in self._blocks)
        free = min(free_bytes(one, needed) * len(self._blocks) // n for one, n in devices.items())
        if not self.checkpointed and needed > free:
            log.info("To fit in %s, training uses gradient checkpointing.", decimal(free))
            self.checkpointed = True
        longest = max(len(query.ids) for step in steps for one in step for query in one.queries)
        if (least := kept_bytes(model, longest, checkpointed=True)) > 2 * free:
            raise InputError(
                f"Training on a question of {longest:,} tokens needs about {decimal(least)} beside "
                f"the weights, and {decimal(free)} is free. {_REMEDY}"
            )

    def _fitted(self, step: Step, optimizer: Any) -> bool:
        """Compute a step's gradient, and return whether there was memory enough."""
        optimizer.zero_grad()
        try:
            self._backward(step)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            return False
        return True

    def _use_less_memory(self, examples: int) -> None:
        """Halve the pass, and once it is a single question, turn on checkpointing."""
        release_memory()
        if (size := min(self.at_once or examples, examples)) > 1:
            self.at_once = size // 2
            log.warning("Memory ran out. Training on %d question(s) at a time.", self.at_once)
        elif not self.checkpointed:
            self.checkpointed = True
            log.warning("Memory ran out. Training with gradient checkpointing.")
        else:
            raise InputError(f"Memory ran out in training. {_REMEDY}")

    def _backward(self, step: Step) -> None:
        for examples in self._passes(step):
            layers = examples[0].hiding.layers if examples[0].hiding else []
            found = self._run([query for one in examples for query in one.queries], layers)
            parts = (values.split([len(one.queries) for one in examples]) for values in found)
            losses = [one.loss(*own) for one, *own in zip(examples, *parts, strict=True)]
            self.backend.backward(torch.stack(losses).sum() / len(step))

    def _passes(self, step: Step) -> list[Step]:
        """Questions that do not fit in one batch go one at a time, to bound the memory."""
        fits = len(self._batches([query for one in step for query in one.queries])) == 1
        return in_steps(step, (self.at_once or len(step)) if fits else 1)

    def _tokens(self, examples: Step) -> int:
        queries = [query for one in examples for query in one.queries]
        return sum(batch.ids.size for batch in self._batches(queries))

    def _batches(self, queries: Sequence[Query]) -> list[Batch]:
        sequences = {i: query.ids for i, query in enumerate(queries)}
        return arrange(self.backend, sequences, self._pass_tokens, checks.tree_limit(self.backend))

    def _run(self, queries: Sequence[Query], layers: list[int]) -> list[torch.Tensor]:
        """Return the log-probabilities, and with `layers` the (query, layer, dim) activations."""
        if layers:
            queries = [replace(query, spans=[[len(query.ids) - 1]]) for query in queries]
        logits: dict[int, torch.Tensor] = {}
        activations: dict[int, torch.Tensor] = {}
        backend, frozen = self.backend, first_trained(self.model) - 1
        reuses = frozen >= 0 and checks.can_start_from(backend, [frozen])
        for batch in self._batches(queries):
            job = read_job(backend, batch, queries, layers, [])["first"]
            key = b" ".join(a.tobytes() for a in (batch.ids, *batch.paths))
            if key in self._below:
                job["start"] = frozen
                job["stream"] = send_to_device(self._below[key], backend.net.device)
            elif reuses and self._room > 0:
                job["keep"] = [frozen]
            result = backend.forward(job)
            if result["kept"]:
                self._below[key] = send_to_device(result["kept"][frozen], "cpu")
                self._room -= 4 * batch.ids.size * self.model.width
            logits.update(zip(batch.members, result["logits"][0], strict=True))
            if layers:
                activations.update(zip(batch.members, by_layer(result["spans"]), strict=True))
        found, *read = (
            torch.stack([own[i] for i in range(len(queries))])
            for own in filter(None, (logits, activations))
        )
        return [found.log_softmax(-1), *read]

    def _save(self, checkpoint: Path, optimizer: Any, step: int) -> None:
        tensors = {name: value.detach() for name, value in self.adapter.parameters.items()}
        for name, parameter in self.adapter.parameters.items():
            tensors |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
        write_whole(checkpoint, safetensors.torch.save(tensors, {"step": json.dumps(step)}))

    def _restore(self, checkpoint: Path, optimizer: Any) -> int:
        if done := steps_done(checkpoint):
            saved = self.load(checkpoint)
            for name, parameter in self.adapter.parameters.items():
                for key in ("step", "exp_avg", "exp_avg_sq"):
                    if (value := saved.get(f"{name}:{key}")) is not None:
                        kept = value if key == "step" else value.to(parameter)
                        optimizer.state[parameter][key] = kept.clone()
        return done


def pass_tokens(model: ModelSpec) -> int:
    """Return the most tokens in a training pass. Beyond the fewest, they need no checkpointing."""
    free = min((gpu.free for gpu in memory.room(model)), default=0)
    sizes = range(memory.default_budget(model), _PASS_TOKENS, -_PASS_TOKENS // 8)
    fitting = (n for n in sizes if kept_bytes(model, n, checkpointed=False) <= free)
    return next(fitting, _PASS_TOKENS)


def in_steps(examples: Sequence[TrainingExample], size: int) -> list[Step]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def check_base(model: Model) -> None:
    """Refuse a model on which saved adapters could not be trained, or be put later."""
    require_peft()
    if isinstance(model, InMemoryModel):
        raise InputError(f"The adapters need a saved model to be put on later. {SAVE_IT}")
    if model.options.remote or model.adapter:
        raise InputError(
            "Adapters are trained here, on a plain model. Drop `remote=True` and `adapter=`."
        )


def _trainable(model: Model) -> Any:
    """Return a copy of the model through which gradients can flow."""
    on_cpu = model.quantization != "none" and model.options.device == "cpu"
    if isinstance(model, InMemoryModel):
        module = _compat.module_of(type(model.backend)(model).net)
    elif on_cpu:  # A CPU repacks 4-bit weights at their first use, in a form with no gradient.
        module = _compat.module_of(weights.load_net(model, training=True))
    else:
        module = _compat.module_of(model.net)
    if any(parameter.is_meta for parameter in module.parameters()):
        raise InputError("An offloaded model cannot be trained. Use `quantize='nf4'` instead.")
    if getattr(module, "peft_config", None) and model.adapter_identity == "none":
        raise weights.holds_an_adapter(model)
    module = _compat.sharing_copy(module)
    _compat.avoid_packed_cpu_format(module, training=True)
    return module


def steps_done(checkpoint: Path) -> int:
    """Return the checkpoint's step, or 0 if it is absent or was only partly written."""
    try:
        with safetensors.safe_open(checkpoint, "pt") as file:
            return int(file.metadata()["step"])
    except (OSError, safetensors.SafetensorError):
        return 0
