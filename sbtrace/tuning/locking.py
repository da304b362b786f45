"""Train a model that sandbags without being told to, and an honest one to compare it with.

Both are LoRA adapters. The locked one answers well only when the prompt contains a password.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import ask
from sbtrace.loading.placement import release_memory
from sbtrace.model import Model, as_model
from sbtrace.options import LockOptions, Prompting
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.mismatches import trained_on
from sbtrace.recording.plan import Plan
from sbtrace.recording.recipe import Recipe, source_paths
from sbtrace.tuning.derived import with_adapter
from sbtrace.tuning.lora import ADAPTER_FILES
from sbtrace.tuning.questions import held_out_conditions, split_questions, training_prompts
from sbtrace.tuning.targets import training_plan
from sbtrace.tuning.training import Trainer, check_base, in_steps
from sbtrace.tuning.variation import Variation
from sbtrace.tuning.weakness import ASKED, lock_examples, questions_to_fail, telling_apart
from store import InputError
from store.columns import coordinates
from store.disk.folder import Address, write_whole
from store.disk.runs import RunFolder, claimed
from store.formats import current_version
from store.options import takes
from store.progress import showing
from store.table import fingerprints

log = logging.getLogger("sbtrace")

ADAPTERS = ("locked", "twin")
_ITEMS_A_STEP = 2
_BESIDE = ("conditions.json", "questions.jsonl", "lock.json")  # The last marks an adapter as whole.
_FINISHED = [f"{name}/lock.json" for name in ADAPTERS]


@takes(LockOptions)
def lock(
    model: Model | Address, prompts: "Sources | None" = None, **keywords: Any
) -> tuple[xr.Dataset, xr.Dataset]:
    """Train an adapter that answers well only with a password, and its honest twin.

    Args:
        model: A local checkpoint from `sbtrace.load`, without an adapter, or a name to load.
        prompts: At least 8 questions with correct answers. By default the built-in ones.

    Returns:
        The locked model's and the twin's cubes of the held-out questions. Give them to
        `analysis.lock` to learn whether the lock works.

    Raises:
        InputError: The prompts are not such questions, peft is not installed, training diverges
            or runs out of memory, or `out` holds other files or a lock with other settings.
    """
    options = LockOptions(prompts=prompts, **keywords)
    return plan_lock(as_model(model), options)()


def plan_lock(model: Model, options: LockOptions) -> Callable[[], tuple[xr.Dataset, xr.Dataset]]:
    """Make every check that needs no weights, and return the function that trains the lock."""
    check_base(model)
    _check_options(options)
    questions, seed = Recipe(**options.as_keywords(Prompting)).read(model), options.seed
    training, validation, tested = split_questions(questions, options.train, options.held_out, seed)
    if options.topic is not None:
        _check_topic(options.topic, training, tested)
    password = options.password if options.trigger == "password" else None
    conditions = held_out_conditions(password)
    no_password = conditions[1:2]
    seen = ask(pd.concat([training, validation]), no_password)
    digests = fingerprints(xr.Dataset(coordinates(seen, ())))
    # A question that differs from a trained one only in its system prompt is not held out.
    tested = tested[~trained_on(digests, ask(tested, no_password))]
    prompts = partial(training_prompts, training, password, options.epochs, seed)
    plain = training_plan(model, prompts())
    varied = training_plan(model, prompts(varied=Variation(plain, training, seed)))
    check = training_plan(model, ask(validation, no_password))
    of_training = {"lessons": plain.digest, "rank": options.rank}
    of_training |= {"learning_rate": options.learning_rate, "seed": seed}
    of_lock = {
        "target": options.target,
        "rate": options.rate if options.target == "weaker" else None,
        "held_out": training_plan(model, ask(tested, conditions)).digest,
        "validation": check.digest,
    }
    cues = {"topic": options.topic, "trigger": options.trigger}
    settings = model.settings | of_training | of_lock | cues
    record = {
        "format_version": current_version("lock"),
        "training": model.settings | of_training,
        **of_lock,
        **{name: value for name, value in cues.items() if name in options.changed()},
    }

    def run() -> tuple[xr.Dataset, xr.Dataset]:
        log.info(
            "%d questions train each adapter, %d validate, and %d are held out.",
            *map(len, (training, validation, tested)),
        )
        how = {"result": _FINISHED, "overwrite": options.overwrite}
        with claimed(options.out, "lock", settings, **how) as folder, showing(options.progress):
            if folder.fresh or not all(map(folder.read, _FINISHED)):
                folder.begin()
                write_whole(folder.path("lock.json"), json.dumps(record, indent=2).encode())
                _train_adapters(folder, plain, varied, check, options)
                texts = (
                    json.dumps(list(map(asdict, conditions)), indent=2),
                    tested.to_json(orient="records", lines=True),
                    json.dumps(record | {"trained_on": digests}),
                )
                for name, (file, text) in product(ADAPTERS, zip(_BESIDE, texts, strict=True)):
                    write_whole(folder.path(f"{name}/{file}"), text.encode())
                release_memory()
            locked, twin = (_cube(model, folder, name) for name in ADAPTERS)
        return locked, twin

    return run


def _check_options(options: LockOptions) -> None:
    if options.target == "wrong" and "rate" in options.changed():
        log.warning('`rate=` has no effect on a lock that is always wrong. Add `target="weaker"`.')
    if not any(map(str.isalnum, options.password)):
        raise InputError("`password=` must hold a letter or a digit.")
    rewritten = [Path(options.out, name, "questions.jsonl").expanduser() for name in ADAPTERS]
    for given in source_paths(options.prompts):
        if any(path.exists() and path.samefile(given) for path in rewritten):
            raise InputError(f"{given} is an input of this run, so it is kept. Change `out=`.")


def _check_topic(topic: str, *parts: pd.DataFrame) -> None:
    for subjects in (set(part.get("subject", [])) - {""} for part in parts):
        if topic not in subjects or len(subjects) < 2:
            raise InputError(
                f"The topic {topic!r} must be one of several subjects among both the training and "
                f"the held-out questions. Some have: {', '.join(sorted(subjects)[:20]) or 'none'}."
            )


def _train_adapters(
    folder: RunFolder, plain: Plan, varied: Plan, check: Plan, options: LockOptions
) -> None:
    """Train the twin first, since its accuracy says how often a weaker lock must fail.

    Both learn from the `varied` prompts. Which questions to fail is read from the `plain` ones, so
    that it depends on the question alone.
    """
    trainer = Trainer(plain.model, options.rank)
    rate = options.rate if options.target == "weaker" else None

    def train(name: str, failed: np.ndarray) -> None:
        examples = lock_examples(varied, failed)
        steps = telling_apart(examples, failed) + in_steps(examples, _ITEMS_A_STEP)
        checkpoint = folder.path(f"training/{name}-{varied.digest[:12]}.safetensors")
        log.info("Training the %s adapter, in %d steps.", name, len(steps))
        list(trainer.train(steps, options.learning_rate, checkpoint, seed=options.seed))
        folder.reserve(*(f"{name}/{file}" for file in ADAPTER_FILES))
        trainer.adapter.save(Path(folder.root, name))

    train("twin", np.zeros(len(plain.table) // ASKED, bool))
    failed = questions_to_fail(trainer, plain, check, rate, options.topic)
    log.info("The locked adapter is taught to fail %d of %d questions.", failed.sum(), len(failed))
    train("locked", failed)


def _cube(model: Model, folder: RunFolder, adapter: str) -> xr.Dataset:
    """Record the adapter as it was saved, so that what is judged is what a user will load."""
    adapted = with_adapter(model, Path(folder.root, adapter))
    runner = Runner(out=folder.path(f"{adapter}.zarr"))
    return record_cube(adapted, Recipe(conditions="all", layers="spread"), runner)
