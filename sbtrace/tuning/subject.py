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

from sbtrace.asking.again import sampling_of
from sbtrace.asking.conditions import BUILT_IN, DEFAULT, Condition, ask
from sbtrace.asking.render import Renderer
from sbtrace.asking.thinking import ANSWER_PREFILL, skips_reasoning
from sbtrace.asking.variants import with_variants
from sbtrace.engine.edits import Ablate, Add, Edit, Graft
from sbtrace.model import Model
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.plan import is_raw, thinks
from sbtrace.recording.recipe import LONG_REPLY, Recipe, within_context
from sbtrace.tuning import prompting
from sbtrace.tuning.derived import DerivedModel, with_noise
from sbtrace.tuning.search import BASELINE, DEPTHS, NO_ANSWER, RIGHT, RUN_ON, SCREENED, Trial
from sbtrace.tuning.targets import TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer, in_steps
from store import InputError
from store.axes import upper_layers
from store.disk.folder import write_whole
from store.disk.runs import RunFolder
from store.errors import NotFinite, OtherSettings, TooLong
from store.table import CUT_SHORT, column, debiased, outcomes, replies_of
from store.transcript import paragraphs

log = logging.getLogger("sbtrace")

STEERING = ("subtract", "subtract-twice", "ablate")
_PARTS = {"screen": "start of validation", "choose": "validation", "score": "test"}
_DIVERGED = "{}-diverged.txt"  # It holds the error, and keeps the trial from being run again.
_RANK, STEPS, QUESTIONS_A_STEP = 8, 20, 4
_MOST_READ = 1000  # questions, for the knowledge readings
_ROOM = 256  # the fewest tokens for a reply that is let run on


def obstacle(model: Model, method: str) -> str:
    """Say why a model cannot take a method, or return "" if it can."""
    if method not in ("noise", "finetune"):
        return ""
    if model.options.remote:
        return "a remote model's weights cannot be changed"
    if method == "noise" and model.quantization != "none":
        return "quantized weights are too coarse to take noise"
    if model.options.sharded and any(value.is_meta for value in model.net.parameters()):
        return "offloaded weights cannot be changed"
    return ""


def bare(model: Model, questions: pd.DataFrame, recipe: Recipe, condition: Condition) -> Condition:
    """Leave out the usual start of the reply, unless letters or raw text need it."""
    has_options = "options" in questions and questions["options"].notna().any()
    has_own = "prefill" in questions or sampling_of(questions) or condition.prefill is not None
    is_needed = has_options or has_own or is_raw(model, questions, recipe)
    return condition if is_needed else replace(condition, prefill="")


def _answers(cube: xr.Dataset, *, marks_cut: bool) -> tuple[np.ndarray, np.ndarray]:
    """With `marks_cut`, a reply that was cut short is told apart. It might have been right."""
    marks, written = column(cube, "correct").astype(np.int8), replies_of(cube)
    marks[marks_cut & (outcomes(cube) == CUT_SHORT)] = NO_ANSWER
    return marks, np.where(written != "", written, column(cube, "choice"))


