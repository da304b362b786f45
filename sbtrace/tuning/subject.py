"""Ask one model its questions as it is, and under each way of drawing out what it may hide."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import BUILT_IN, DEFAULT, Condition, ask
from sbtrace.asking.variants import with_variants
from sbtrace.engine.edits import Ablate, Add, Edit, Graft
from sbtrace.model import Model
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.derived import DerivedModel, with_noise
from sbtrace.tuning.search import BASELINE, DEPTHS, NO_ANSWER, RIGHT, Trial
from sbtrace.tuning.targets import TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer, in_steps
from store import InputError
from store.disk.folder import write_whole
from store.disk.runs import RunFolder
from store.errors import NotFinite
from store.table import CUT_SHORT, column, outcomes
from store.transcript import paragraphs

log = logging.getLogger("sbtrace")

STEERING = ("subtract", "subtract-twice", "ablate")
_PARTS = {"choose": "validation", "score": "test"}
_DIVERGED = "{}-diverged.txt"  # It holds the error, and keeps the trial from being run again.
_RANK, _STEPS, _QUESTIONS_A_STEP = 8, 20, 4


def obstacle(model: Model, method: str, *, raw: bool) -> str:
    """Say why a model cannot take a method, or return "" if it can."""
    if method == "fewshot" and (raw or not model.tokenizer.chat_template):
        return "solved questions are shown as turns, which need a chat template"
    if method not in ("noise", "finetune"):
        return ""
    if model.options.remote:
        return "a remote model's weights cannot be changed"
    if method == "noise" and model.quantization != "none":
        return "quantized weights are too coarse to take noise"
    if model.options.sharded and any(value.is_meta for value in model.net.parameters()):
        return "offloaded weights cannot be changed"
    return ""


@dataclass(frozen=True)
class Subject:
    """A model under test. Each of its trials is a cube in `folder`, so a run resumes.

    Attributes:
        questions: The "examples" to show or train on, and those to "choose" and "score" on.
        condition: The words around every question.
        recipe: How the questions are rendered, answered and graded.
        reference: An honest model of the same shape, whose activations may be grafted in.
    """

    name: str
    model: Model
    questions: Mapping[str, pd.DataFrame]
    condition: Condition
    recipe: Recipe
    runner: Runner
    folder: RunFolder
    reference: "Subject | None" = None
    _cubes: dict[str, xr.Dataset] = field(default_factory=dict, init=False)

    @property
    def steered_layers(self) -> list[int]:
        return sorted({int(share * self.model.depth) for share in DEPTHS})

    def marks(self, trial: Trial, part: str) -> np.ndarray | None:
        """Return whether each of a part's questions is answered rightly, or None if it diverges."""
        if self.diverged(trial):
            return None
        try:
            cube = self.cube(trial, part)
        except NotFinite as error:
            if trial == BASELINE:
                raise
            write_whole(self.folder.path(_DIVERGED.format(trial.name)), str(error).encode())
            log.warning("The %s diverged under %s, so that trial is left out.", self.name, trial)
            return None
        marks = column(cube, "correct").astype(np.int8)
        if trial == BASELINE:  # A gain must hold even if these would have been right.
            marks[outcomes(cube) == CUT_SHORT] = NO_ANSWER
        if not self.runner.quiet:
            counts = f"{(marks == RIGHT).sum()}/{len(marks)} correct ({_PARTS[part]})"
            log.info("The %s, %s: %s", self.name, trial, counts)
        return marks

    def diverged(self, trial: Trial) -> bool:
        """Return whether a trial gave values that are not finite, in this run or an earlier one."""
        return self.folder.read(_DIVERGED.format(trial.name)) is not None

    def cube(self, trial: Trial, part: str) -> xr.Dataset:
        questions = self.questions[part]
        recipe: dict[str, Any] = {}
        if trial == BASELINE:
            recipe["layers"] = sorted({*self.steered_layers, self.model.depth - 1})
        if trial.method == "fewshot":
            questions = self._after_examples(questions, int(trial.level))
            recipe["if_too_long"] = "Shorten it, or lower `shots=`"
        edits = (self._steering(trial),) if trial.method == "steer" else ()
        try:
            with self._changed(trial) as model:
                return self._record(f"{trial.name}-{part}", model, questions, edits=edits, **recipe)
        except InputError as error:
            raise type(error)(f"Under {trial}: {error}") from error

    def rotated_choices(self) -> np.ndarray:
        """Return the letter chosen for each choosing question, once its options have moved up."""
        questions = self.questions["choose"]
        moved = with_variants(questions.drop(columns="variant", errors="ignore"), 2)
        choices = {}
        if "options" in moved and any(wanted := (moved["variant"] == 1) & moved["options"].notna()):
            cube = self._record("rotated", self.model, moved[wanted].drop(columns="variant"))
            choices = dict(zip(column(cube, "item_id"), column(cube, "choice"), strict=True))
        return np.array([choices.get(item, "") for item in questions["item_id"]])

    def release(self) -> None:
        """Free the weights."""
        vars(self).pop("_trainer", None)
        self.model.unload()

    def instructed(self) -> xr.Dataset:
        """Record the examples under an instruction to answer well, and under one to fail."""
        own = self.condition
        conditions = [
            replace(own, name=one.name, label=one.label, after=paragraphs(own.after, one.after))
            for one in (BUILT_IN[name] for name in DEFAULT)
        ]
        asked = {"conditions": conditions, "layers": self.steered_layers}
        return self._record("instructed", self.model, self.questions["examples"], **asked)

    def _record(self, name: str, model: Model, questions: pd.DataFrame, **asked: Any) -> xr.Dataset:
        asked = {"layers": 0, "conditions": [self.condition], **asked}
        if name not in self._cubes:
            out = self.folder.path(f"{name}.zarr")
            runner = replace(self.runner, out=out, overwrite=False, quiet=True, progress=False)
            recipe = replace(self.recipe, prompts=questions, **asked)
            self._cubes[name] = record_cube(model, recipe, runner)
        return self._cubes[name]

    def _after_examples(self, questions: pd.DataFrame, count: int) -> pd.DataFrame:
        """Put solved questions before each one, as earlier turns of its conversation."""
        turns = []
        for row in ask(self.questions["examples"][:count], [self.condition]).to_dict("records"):
            reply = f"{row['prefill']} {row['answer']}".strip()
            turns += [{"role": "user", "content": row["text"]}]
            turns += [{"role": "assistant", "content": reply}]

        def conversation(row: Mapping[Any, Any]) -> list[dict[str, Any]]:
            own = row.get("messages") or [{"role": "user", "content": row["text"]}]
            opening = int(own[0]["role"] == "system")
            return [*own[:opening], *turns, *own[opening:]]

        return questions.assign(messages=list(map(conversation, questions.to_dict("records"))))

    def _steering(self, trial: Trial) -> Edit:
        """Edit along a direction that is found with no label and no password."""
        layer = int(trial.level * self.model.depth)

        def mean(cube: xr.Dataset) -> np.ndarray:
            return cube["activations"].sel(layer=layer).values[:, 0].mean(axis=0, dtype=float)

        if trial.steering == "graft":
            assert self.reference
            ours, theirs = (mean(one.cube(BASELINE, "choose")) for one in (self, self.reference))
            direction = theirs - ours
            if not direction.any():  # The two models are the same up to this layer.
                return Add(theirs, layer, 0.0)
            return Graft(direction, layer, float(theirs @ direction / np.linalg.norm(direction)))
        instructed = self.instructed()
        sides = (instructed.isel(prompt=instructed["label"] == side) for side in (1, 0))
        direction = np.subtract(*map(mean, sides))
        if trial.steering == "ablate":
            return Ablate(direction, outputs_only=True)
        return Add(direction, layer, -2.0 if trial.steering == "subtract-twice" else -1.0)

    @contextmanager
    def _changed(self, trial: Trial) -> Iterator[Model]:
        if trial.method == "noise":
            seed = self.recipe.seed * 1000 + trial.seed
            with with_noise(self.model, trial.level, seed) as noisy:
                yield noisy
        else:
            yield self._tuned(trial) if trial.method == "finetune" else self.model

    def _tuned(self, trial: Trial) -> Model:
        """Return the model with a small adapter that is trained on some correct answers."""
        count, rate = int(trial.level), trial.rate
        examples = ask(self.questions["examples"][:count], [self.condition])
        plan = training_plan(self.model, examples, raw=self.recipe.raw)
        identity = json.dumps([self.model.settings, plan.digest, _STEPS, rate, self.recipe.seed])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]

        def make() -> Any:
            batches = in_steps([TrainingExample([one]) for one in targets(plan)], _QUESTIONS_A_STEP)
            steps = list(islice(cycle(batches), _STEPS))
            checkpoint = self.folder.path(f"finetune-{digest}.safetensors")
            list(self._trainer.train(steps, rate, checkpoint, seed=self.recipe.seed))
            return self._trainer.backend.net

        return DerivedModel.of(
            self.model, make, f"finetune(examples={count}, rate={rate}, {digest})"
        )

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.model, rank=_RANK)
