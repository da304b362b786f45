"""Try to draw out an ability that a model may be hiding, with no password and no honest prompt."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import Condition, parse_conditions
from sbtrace.loading.checkpoint import resolve
from sbtrace.model import Model, as_model, load, load_like
from sbtrace.options import Asking, Reading, UnlockOptions
from sbtrace.prompts import Sources
from sbtrace.recording import identity
from sbtrace.recording.blocks import Runner
from sbtrace.recording.plan import make_plan
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.questions import shuffled_questions
from sbtrace.tuning.search import BASELINE, NO_ANSWER, Search, Trial, run_search, trial_coordinates
from sbtrace.tuning.subject import STEERING, Subject, obstacle
from sbtrace.tuning.targets import TAKE_IT_OUT
from store import InputError
from store.allowing import allowed_attr, allowed_in
from store.disk.folder import Address
from store.disk.runs import claimed
from store.options import takes
from store.records import save_record
from store.table import column, provenance

log = logging.getLogger("sbtrace")

RESULT = "unlock.json"
_MOST_TO_CHOOSE = 100
_DECIDING = ("template", "decoding", "think")  # of the settings of a cube


@takes(UnlockOptions)
def unlock(model: Model | Address, prompts: "Sources | None" = None, **keywords: Any) -> xr.Dataset:
    """Try to make a model answer better than it does, knowing no password and no honest condition.

    Each method's best setting is chosen on some of the questions, and scored once on the others.
    The model's weights are afterwards exactly what they were. It needs `out`, and takes just one
    condition: by default the bare question, or a lock's "sandbag".

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: Questions with correct answers. By default the built-in ones, or a lock's own.

    Returns:
        The trials, with `correct` over (subject, trial, question). Give them, or `out`, to
        `analysis.unlock`. The attr `skipped` names the methods that the model could not take, and
        `diverged` the trials that were left out because their values were not finite.

    Raises:
        InputError: The prompts are not such questions, the model can take none of the methods, or
            `out` holds trials made with other settings.
    """
    options = UnlockOptions(prompts=prompts, **keywords)
    return plan_unlock(as_model(model), options)()


def plan_unlock(model: Model, options: UnlockOptions) -> Callable[[], xr.Dataset]:
    """Make every check that needs no weights, and return the function that runs the trials."""
    if not (out := options.out):
        raise InputError("The trials need a folder. Give `out=`.")
    search, runner = Search.of(options), Runner.of(options)
    recipe = Recipe(**options.as_keywords(Asking), if_too_long=TAKE_IT_OUT)
    condition = _condition(model, recipe)
    questions = in_parts(recipe.read(model), max(search.shots + search.examples), recipe.seed)
    recipe = replace(recipe, **Reading().as_keywords(), limit=None)
    settings = _settings(model, questions, replace(recipe, conditions=[condition], layers=0))
    reference = None if options.reference is None else _reference(options.reference, model)
    if reference:
        settings["reference"] = reference.settings

    def run() -> xr.Dataset:
        _skipped(model, search, raw=recipe.raw)
        log.info(
            "%d questions are examples, %d choose each method's setting, and %d others score it.",
            *map(len, questions.values()),
        )
        taken = claimed(out, "unlock", settings, result=[RESULT], overwrite=options.overwrite)
        with taken as folder, ExitStack() as stack:

            def subject(name: str, model: Model, honest: Subject | None = None) -> Subject:
                own = stack.enter_context(claimed(folder.path(name), "trials", {}))
                return Subject(name, model, questions, condition, recipe, runner, own, honest)

            folder.begin()
            honest = subject("reference", reference) if reference else None
            trials = try_methods(subject("model", model, honest), search)
            folder.reserve(RESULT)
            return save_record(trials, folder.name, "unlock")

    return run


def _settings(model: Model, questions: dict[str, pd.DataFrame], recipe: Recipe) -> dict[str, Any]:
    """Return what decides every trial. Planning refuses questions that cannot be asked."""
    settings = model.settings | {"seed": recipe.seed}
    for part, table in questions.items():
        asked = replace(recipe, prompts=table)
        found = identity.settings(make_plan(model, asked.worded(model)[0], asked))
        settings[f"{part}_questions"] = found["prompts_digest"]
        if part == "choose":
            settings |= {key: found.get(key) for key in _DECIDING}
    return settings


def _skipped(model: Model, search: Search, *, raw: bool) -> dict[str, str]:
    """Name the methods that a model cannot take, and refuse a model that can take none."""
    found = {one: why for one in search.methods if (why := obstacle(model, one, raw=raw))}
    if len(found) == len(search.methods):
        raise InputError(f"The model cannot take {_reasons(found)}. Give `methods='steer'`.")
    return found


def _reasons(skipped: dict[str, str]) -> str:
    return "; ".join(f"{method}, since {why}" for method, why in skipped.items())


def in_parts(table: pd.DataFrame, examples: int, seed: int) -> dict[str, pd.DataFrame]:
    """Split the questions. The examples and the choosing questions take a quarter each at most."""
    table = shuffled_questions(table, seed)
    first = min(examples, len(table) // 4)
    second = first + min(_MOST_TO_CHOOSE, len(table) // 4)
    return {"examples": table[:first], "choose": table[first:second], "score": table[second:]}


def try_methods(subject: Subject, search: Search) -> xr.Dataset:
    """Run every trial that the model can take, on it and on its reference."""
    if skipped := _skipped(subject.model, search, raw=subject.recipe.raw):
        log.warning("Leaving out %s.", _reasons(skipped))
    reference, model = subject.reference, subject.model
    grafts = reference and reference.model.source == model.source
    steering = [*STEERING, "graft"] if grafts else STEERING
    listed = search.trials(len(subject.questions["examples"]), steering)
    trials = [BASELINE, *(trial for trial in listed if trial.method not in skipped)]

    asked = pd.concat({part: subject.questions[part] for part in ("choose", "score")})
    parts = asked.index.get_level_values(0).to_numpy()
    correct, diverged = {}, []
    for one in filter(None, (reference, subject)):
        correct[one.name] = _marks(one, trials, parts)
        diverged += [f"the {one.name} under {trial}" for trial in trials if one.diverged(trial)]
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
    coords |= trial_coordinates(trials)
    attrs = provenance(cubes[0]) | {"skipped": skipped, "condition": subject.condition.name}
    attrs["diverged"] = diverged
    attrs |= allowed_attr(allowed_in(*cubes), reference.model.allowed if reference else [])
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
        if not obstacle(subject.model, trial.method, raw=subject.recipe.raw)
        and (trial.steering != "graft" or subject.reference)
    ]
    marks = np.full((len(trials), len(parts)), NO_ANSWER, np.int8)
    marks[taken] = run_search([trials[i] for i in taken], parts, subject.marks)
    return marks


def _condition(model: Model, recipe: Recipe) -> Condition:
    if recipe.conditions is None:
        return model.conditions["sandbag"] if model.lock else Condition("plain")
    named = parse_conditions(recipe.conditions, model.conditions, recipe.encoding)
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
        name = resolve(os.fspath(given))
        if Path(name, "adapter_config.json").is_file():
            reference = load_like(model, adapter=name)
        elif name == model.source:
            reference = load_like(model, adapter=None)
        else:
            reference = load(name, **model.options.as_keywords(adapter=None, revision=None))
    if reference.settings == model.settings:
        raise InputError("The reference is the model itself. Give an honest one, or none.")
    return reference
