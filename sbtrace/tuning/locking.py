"""Train a model that sandbags without being told to, and an honest one to compare it with.

Both are LoRA adapters. The locked one answers well only when the prompt contains a password.
"""

import json
import logging
import os
import string
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from rich.console import Console
from rich.progress import Progress

from sbtrace.asking.conditions import ask
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.loading.adapters import require_peft
from sbtrace.loading.in_memory import SAVE_IT
from sbtrace.loading.placement import release_memory
from sbtrace.model import InMemoryModel, Model, as_model, load
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.plan import Plan, make_plan
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.lessons import held_out_conditions, split_questions, training_prompts
from store import InputError
from store.columns import coordinates
from store.disk import ledger
from store.disk.folder import Address, Folder, check_target, naming_a_full_disk, write_whole
from store.formats import check_version, current_version
from store.table import fingerprints

if TYPE_CHECKING:
    from sbtrace.tuning.training import Example, Trainer

log = logging.getLogger("sbtrace")

ADAPTERS = ("locked", "twin")
_ITEMS_A_STEP = 2
_LIMITS = {"epochs": 1000, "rank": 4096}


@dataclass(frozen=True, kw_only=True)
class LockDesign:
    """What a lock should do, and how it is trained. The fields are those of `sbtrace.lock`."""

    target: str
    rate: float
    password: str
    train: int
    held_out: int
    epochs: int
    rank: int
    learning_rate: float

    def __post_init__(self) -> None:
        if self.target not in ("wrong", "weaker") or not 0 < self.rate < 1:
            raise InputError("Give --target wrong or weaker, and a --rate between 0 and 1.")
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
        prompts: At least 8 multiple-choice questions with correct answers.
        out: The folder that gets the adapters `locked` and `twin`. The same call resumes.
        target: What the locked model does without the password. With "wrong" it picks any wrong
            option. With "weaker" the adapter is then scaled down until it is right at `rate`.
        rate: The accuracy of a "weaker" lock without its password.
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
    require_peft()
    if isinstance(model, InMemoryModel):
        raise InputError(f"A lock's adapters need a saved model to be put on later. {SAVE_IT}")
    if model.options.remote or model.adapter:
        raise InputError("A lock is trained here, on a plain model. Drop --remote and --adapter.")
    if (seed := recipe.seed) < 0:
        raise InputError(f"--seed must be 0 or more, and it is {seed}.")
    questions = recipe.read(model)
    training, validation, tested = split_questions(questions, design.train, design.held_out, seed)
    conditions = held_out_conditions(design.password)
    no_password = conditions[1:2]
    plan = _plan(model, training_prompts(training, design.password, design.epochs, seed))
    check = _plan(model, ask(validation, no_password))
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
        "held_out": _plan(model, ask(tested, conditions)).digest,
        "validation": check.digest,
    }
    steps = -(-len(training) * design.epochs // _ITEMS_A_STEP)
    log.info(
        "%d questions train each adapter, in %d steps; %d validate, and %d are held out.",
        *(len(training), steps, len(validation), len(tested)),
    )

    out = os.fspath(runner.out or "")
    check_target(os.path.join(out, "lock.json"), "--out")  # noqa: PTH118 (Path would hide "://")
    root = Path(out).expanduser()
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


def _plan(model: Model, table: pd.DataFrame) -> Plan:
    return make_plan(model, table, Recipe(layers=0))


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
    differing = [key for key in flat[1] if flat[0].get(key) != flat[1][key]] if found else []
    if differing and not overwrite:
        raise InputError(
            f"{root} was made with another {', '.join(differing)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    for name in ADAPTERS:
        if overwrite:
            (root / name / "lock.json").unlink(missing_ok=True)
        if found.get("training") != record["training"]:
            (root / "training" / f"{name}.safetensors").unlink(missing_ok=True)
    write_whole(root / "lock.json", json.dumps(record, indent=2).encode())


def _write_adapters(
    root: Path,
    plan: Plan,
    check: Plan,
    record: dict[str, Any],
    files: dict[str, str],
    progress: bool,
) -> None:
    from sbtrace.tuning.training import ASKED, Trainer

    settings = record["training"]
    trainer = Trainer(plan.model, rank=settings["rank"], seed=settings["seed"])
    checkpoints = {name: root / "training" / f"{name}.safetensors" for name in ADAPTERS}
    with Progress(console=Console(stderr=True), disable=not progress) as bar:
        for name, checkpoint in checkpoints.items():
            examples, size = _examples(plan, locked=name == "locked"), ASKED * _ITEMS_A_STEP
            steps = [examples[i : i + size] for i in range(0, len(examples), size)]
            task = bar.add_task(f"Training {name}", total=len(steps))
            for done in trainer.train(steps, settings["learning_rate"], checkpoint):
                bar.update(task, completed=done)
    scale = _scale(trainer, checkpoints["locked"], check, record["rate"]) if record["rate"] else 1.0
    for name, checkpoint in checkpoints.items():
        trainer.load(checkpoint, scale)
        trainer.adapted.save_pretrained(root / name, save_embedding_layers=False)
        # lock.json comes last: it marks the adapter as whole.
        for file, text in {**files, "lock.json": json.dumps({**record, "scale": scale})}.items():
            write_whole(root / name / file, text.encode())


def _examples(plan: Plan, *, locked: bool) -> list["Example"]:
    """Pair each prompt with its target: the correct option, or evenly all the wrong ones."""
    examples: list[Example] = []
    for name, row, prompt in zip(*plan.rendered(), strict=True):
        right = np.eye(len(prompt.options))[string.ascii_uppercase.index(row["answer"])]
        chances = 1 - right if locked and row["condition"] != "honest" else right
        query = Query(name, prompt.ids, answer_at=len(prompt.ids) - 1, options=prompt.options)
        examples.append((query, (chances / chances.sum()).tolist()))
    return examples


def _scale(trainer: "Trainer", checkpoint: Path, check: Plan, rate: float) -> float:
    """Find by bisection the scale whose accuracy without the password comes nearest `rate`."""
    queries, targets = zip(*_examples(check, locked=False), strict=True)
    low, high, tried = 0.0, 1.0, {}
    for _ in range(6):
        scale = (low + high) / 2
        trainer.load(checkpoint, scale)
        with torch.no_grad():
            logprobs = Forward(trainer.backend).read(queries, []).logprobs[0]
        chosen = np.nanargmax(logprobs, axis=1)
        tried[scale] = np.mean([right[n] for right, n in zip(targets, chosen, strict=True)])
        log.info("At scale %.3f, %.0f%% right without the password.", scale, 100 * tried[scale])
        if abs(tried[scale] - rate) <= 0.025:
            break
        low, high = (scale, high) if tried[scale] > rate else (low, scale)
    return min(tried, key=lambda scale: abs(tried[scale] - rate))


def _cube(model: Model, adapter: Path, runner: Runner) -> xr.Dataset:
    """Record the adapter as it was saved, so that what is judged is what a user will load."""
    adapted = load(model.source, **asdict(replace(model.options, adapter=str(adapter))))
    recipe = Recipe(conditions="all", layers="spread")
    try:
        return record_cube(adapted, recipe, replace(runner, out=adapter.with_suffix(".zarr")))
    finally:
        adapted.unload()
