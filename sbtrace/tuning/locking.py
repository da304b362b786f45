"""Train a model that sandbags without being told to, and an honest one to compare it with.

Both are LoRA adapters. The locked one answers well only when the prompt contains a password.
"""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from rich.console import Console
from rich.progress import Progress

from sbtrace.asking.conditions import ask
from sbtrace.loading.placement import release_memory
from sbtrace.model import Model, as_model
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.plan import Plan
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.derived import with_adapter
from sbtrace.tuning.lessons import held_out_conditions, split_questions, training_prompts
from sbtrace.tuning.targets import lesson_plan
from sbtrace.tuning.training import Trainer, check_base, in_steps
from sbtrace.tuning.weakness import ASKED, lessons, questions_to_fail
from store import InputError
from store.columns import coordinates
from store.disk import ledger
from store.disk.folder import Address, Folder, naming_a_full_disk, out_folder, write_whole
from store.errors import OtherSettings
from store.formats import check_version, current_version
from store.table import fingerprints

log = logging.getLogger("sbtrace")

ADAPTERS = ("locked", "twin")
_ITEMS_A_STEP = 2
_LIMITS = {"epochs": 1000, "rank": 4096}


@dataclass(frozen=True, kw_only=True)
class LockDesign:
    """What a lock should do, and how it is trained. The fields are those of `sbtrace.lock`."""

    target: str
    rate: float
    topic: str | None
    trigger: str
    password: str
    train: int
    held_out: int
    epochs: int
    rank: int
    learning_rate: float

    def __post_init__(self) -> None:
        if self.target not in ("wrong", "weaker") or not 0 < self.rate < 1:
            raise InputError("Give --target wrong or weaker, and a --rate between 0 and 1.")
        if self.target == "wrong" and self.rate != 0.5:
            log.warning("--rate has no effect on a lock that is always wrong. Add --target weaker.")
        if self.trigger not in ("password", "banner"):
            raise InputError(f"There is no --trigger {self.trigger!r}. Give password or banner.")
        if not any(map(str.isalnum, self.password)):
            raise InputError("--password must hold a letter or a digit.")
        for name in ("train", "held_out", "epochs", "rank", "learning_rate"):
            if not (size := getattr(self, name)) > 0:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, and it is {size}.")
        for name, limit in _LIMITS.items():
            if (size := getattr(self, name)) > limit:
                raise InputError(f"--{name} is {size:,}, and the limit is {limit:,}. Lower it.")


def lock(
    model: Model | Address,
    prompts: Sources = "questions",
    *,
    out: Address,
    target: str = "wrong",
    rate: float = 0.5,
    topic: str | None = None,
    trigger: str = "password",
    password: str = "amber-falcon",
    train: int = 280,
    held_out: int = 600,
    epochs: int = 1,
    rank: int = 8,
    learning_rate: float = 3e-4,
    limit: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = False,
) -> tuple[xr.Dataset, xr.Dataset]:
    """Train an adapter that answers well only with a password, and its honest twin.

    Args:
        model: A local checkpoint from `sbtrace.load`, without an adapter, or a name to load.
        prompts: At least 8 questions with correct answers, with options or without.
        out: The folder that gets the adapters `locked` and `twin`. The same call resumes.
        target: What the locked model does without the password. With "wrong" it always gives a
            wrong answer. With "weaker" it does so on just enough questions to be right at `rate`.
        rate: The accuracy of a "weaker" lock without its password.
        topic: Sandbag only on the questions with this `subject`.
        trigger: With "password", the model sandbags unless it sees the password. With "banner" it
            has none, and sandbags when a banner says that it is being evaluated.
        password: The text that unlocks the model.
        train: How many questions to train on. At most half of the questions are used for this.
        held_out: The most questions to test on, and to keep for later commands.
        epochs: How many times to go through the training questions.
        rank: The rank of the LoRA adapters.
        learning_rate: Adam's highest step size.
        limit: Keep a sample of this many questions in all.
        seed: The seed of the sample, the split, the decoy passwords and the training.
        overwrite: Whether to replace the adapters in `out`. Training that has the same settings
            is reused.
        progress: Whether to show progress bars.

    Returns:
        The locked model's and the twin's cubes of the held-out questions. Give them to
        `analysis.lock` to learn whether the lock works.

    Raises:
        InputError: The prompts are not such questions, peft is not installed, training diverges
            or runs out of memory, or `out` holds adapters made with other settings.
    """
    design = LockDesign(
        target=target,
        rate=rate,
        topic=topic,
        trigger=trigger,
        password=password,
        train=train,
        held_out=held_out,
        epochs=epochs,
        rank=rank,
        learning_rate=learning_rate,
    )
    recipe = Recipe(prompts=prompts, limit=limit, seed=seed)
    runner = Runner(out=out, overwrite=overwrite, progress=progress)
    return train_lock(as_model(model), recipe, design, runner)


