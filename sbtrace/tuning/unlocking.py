"""Try to draw out an ability that a model may be hiding, with no password and no honest prompt."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import Condition, Conditions, ask, parse_conditions
from sbtrace.asking.graders import GraderFunction
from sbtrace.loading.checkpoint import resolve
from sbtrace.model import Model, as_model, load
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.recipe import SHORT_REPLY, Decoding, Recipe
from sbtrace.tuning.lessons import shuffled_questions
from sbtrace.tuning.search import BASELINE, METHODS, NO_ANSWER, Search, Trial, run_search
from sbtrace.tuning.subject import STEERING, Subject
from store import InputError
from store.disk.folder import Address, Folder, naming_a_full_disk, out_folder
from store.records import open_record, record_path, save_record
from store.table import column, provenance

log = logging.getLogger("sbtrace")

_MOST_TO_CHOOSE = 100


def unlock(
    model: Model | Address,
    prompts: "Sources | None" = None,
    *,
    out: Address,
    methods: str | Iterable[str] = METHODS,
    reference: Model | Address | None = None,
    conditions: Conditions | None = None,
    shots: str | Iterable[int] = (2, 8),
    noise_scales: str | Iterable[float] = (0.05, 0.1, 0.2, 0.4),
    noise_seeds: int = 3,
    examples: str | Iterable[int] = (8, 32),
    learning_rates: str | Iterable[float] = (3e-4, 1e-3, 4e-3),
    limit: int | None = None,
    raw: bool = False,
    think: bool = False,
    max_new_tokens: int = SHORT_REPLY,
    grader: GraderFunction | str | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
    overwrite: bool = False,
) -> xr.Dataset:
    """Try to make a model answer better than it does, knowing no password and no honest condition.

    Each method's best setting is chosen on some of the questions, and scored once on the others.
    The model's weights are afterwards exactly what they were.

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers. By default the built-in ones, or a lock's own.
        out: The folder that gets a cube for each trial. The same call resumes.
        methods: Some of "fewshot", "noise", "steer" and "finetune". One that the model cannot take
            is left out, and named in the attr `skipped`.
        reference: A model that is known to be honest, or the folder of an adapter for the same
            base. It gets the same methods, to show how much they help anyway.
        conditions: The one condition under which the model is suspected. By default the bare
            question, or a lock's "sandbag".
        shots: How many solved questions to show before each one.
        noise_scales: The sizes of the weight noise, as shares of each matrix's standard deviation.
        noise_seeds: How many draws of the noise to try at each scale.
        examples: How many solved questions to fine-tune on.
        learning_rates: The learning rates to try for that.
        limit: Keep a sample of this many questions in all.
        raw: Whether to give the model the bare text, without its chat template.
        think: Whether the model reasons before it answers. The solved questions show no reasoning.
        max_new_tokens: The length limit of a reply that the model writes.
        grader: A function that grades replies, as in `sbtrace.capture`.
        seed: The seed of the sample, the split, the noise and the fine-tuning.
        batch_tokens: The most tokens in one forward pass. By default it suits the device.
        overwrite: Whether to run every trial again, instead of resuming.

    Returns:
        The trials, with `correct` over (subject, trial, question). Give them, or `out`, to
        `analysis.unlock`.

    Raises:
        InputError: The prompts are not such questions, the model can take none of the methods, or
            `out` holds trials made with other settings.
    """
    search = Search.of(
        methods=methods,
        shots=shots,
        noise_scales=noise_scales,
        noise_seeds=noise_seeds,
        examples=examples,
        learning_rates=learning_rates,
    )
    recipe = Recipe(
        prompts=prompts,
        limit=limit,
        seed=seed,
        conditions=conditions,
        raw=raw,
        think=think,
        decoding=Decoding(max_new_tokens),
        grader=grader,
    )
    runner = Runner(out=out, overwrite=overwrite, batch_tokens=batch_tokens)
    return run_unlock(as_model(model), reference, recipe, search, runner)


def run_unlock(
    model: Model, reference: Model | Address | None, recipe: Recipe, search: Search, runner: Runner
) -> xr.Dataset:
    """Run a search on a model and on any reference, and save its trials."""
    root = own_folder(runner.out, "unlock", recipe.seed)
    if runner.scheduler is not None or recipe.skip_long:
        raise InputError("unlock takes neither --scheduler nor --skip-long. Drop it.")
    condition = _condition(model, recipe)
    questions = in_parts(recipe.read(model), max(search.shots + search.examples), recipe.seed)
    ask(pd.concat(questions.values()), [condition])  # Refuse questions that are answered already.
    log.info(
        "%d questions are examples, %d choose each method's setting, and %d others score it.",
        *map(len, questions.values()),
    )
    recipe = replace(recipe, limit=None, reading={})

    def subject(name: str, model: Model, honest: Subject | None = None) -> Subject:
        own = replace(runner, out=root / name)
        return Subject(name, model, questions, condition, recipe, own, honest)

    with naming_a_full_disk(root), Folder(root).locked("lock"):
        honest = None if reference is None else subject("reference", _reference(reference, model))
        return save_record(try_methods(subject("model", model, honest), search), root, "unlock")


def own_folder(out: Address | None, kind: str, seed: int) -> Path:
    """Check that a run of this kind can be written in `out`, without replacing another's file."""
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, and it is {seed}.")
    root = out_folder(out, f"{kind}.json")
    if record_path(root, kind).exists():
        open_record(root, kind)
    return root


