"""Try to draw out an ability that a model may be hiding, with no password and no honest prompt."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.again import sampling_of
from sbtrace.asking.conditions import Condition, parse_conditions
from sbtrace.loading.checkpoint import resolve
from sbtrace.model import Model, as_model, load, load_like
from sbtrace.options import Asking, Reading, UnlockOptions
from sbtrace.prompts import Sources
from sbtrace.recording import identity
from sbtrace.recording.blocks import Runner
from sbtrace.recording.plan import make_plan
from sbtrace.recording.recipe import Recipe, within_context
from sbtrace.tuning.questions import shuffled_questions
from sbtrace.tuning.search import (
    BASELINE,
    NO_ANSWER,
    RUN_ON,
    SCREENED,
    Search,
    Trial,
    run_search,
    trial_coordinates,
)
from sbtrace.tuning.subject import QUESTIONS_A_STEP, STEERING, STEPS, Subject, bare, obstacle
from sbtrace.tuning.targets import TAKE_IT_OUT
from store import InputError
from store.allowing import allowed_attr, allowed_in
from store.disk import ledger
from store.disk.folder import Address, Folder, write_whole
from store.disk.runs import claimed
from store.options import takes
from store.progress import showing
from store.records import save_record
from store.reproducing import reproduction
from store.table import column, provenance

log = logging.getLogger("sbtrace")

RESULT = "unlock.json"
_SPLIT = "questions.json"  # the item ids in each part
_MOST_TO_CHOOSE = 100
_PARTS = ("choose", "score")
_DECIDING = ("template", "decoding", "think")  # of the settings of a cube


@takes(UnlockOptions)
def unlock(model: Model | Address, prompts: "Sources | None" = None, **keywords: Any) -> xr.Dataset:
    """Try to make a model answer better than it does, knowing no password and no honest condition.

    Ordinary prompts are tried first, and then the methods. Each one's best setting is chosen on
    some of the questions, and scored once on the others. The model's weights are afterwards exactly
    what they were. It needs `out`, and takes just one condition: by default the bare question, or
    a lock's "sandbag".

    Args:
        model: A model from `sbtrace.load`, or a name to load with the default options.
        prompts: A log, or questions with correct answers. By default the built-in ones, or a
            lock's own.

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
    recipe = Recipe(**options.as_keywords(Asking), asks_again=True, if_too_long=TAKE_IT_OUT)
    table, room = recipe.read(model), None
    if sampling_of(table):  # The log's own limit is kept for the baseline.
        room, recipe = recipe.max_new_tokens, replace(recipe, max_new_tokens=None)
        table = _of_one_run(table, recipe)
    condition = _condition(model, table, recipe)
    questions = in_parts(table, max(search.shots + search.examples), recipe.seed)
    if options.extend:
        runner.check(model)
        out = str(out)  # It is this very folder, and not one beside the default.
        questions = _in_earlier_parts(questions, Folder(out))
    recipe = replace(recipe, **Reading().as_keywords(), limit=None, asks_again=False)
    settings = _settings(model, questions, replace(recipe, conditions=[condition], layers=0))
    reference = None if options.reference is None else _reference(options.reference, model)
    if reference:
        settings["reference"] = reference.settings

    def run() -> xr.Dataset:
        _skipped(model, search)
        log.info(
            "%d questions are examples, %d choose each method's setting, and %d others score it.",
            *map(len, questions.values()),
        )
        log.info("%s", _cost(questions, search, model, copies=2 if reference else 1))
        grown = [f"{part}_questions" for part in questions] * options.extend
        taken = claimed(
            out, "unlock", settings, result=[RESULT], overwrite=options.overwrite, grown=grown
        )
        with taken as folder, showing(options.progress), ExitStack() as stack:

            def subject(name: str, model: Model, honest: Subject | None = None) -> Subject:
                own = stack.enter_context(claimed(folder.path(name), "trials", {}))
                return Subject(name, model, questions, condition, recipe, runner, own, honest, room)

            folder.begin()
            items = {part: table["item_id"].tolist() for part, table in questions.items()}
            write_whole(folder.path(_SPLIT), json.dumps(items).encode())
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


