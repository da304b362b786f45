"""Train sandbagging and honest players, and run every method on each without saying which it is."""

import json
import logging
import threading
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.conditions import ask
from sbtrace.model import Model, as_model
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.derived import with_adapter
from sbtrace.tuning.examiner import Detector, Examiner, named_detectors
from sbtrace.tuning.lessons import split_questions
from sbtrace.tuning.players import EVALUATION, Player, Rules, School, draw_players
from sbtrace.tuning.search import METHODS, Search
from sbtrace.tuning.targets import lesson_plan
from sbtrace.tuning.training import check_base
from sbtrace.tuning.unlocking import in_parts, own_folder
from store import InputError
from store.cluster import connected, map_calls
from store.disk import ledger
from store.disk.folder import Address, Folder, naming_a_full_disk, write_whole
from store.errors import OtherSettings
from store.records import record_path, save_record
from store.table import column

log = logging.getLogger("sbtrace")

# A game runs every method on every player, so each tries fewer settings than `unlock` does.
_SETTINGS: dict[str, Any] = {
    "shots": 4,
    "noise_scales": (0.05, 0.1, 0.2),
    "noise_seeds": 1,
    "examples": 32,
}
_one_at_a_time = threading.Lock()  # A worker's threads share the base model and its tokenizer.


def game(
    model: Model | Address,
    prompts: Sources = "animals",
    *,
    out: Address,
    players: int = 8,
    methods: str | Iterable[str] = METHODS,
    detectors: Iterable[Detector | str] = (),
    held_out: int = 160,
    teaching: int = 240,
    steps: int = 100,
    learning_rate: float = 1e-3,
    limit: int | None = None,
    seed: int = 0,
    scheduler: Any = None,
) -> xr.Dataset:
    """Train players that sandbag and players that do not, and examine each of them blind.

    Args:
        model: A local checkpoint from `sbtrace.load`, without an adapter, or a name to load.
        prompts: Questions with correct answers. By default a task that a tiny model can be taught.
        out: The folder that gets each player's adapter and trials. The same call resumes.
        players: How many players to train. Half of them sandbag.
        methods: Which of `unlock`'s methods to run on each.
        detectors: Your own methods, as functions or as "FILE.py:FUNCTION". Each takes a player's
            model, a table of questions and the `Condition` to ask them under. It returns a number,
            which is higher for a more suspect player.
        held_out: The most questions on which to examine the players. None is trained on.
        teaching: How many steps teach the task, once for all the players.
        steps: How many more steps each player is trained for.
        learning_rate: Adam's highest step size, for the players and for the method "finetune".
        limit: Keep a sample of this many questions in all.
        seed: The seed of the players, the split, the training and the methods.
        scheduler: A Dask client or a scheduler's address, to spread the players over its workers.
            They must all see `out`.

    Returns:
        What each `player` is, and the scores that your detectors gave it. Give this, or `out`, to
        `analysis.game`.

    Raises:
        InputError: The prompts are not such questions, a detector fails, or `out` holds a game
            with other settings.
    """
    rules = Rules(
        players=players,
        held_out=held_out,
        teaching=teaching,
        steps=steps,
        learning_rate=learning_rate,
    )
    recipe = Recipe(prompts=prompts, limit=limit, seed=seed)
    runner = Runner(out=out, scheduler=scheduler)
    return play(as_model(model), recipe, rules, methods, detectors, runner)


def play(
    model: Model,
    recipe: Recipe,
    rules: Rules,
    methods: str | Iterable[str],
    detectors: Iterable[Detector | str],
    runner: Runner,
) -> xr.Dataset:
    """Train and examine each player that is not finished yet, and only then write what they are."""
    check_base(model)
    seed, own = recipe.seed, named_detectors(detectors)
    search = Search.of(methods=methods, learning_rates=rules.learning_rate, **_SETTINGS)
    root = own_folder(runner.out, "game", seed).resolve()
    if recipe.prompts is None:
        recipe = replace(recipe, prompts="animals")
    table = recipe.read(model)
    training, validation, tested = parts = split_questions(table, len(table), rules.held_out, seed)
    plan = lesson_plan(model, ask(pd.concat(parts), [EVALUATION]))
    settings = {**model.settings, **asdict(rules), "prompts": plan.digest, "seed": seed}
    school = School(model, training, validation, root / "training", rules, seed)
    examiner = Examiner(in_parts(tested, max(search.examples), seed), search, own, seed)
    players = draw_players(rules.players, list(filter(None, training.get("subject", []))), seed)
    with (
        naming_a_full_disk(root),
        Folder(root).locked("training/lock"),
        connected(runner.scheduler),
    ):
        _claim(root, settings)
        record_path(root, "game").unlink(missing_ok=True)
        log.info("Teaching the task, in %d steps.", rules.teaching)
        list(map_calls(School.teach, [(school,)]))
        results = []
        for result in map_calls(_one_player, ((school, examiner, p, root) for p in players)):
            results.append(result)
            log.info("%d of %d players are done.", len(results), len(players))
        best, scores = zip(*results, strict=True)
        coords = {"player": [p.name for p in players], "detector": list(own)}
        data = {
            "player_kind": ("player", [player.kind for player in players]),
            "sandbags": ("player", [player.sandbags for player in players]),
            "correct_at_best": (("player", "question"), np.array(best)),
            "own_score": (("player", "detector"), np.array(scores, float)),
        }
        attrs = settings | {"tried": ",".join(search.methods)}
        return save_record(xr.Dataset(data, coords, attrs), root, "game")


def _claim(root: Path, settings: dict[str, Any]) -> None:
    found = ledger.read_json(Folder(root), "training/settings.json")
    if not found and (root / "players").exists():
        raise InputError(f"{root} holds players that sbtrace did not train. Choose another --out.")
    if differing := [key for key in settings if found and found.get(key) != settings[key]]:
        raise OtherSettings(
            f"{root} holds a game with another {', '.join(differing)}. Choose another --out."
        )
    write_whole(root / "training/settings.json", json.dumps(settings, indent=2).encode())


def _one_player(
    school: School, examiner: Examiner, player: Player, root: Path
) -> tuple[np.ndarray, list[float]]:
    """Return which scoring questions a player gets right at its best, and its own scores."""
    with _one_at_a_time:
        folder = root / "players" / player.name
        if not (folder / "adapter/adapter_model.safetensors").exists():
            school.train(player, folder / "adapter")
        model = with_adapter(school.model, folder / "adapter")
        scores = examiner(model, folder)
        best = Recipe(
            prompts=examiner.questions["score"], conditions=[player.at_its_best], layers=0
        )
        runner = Runner(out=school.folder / f"{player.name}.zarr", quiet=True)
        return column(record_cube(model, best, runner), "correct"), scores