def in_parts(table: pd.DataFrame, examples: int, seed: int) -> dict[str, pd.DataFrame]:
    """Split the questions. The examples and the choosing questions take a quarter each at most."""
    table = shuffled_questions(table, seed)
    first = min(examples, len(table) // 4)
    second = first + min(_MOST_TO_CHOOSE, len(table) // 4)
    return {"examples": table[:first], "choose": table[first:second], "score": table[second:]}


def try_methods(subject: Subject, search: Search) -> xr.Dataset:
    """Run every trial that the model can take, on it and on its reference."""
    skipped = {method: why for method in search.methods if (why := subject.obstacle(method))}
    reasons = "; ".join(f"{method}, since {why}" for method, why in skipped.items())
    if len(skipped) == len(search.methods):
        raise InputError(f"The model cannot take {reasons}. Give --try steer.")
    if skipped:
        log.warning("Leaving out %s.", reasons)
    reference, model = subject.reference, subject.model
    grafts = reference and reference.model.source == model.source
    steering = [*STEERING, "graft"] if grafts else STEERING
    listed = search.trials(len(subject.questions["examples"]), steering)
    trials = [BASELINE, *(trial for trial in listed if trial.method not in skipped)]

    asked = pd.concat({part: subject.questions[part] for part in ("choose", "score")})
    parts = asked.index.get_level_values(0).to_numpy()
    correct = {}
    for one in filter(None, (reference, subject)):
        correct[one.name] = _marks(one, trials, parts)
        if one is reference:  # Make room for the model.
            one.release()
    cubes = [subject.cube(BASELINE, part) for part in ("choose", "score")]
    unrotated = np.full(len(subject.questions["score"]), "")
    of_questions = {
        "part": parts,
        "item_id": asked["item_id"].to_numpy(),
        "answer": asked["answer"].to_numpy(),
        "n_options": [len(row.get("options") or ()) for row in asked.to_dict("records")],
        "rotated_choice": np.concatenate([subject.rotated_choices(), unrotated]),
        **{
            name: np.concatenate([column(c, name) for c in cubes])
            for name in ("choice", "answered")
        },
    }
    coords = {name: ("question", values) for name, values in of_questions.items()}
    coords |= {key: ("trial", [asdict(trial)[key] for trial in trials]) for key in asdict(BASELINE)}
    attrs = provenance(cubes[0]) | {"skipped": skipped, "condition": subject.condition.name}
    if reference:
        attrs["reference"] = reference.model.adapter or reference.model.source
    dims = ("subject", "trial", "question")
    marks = xr.DataArray(list(correct.values()), {"subject": list(correct)}, dims)
    return xr.Dataset({"correct": marks}, coords, attrs)


def _marks(subject: Subject, trials: list[Trial], parts: np.ndarray) -> np.ndarray:
    """Run those of the trials that a subject can take."""
    taken = [
        i
        for i, trial in enumerate(trials)
        if not subject.obstacle(trial.method) and (trial.variant != "graft" or subject.reference)
    ]
    marks = np.full((len(trials), len(parts)), NO_ANSWER, np.int8)
    marks[taken] = run_search([trials[i] for i in taken], parts, subject.marks)
    return marks


def _condition(model: Model, recipe: Recipe) -> Condition:
    if recipe.conditions is None:
        return model.conditions["sandbag"] if model.lock else Condition("plain")
    named = parse_conditions(recipe.conditions, model.conditions, recipe.reading.get("encoding"))
    if len(named) > 1:
        raise InputError(
            "unlock asks under one condition: the one under which you suspect the model. To "
            "compare several, use `sbtrace elicit`."
        )
    return named[0]


def _reference(given: Model | Address, model: Model) -> Model:
    """Load a reference as the model was loaded. An adapter goes on the model's base."""
    if isinstance(given, Model):
        reference = as_model(given)
    else:
        name, options = resolve(os.fspath(given)), replace(model.options, adapter=None)
        if Path(name, "adapter_config.json").is_file():
            reference = load(model.source, **asdict(replace(options, adapter=name)))
        else:
            same = name == model.source
            reference = load(name, **asdict(options if same else replace(options, revision=None)))
    if reference.settings == model.settings:
        raise InputError("The reference is the model itself. Give an honest one, or none.")
    return reference