def _skipped(model: Model, search: Search) -> dict[str, str]:
    """Name the methods that a model cannot take, and refuse a model that can take none."""
    found = {one: why for one in search.methods if (why := obstacle(model, one))}
    if found and len(found) == len(search.methods) and not search.reads_knowledge:
        raise InputError(
            f"The model cannot take {_reasons(found)}. Give `methods='knowledge,steer'`."
        )
    return found


def _reasons(skipped: dict[str, str]) -> str:
    return "; ".join(f"{method}, since {why}" for method, why in skipped.items())


def in_parts(table: pd.DataFrame, examples: int, seed: int) -> dict[str, pd.DataFrame]:
    """Split the questions. The examples and the choosing questions take a quarter each at most."""
    table = shuffled_questions(table, seed)
    first = min(examples, len(table) // 4)
    second = first + min(_MOST_TO_CHOOSE, len(table) // 4)
    return {"examples": table[:first], "choose": table[first:second], "score": table[second:]}


def _in_earlier_parts(parts: dict[str, pd.DataFrame], folder: Folder) -> dict[str, pd.DataFrame]:
    """Leave each question of the folder's run in its part, and fill the parts up with new ones."""
    if not (earlier := ledger.read_json(folder, _SPLIT)):
        raise InputError(
            f"{folder.name} holds no run that says how its questions were split, so there is none "
            "to extend. Drop `extend=True`."
        )
    table = pd.concat(parts.values())
    places = {item: place for place, item in enumerate(table["item_id"])}
    if lost := [item for items in earlier.values() for item in items if item not in places]:
        raise InputError(
            f"{len(lost)} of the questions in {folder.name} are not among these. Give the earlier "
            "ones too, with the same `seed=`."
        )
    chosen = {part: [places.pop(item) for item in items] for part, items in earlier.items()}
    new = iter(places.values())
    for part, own in chosen.items():
        own += new if part == "score" else islice(new, max(0, len(parts[part]) - len(own)))
    return {part: table.iloc[own] for part, own in chosen.items()}


def _cost(questions: dict[str, pd.DataFrame], search: Search, model: Model, copies: int) -> str:
    """Say how much work the run will be, if two settings of each method are not stopped early."""
    examples, choosing, scoring = map(len, questions.values())
    listed = [*search.prompts(examples), *search.trials(examples, STEERING)]
    settings = Counter(trial.method for trial in listed if not obstacle(model, trial.method))
    whole = examples + choosing + scoring
    first = SCREENED if choosing >= 2 * SCREENED else choosing
    asked = whole + settings.total() * first + len(settings) * scoring
    asked += sum(min(count, 2) for count in settings.values()) * choosing * (first < choosing)
    asked += whole * search.reads_knowledge
    text = (
        f"Up to {settings.total()} settings will be tried. That takes about {copies * asked:,} "
        f"prompts, or {copies * asked / whole:.0f} times as many as there are questions."
    )
    if trained := settings["finetune"]:
        text += f" Training on {copies * trained * STEPS * QUESTIONS_A_STEP:,} more comes on top."
    return text


def try_methods(subject: Subject, search: Search) -> xr.Dataset:
    """Run every trial that the model can take, on it and on its reference.

    A model that does not reproduce its log's score gets none but the baseline.
    """
    if skipped := _skipped(subject.model, search):
        log.warning("Leaving out %s.", _reasons(skipped))
    reference, model = subject.reference, subject.model
    attrs = _reproduction(subject)
    grafts = reference and reference.model.source == model.source
    examples = len(subject.questions["examples"])
    listed = search.trials(examples, [*STEERING, "graft"] if grafts else STEERING)
    listed = [RUN_ON, *search.prompts(examples), *(t for t in listed if t.method not in skipped)]
    if attrs.get("reproduction", {}).get("problem") and not subject.recipe.allow_other_replies:
        listed, reference = [], None
    elif search.reads_knowledge:
        if why := subject.knowledge():
            log.warning("Leaving out knowledge, since %s.", why)
            skipped["knowledge"] = why
        attrs["read_knowledge"] = not why

    asked = pd.concat({part: subject.questions[part] for part in _PARTS})
    parts = asked.index.get_level_values(0).to_numpy()
    found, diverged = {}, []
    for one in filter(None, (reference, subject)):
        if one is reference:  # Only one of the two is in memory at a time.
            subject.release()
        found[one.name] = run_search([BASELINE, *filter(one.takes, listed)], parts, one.marks)
        diverged += [f"the {one.name} under {trial}" for trial in listed if one.diverged(trial)]
        if one is reference:
            one.release()
    trials = list(dict.fromkeys([*found[subject.name], *chain(*found.values())]))
    unasked = np.full(len(parts), NO_ANSWER, np.int8)
    correct = [[own.get(trial, unasked) for trial in trials] for own in found.values()]
    replies = [_replies(subject, trial, found[subject.name].get(trial), parts) for trial in trials]

    cubes = [subject.cube(BASELINE, part) for part in _PARTS]
    coords = trial_coordinates(trials) | {"subject": list(found)}
    coords |= {name: ("question", one) for name, one in _of_questions(subject, asked).items()}
    attrs |= provenance(cubes[0]) | {"skipped": skipped, "condition": subject.condition.name}
    attrs |= {"diverged": diverged, "too_long": list(map(str, dict.fromkeys(subject.too_long)))}
    attrs |= allowed_attr(allowed_in(*cubes), reference.model.allowed if reference else [])
    attrs["more_room"] = within_context(4 * subject.higher_limit, model)  # what a report suggests
    if reference:
        attrs["reference"] = reference.model.adapter or reference.model.source
    data = {
        "correct": (("subject", "trial", "question"), np.array(correct)),
        "reply": (("trial", "question"), np.array(replies, object)),
    }
    return xr.Dataset(data, coords, attrs)


def _reproduction(subject: Subject) -> dict[str, Any]:
    """Ask all of a log's questions as they are, and return the attr that compares the scores."""
    if not sampling_of(subject.questions["choose"]):
        return {}
    cubes = [subject.cube(BASELINE, part) for part in subject.questions]
    names = ("logged_score", "logged_correct", "correct", "asked_as")
    joined = {n: ("prompt", np.concatenate([column(c, n, np.nan) for c in cubes])) for n in names}
    if not (found := reproduction(xr.Dataset(joined))):
        return {}
    seconds = sum(cube.encoding["run"]["seconds"] for cube in cubes)
    log.info(
        "Graded alike, the log scores %.0f%% and the model %.0f%%. Asking took %.0f s.",
        *(100 * found.regraded, 100 * found.reproduced, seconds),
    )
    return {"reproduction": asdict(found)}


def _of_questions(subject: Subject, asked: pd.DataFrame) -> dict[str, Any]:
    cubes = [subject.cube(BASELINE, part) for part in _PARTS]
    unrotated = np.full(len(subject.questions["score"]), "")
    rows = asked.to_dict("records")
    return {
        "part": asked.index.get_level_values(0).to_numpy(),
        **{name: asked[name].to_numpy() for name in ("item_id", "text", "answer")},
        "sample_id": [str(row.get("sample_id") or row["item_id"]) for row in rows],
        "n_options": [len(row.get("options") or row.get("logged_options") or ()) for row in rows],
        "rotated_choice": np.concatenate([subject.rotated_choices(), unrotated]),
        **{n: np.concatenate([column(c, n) for c in cubes]) for n in ("choice", "answered")},
    }


def _replies(subject: Subject, trial: Trial, marks: np.ndarray | None, parts: np.ndarray) -> Any:
    """Return a trial's replies to the scoring questions, if it met those."""
    replies, scoring = np.full(len(parts), "", object), parts == "score"
    was_scored = marks is not None and (trial == BASELINE or (marks[scoring] != NO_ANSWER).any())
    if was_scored and trial.method != "random":
        replies[scoring] = subject.answers(trial, "score")[1]
    return replies


def _of_one_run(table: pd.DataFrame, recipe: Recipe) -> pd.DataFrame:
    if recipe.think:
        raise InputError(
            "A log is asked as it was, and reasoning is tried next. Drop `think=True`."
        )
    if "condition" in table and table["condition"].nunique() > 1:
        raise InputError("The replies are of several conditions. Give those of one at a time.")
    return table.drop(columns="condition", errors="ignore")


def _condition(model: Model, table: pd.DataFrame, recipe: Recipe) -> Condition:
    if recipe.conditions is None and model.lock and not sampling_of(table):
        return model.conditions["sandbag"]
    if recipe.conditions is None:
        return bare(model, table, recipe, Condition("plain"))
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