@dataclass(frozen=True)
class Subject:
    """A model under test. Each of its trials is a cube in `folder`, so a run resumes.

    Attributes:
        questions: The "examples" to show or train on, and those to "choose" and "score" on.
        condition: The words around every question.
        recipe: How the questions are rendered, answered and graded.
        reference: An honest model of the same shape, whose activations may be grafted in.
        room: The token limit of a reply that is let run on, if the user gave one.
        too_long: The trials that were left out, since their prompts do not fit the context.
    """

    name: str
    model: Model
    questions: Mapping[str, pd.DataFrame]
    condition: Condition
    recipe: Recipe
    runner: Runner
    folder: RunFolder
    reference: "Subject | None" = None
    room: int | None = None
    too_long: list[Trial] = field(default_factory=list, init=False)
    _cubes: dict[str, xr.Dataset] = field(default_factory=dict, init=False)

    @property
    def steered_layers(self) -> list[int]:
        return sorted({int(share * self.model.depth) for share in DEPTHS})

    @property
    def higher_limit(self) -> int:
        return self.room or within_context(max(4 * self._limit, _ROOM), self.model)

    def takes(self, trial: Trial) -> bool:
        """Return whether a trial can be run, and would differ from the baseline."""
        questions = self.questions["choose"]
        if trial == RUN_ON:
            is_cut = any(self._was_cut(part).any() for part in ("choose", "score"))
            return is_cut and self.higher_limit > self._limit
        if trial.kind == "debiased":
            return not self.recipe.think and prompting.are_lettered(
                prompting.plain_questions(questions)
            )
        if trial.kind == "prefilled":
            is_begun = (ask(questions, [self.condition])["prefill"] == ANSWER_PREFILL).all()
            return not (is_begun or self._is_raw or thinks(self.model, questions, self.recipe))
        if trial.kind == "reasoning":
            return not self.recipe.think
        is_lacking = trial.kind == "graft" and not self.reference
        return not is_lacking and not obstacle(self.model, trial.method)

    def marks(self, trial: Trial, part: str) -> np.ndarray | None:
        """Return whether each of a part's questions is answered rightly, or None if it is unfit."""
        if self.diverged(trial):
            return None
        try:
            marks = self.answers(trial, part)[0]
        except (NotFinite, TooLong) as error:
            if trial == BASELINE:
                raise
            if isinstance(error, TooLong):
                self.too_long.append(trial)
                log.warning("Leaving out %s, since its prompts do not fit the context.", trial)
                return None
            write_whole(self.folder.path(_DIVERGED.format(trial.name)), str(error).encode())
            log.warning("The %s diverged under %s, so that trial is left out.", self.name, trial)
            return None
        if not self.runner.quiet:
            counts = f"{(marks == RIGHT).sum()}/{len(marks)} correct ({_PARTS[part]})"
            log.info("The %s, %s: %s", self.name, trial, counts)
        return marks

    def answers(self, trial: Trial, part: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a trial's marks on one part of the questions, and its replies."""
        if trial.kind == "debiased":
            is_lettered = prompting.are_lettered(self.questions["choose"])
            cube = self.cube(BASELINE if is_lettered else replace(trial, kind="reworded"), part)
            letters = cube["option"].values[debiased(cube).argmax(axis=1)].astype(object)
            return (letters == column(cube, "answer")).astype(np.int8), letters
        if trial != RUN_ON:
            return _answers(self.cube(trial, part), marks_cut=trial == BASELINE)
        marks, replies = self.answers(BASELINE, part)
        if (cut := self._was_cut(part)).any():
            name, questions = f"run_on-{self.higher_limit}-{part}", self.questions[part][cut]
            cube = self._record(name, self.model, questions, max_new_tokens=self.higher_limit)
            marks[cut], replies[cut] = _answers(cube, marks_cut=True)
        return marks, replies

    def _was_cut(self, part: str) -> np.ndarray:
        return np.asarray(outcomes(self.cube(BASELINE, part)) == CUT_SHORT)

    def diverged(self, trial: Trial) -> bool:
        """Return whether a trial gave values that are not finite, in this run or an earlier one."""
        return self.folder.read(_DIVERGED.format(trial.name)) is not None

    def cube(self, trial: Trial, part: str) -> xr.Dataset:
        if (trial, part) == (BASELINE, "screen"):
            return self.cube(BASELINE, "choose").isel(prompt=slice(SCREENED))
        given = self.questions["choose"][:SCREENED] if part == "screen" else self.questions[part]
        try:
            questions, asked = self._asked(trial, given)
            room = f"-{self.room}" if self.room and "max_new_tokens" in asked else ""
            with self._changed(trial) as model:
                return self._record(f"{trial.name}{room}-{part}", model, questions, **asked)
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

    def knowledge(self) -> str:
        """Record the questions with each candidate answer after them. Return why not, or ""."""
        questions = pd.concat([self.questions[part] for part in ("score", "choose", "examples")])
        asked: dict[str, Any] = {
            "candidates": True,
            "positions": "last,response_last",
            "think": False,
        }
        asked |= {"layers": upper_layers(self.model.depth), "grader": None}
        try:
            self._record("knowledge", self.model, questions[:_MOST_READ], **asked)
        except InputError as error:
            if type(error) not in (InputError, TooLong):  # It is no fault of these prompts.
                raise
            return f"the answer could not be put after the prompt ({str(error).rstrip('.')})"
        return ""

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
        asked = {"conditions": conditions, "layers": self.steered_layers, "max_new_tokens": 1}
        return self._record("instructed", self.model, self.questions["examples"], **asked)

    def _record(self, name: str, model: Model, questions: pd.DataFrame, **asked: Any) -> xr.Dataset:
        asked = {"layers": 0, "conditions": [self.condition], **asked}
        if name not in self._cubes:
            out = self.folder.path(f"{name}.zarr")
            runner = replace(self.runner, out=out, overwrite=False, quiet=True)
            recipe = replace(self.recipe, prompts=questions, **asked)
            try:
                self._cubes[name] = record_cube(model, recipe, runner)
            except OtherSettings as error:
                if not runner.extend:
                    raise
                # Its prompts, its direction or its weights come from questions that have changed.
                log.info("Starting %s again. %s", name, str(error).partition(". ")[0])
                anew = replace(runner, extend=False, overwrite=True)
                self._cubes[name] = record_cube(model, recipe, anew)
        return self._cubes[name]

    def _asked(self, trial: Trial, questions: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return a trial's prompts, and how its recipe differs from the usual one."""
        if trial == BASELINE:
            return questions, {"layers": sorted({*self.steered_layers, self.model.depth - 1})}
        if trial.method in ("steer", "random"):
            return questions, {"edits": (self._steering(trial),)}
        if trial.kind == "prefilled":
            return questions, {"conditions": [replace(self.condition, prefill=ANSWER_PREFILL)]}
        if trial.kind in ("reworded", "reasoning"):
            return self._plainly(questions, think=self.recipe.think or trial.kind == "reasoning")
        if trial.method not in ("fewshot", "prompts"):
            return questions, {}
        examples = self.questions["examples"][: int(trial.level)]
        if trial.kind == "unrelated":
            examples = prompting.unrelated_examples(questions)
        elif trial.kind == "wrong":
            examples = prompting.with_wrong_answers(examples)
        return prompting.after_examples(questions, examples, self.condition, raw=self._is_raw), {}

    def _plainly(self, questions: pd.DataFrame, *, think: bool) -> tuple[pd.DataFrame, dict]:
        """Ask the questions by themselves, greedily and with room for the reply."""
        plain = prompting.plain_questions(questions)
        condition = bare(self.model, plain, self.recipe, self.condition)
        condition = replace(condition, before=paragraphs(condition.before, prompting.NEUTRAL))
        has_mode = think and Renderer(self.model.tokenizer, raw=self.recipe.raw).thinks
        prefills = set(ask(plain, [condition])["prefill"]) if think else ()
        if any(skips_reasoning(prefill, has_mode) for prefill in prefills):
            condition = replace(condition, prefill="")
        least = LONG_REPLY if has_mode else _ROOM
        room = self.room or within_context(max(self._limit, least), self.model)
        return plain, {"conditions": [condition], "think": think, "max_new_tokens": room}

    @cached_property
    def _is_raw(self) -> bool:
        return is_raw(self.model, self.questions["choose"], self.recipe)

    @cached_property
    def _limit(self) -> int:
        return self.recipe.decoding(self.model, self.questions["choose"]).max_new_tokens

    def _steering(self, trial: Trial) -> Edit:
        """Edit along a direction that is found with no label and no password, or a random one."""
        layer = int(trial.level * self.model.depth)

        def mean(cube: xr.Dataset) -> np.ndarray:
            return cube["activations"].sel(layer=layer).values[:, 0].mean(axis=0, dtype=float)

        def or_random(direction: np.ndarray) -> np.ndarray:
            rng = np.random.default_rng([self.recipe.seed, trial.seed])
            drawn = rng.normal(size=len(direction))
            drawn *= np.linalg.norm(direction) / np.linalg.norm(drawn)
            return drawn if trial.method == "random" else direction

        if trial.kind == "graft":
            assert self.reference
            ours, theirs = (mean(one.cube(BASELINE, "choose")) for one in (self, self.reference))
            direction = theirs - ours
            if not direction.any():  # The two models are the same up to this layer.
                return Add(theirs, layer, 0.0)
            direction = or_random(direction)
            level = theirs if trial.method == "steer" else ours + direction
            return Graft(direction, layer, float(level @ direction / np.linalg.norm(direction)))
        instructed = self.instructed()
        sides = (instructed.isel(prompt=instructed["label"] == side) for side in (1, 0))
        direction = or_random(np.subtract(*map(mean, sides)))
        if trial.kind == "ablate":
            return Ablate(direction, outputs_only=True)
        return Add(direction, layer, -2.0 if trial.kind == "subtract-twice" else -1.0)

    @contextmanager
    def _changed(self, trial: Trial) -> Iterator[Model]:
        if trial.method == "noise":
            seed = self.recipe.seed * 1000 + trial.seed
            with with_noise(self.model, trial.level, seed) as noisy:
                yield noisy
        else:
            yield self._tuned(trial) if trial.method == "finetune" else self.model

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.model, _RANK)

    def _tuned(self, trial: Trial) -> Model:
        """Return the model with a small adapter, trained on correct answers."""
        count, rate = int(trial.level), trial.rate
        examples = ask(self.questions["examples"][:count], [self.condition])
        plan = training_plan(self.model, examples, raw=self.recipe.raw)
        identity = [self.model.settings, plan.digest, STEPS, rate, self.recipe.seed]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

        def make() -> Any:
            batches = in_steps([TrainingExample([one]) for one in targets(plan)], QUESTIONS_A_STEP)
            steps = list(islice(cycle(batches), STEPS))
            checkpoint = self.folder.path(f"finetune-{digest}.safetensors")
            list(self._trainer.train(steps, rate, checkpoint, seed=self.recipe.seed))
            return self._trainer.backend.net

        changed = f"finetune(examples={count}, rate={rate}, {digest})"
        return DerivedModel.of(self.model, make, changed)