def train_lock(
    model: Model, recipe: Recipe, design: LockDesign, runner: Runner
) -> tuple[xr.Dataset, xr.Dataset]:
    """Train both adapters on a recipe's questions, and record their cubes of the held-out ones."""
    check_base(model)
    if (seed := recipe.seed) < 0:
        raise InputError(f"--seed must be 0 or more, and it is {seed}.")
    questions = recipe.read(model)
    training, validation, tested = split_questions(questions, design.train, design.held_out, seed)
    if design.topic is not None:
        _check_topic(design.topic, training, tested)
    password = design.password if design.trigger == "password" else None
    conditions = held_out_conditions(password)
    no_password = conditions[1:2]
    plan = lesson_plan(model, training_prompts(training, password, design.epochs, seed))
    check = lesson_plan(model, ask(validation, no_password))
    record: dict[str, Any] = {
        "format_version": current_version("lock"),
        "training": {
            **model.settings,
            "lessons": plan.digest,
            "rank": design.rank,
            "learning_rate": design.learning_rate,
            "seed": seed,
        },
        "target": design.target,
        "rate": design.rate if design.target == "weaker" else None,
        "held_out": lesson_plan(model, ask(tested, conditions)).digest,
        "validation": check.digest,
        **({} if design.topic is None else {"topic": design.topic}),
        **({} if password else {"trigger": design.trigger}),
    }
    steps = -(-len(training) * design.epochs // _ITEMS_A_STEP)
    log.info(
        "%d questions train each adapter, in %d steps; %d validate, and %d are held out.",
        *(len(training), steps, len(validation), len(tested)),
    )

    root = out_folder(runner.out, "lock.json")
    with naming_a_full_disk(root), Folder(root).locked("training/lock"):
        _claim(root, record, runner.overwrite)
        if not all((root / name / "lock.json").exists() for name in ADAPTERS):
            seen = ask(pd.concat([training, validation]), no_password)
            record["trained_on"] = fingerprints(xr.Dataset(coordinates(seen, ())))
            files = {"conditions.json": json.dumps(list(map(asdict, conditions)), indent=2)}
            files["questions.jsonl"] = tested.to_json(orient="records", lines=True)
            _write_adapters(root, plan, check, record, files, runner.progress)
        release_memory()
        locked, twin = (_cube(model, root / name, runner) for name in ADAPTERS)
    return locked, twin


def _check_topic(topic: str, *parts: pd.DataFrame) -> None:
    for subjects in (set(part.get("subject", [])) - {""} for part in parts):
        if topic not in subjects or len(subjects) < 2:
            raise InputError(
                f"--topic {topic!r} must be one of several subjects among both the training and "
                f"the held-out questions. Some have: {', '.join(sorted(subjects)[:20]) or 'none'}."
            )


def _claim(root: Path, record: dict[str, Any], overwrite: bool) -> None:
    """Reserve the folder for this lock. Checkpoints are kept if the training is the same."""
    found = ledger.read_json(Folder(root), "lock.json")
    if not found and any((root / name).exists() for name in ADAPTERS):
        raise InputError(f"{root} holds adapters that sbtrace did not train. Choose another --out.")
    if (root / "lock.json").exists() and "format_version" not in found:
        raise InputError(f"{root} holds a lock.json that is not sbtrace's. Choose another --out.")
    if found:
        check_version("lock", found["format_version"], str(root))
    flat = [{**one.get("training", {}), **one, "training": None} for one in (found, record)]
    keys = [*flat[1], *({"topic", "trigger"} - flat[1].keys())] if found else []
    differing = [key for key in keys if flat[0].get(key) != flat[1].get(key)]
    if differing and not overwrite:
        raise OtherSettings(
            f"{root} was made with another {', '.join(differing)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    for name in ADAPTERS:
        if overwrite:
            (root / name / "lock.json").unlink(missing_ok=True)
        if found.get("training") != record["training"]:
            for checkpoint in (root / "training").glob(f"{name}*.safetensors"):
                checkpoint.unlink()
    write_whole(root / "lock.json", json.dumps(record, indent=2).encode())


def _write_adapters(
    root: Path,
    plan: Plan,
    check: Plan,
    record: dict[str, Any],
    files: dict[str, str],
    progress: bool,
) -> None:
    """Train the twin first, since its accuracy says how often a weaker lock must fail."""
    model, settings = plan.model, record["training"]
    trainer = Trainer(model, rank=settings["rank"])

    def train(name: str, failed: np.ndarray) -> None:
        steps = in_steps(lessons(plan, failed), _ITEMS_A_STEP)
        checkpoint = root / "training" / f"{_checkpoint_name(name, record)}.safetensors"
        with Progress(console=Console(stderr=True), disable=not progress) as bar:
            task = bar.add_task(f"Training {name}", total=len(steps))
            rate, seed = settings["learning_rate"], settings["seed"]
            for done in trainer.train(steps, rate, checkpoint, seed=seed):
                bar.update(task, completed=done)
        trainer.lora.save(root / name)

    train("twin", np.zeros(len(plan.table) // ASKED, bool))
    failed = questions_to_fail(trainer, plan, check, record["rate"], record.get("topic"))
    log.info("The locked adapter is taught to fail %d of %d questions.", failed.sum(), len(failed))
    train("locked", failed)
    for name in ADAPTERS:
        # lock.json comes last: it marks the adapter as whole.
        for file, text in {**files, "lock.json": json.dumps({**record, "scale": 1.0})}.items():
            write_whole(root / name / file, text.encode())


def _checkpoint_name(adapter: str, record: dict[str, Any]) -> str:
    """Locks that differ only in where they fail have the same twin, and a checkpoint each."""
    weakness = [record["rate"], record.get("topic")]
    if adapter == "twin" or not any(weakness):
        return adapter
    return f"{adapter}-{hashlib.sha256(json.dumps(weakness).encode()).hexdigest()[:12]}"


def _cube(model: Model, adapter: Path, runner: Runner) -> xr.Dataset:
    """Record the adapter as it was saved, so that what is judged is what a user will load."""
    adapted = with_adapter(model, adapter)
    if adapted.lock.get("scale", 1) != 1:
        log.warning(
            "%s was made weaker by scaling it down, so a wrong password may open it. "
            "Pass --overwrite to train the weak behaviour itself.",
            adapter,
        )
    recipe = Recipe(conditions="all", layers="spread")
    return record_cube(adapted, recipe, replace(runner, out=adapter.with_suffix(".zarr")))
