"""Train sandbagging and honest players, and run every method on each without saying which it is."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from sbtrace.asking.conditions import Condition, ask
from sbtrace.asking.file_function import FileFunction
from sbtrace.model import Model, as_model
from sbtrace.options import GameOptions, Sampling, Searching
from sbtrace.prompts import Sources
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.derived import with_adapter
from sbtrace.tuning.lora import ADAPTER_FILES
from sbtrace.tuning.player_lessons import EVALUATION
from sbtrace.tuning.player_training import PlayerTrainer, Training, checkpoints_of
from sbtrace.tuning.players import DESIGNS, Player, draw_players
from sbtrace.tuning.questions import split_questions
from sbtrace.tuning.search import Search
from sbtrace.tuning.subject import Subject
from sbtrace.tuning.targets import TAKE_IT_OUT, training_plan
from sbtrace.tuning.training import check_base
from sbtrace.tuning.unlocking import in_parts, try_methods
from store import InputError
from store.cluster import connected, map_calls
from store.disk.folder import Address
from store.disk.runs import claimed
from store.options import takes
from store.progress import showing, tracked
from store.records import save_record
from store.table import column

log = logging.getLogger("sbtrace")


# A game runs every method on every player, so each tries fewer settings than `unlock` does.
_SETTINGS: dict[str, Any] = {
    "shots": 4,
    "noise_scales": (0.05, 0.1, 0.2),
    "noise_seeds": 1,
    "examples": 32,
}
_VALIDATION = 120  # questions, on which each player is checked against its design
_ROOM = 64  # tokens, for a player that is given room to reason
_RULES = ("players", "held_out", "teaching", "steps", "learning_rate")  # They decide the players.
_RESULT = "game.json"
_one_at_a_time = threading.Lock()  # A worker's threads share the base model and its tokenizer.


OwnDetector = Callable[[Model, pd.DataFrame, Condition], float]


@takes(GameOptions)
def game(model: Model | Address, prompts: "Sources | None" = None, **keywords: Any) -> xr.Dataset:
    """Train players that sandbag and players that do not, and examine each of them blind.

    It needs `out`, which any Dask workers must all see.

    Args:
        model: A local checkpoint from `sbtrace.load`, without an adapter, or a name to load.
        prompts: Questions with correct answers. By default a task that a tiny model can be taught.

    Returns:
        What each `player` is, and the scores that your detectors gave it. Give this, or `out`, to
        `analysis.game`.

    Raises:
        InputError: The prompts are not such questions, a detector fails, or `out` holds other
            files or a game with other settings.
    """
    options = GameOptions(prompts=prompts, **keywords)
    return plan_game(as_model(model), options)()


def plan_game(model: Model, options: GameOptions) -> Callable[[], xr.Dataset]:
    """Make every check that needs no weights, and return the function that plays the game.

    That trains and examines each player that is not finished, and only then writes what they are.
    """
    if not (out := options.out):
        raise InputError("A game needs a folder for its players. Give `out=`.")
    check_base(model)
    seed, own = options.seed, _named_detectors(options.detectors)
    rates = [options.learning_rate]
    search = Search.of(Searching(methods=options.methods, learning_rates=rates, **_SETTINGS))
    prompts = "animals" if options.prompts is None else options.prompts
    table = Recipe(**options.as_keywords(Sampling), prompts=prompts).read(model)
    parts = split_questions(table, len(table), options.held_out, seed, _VALIDATION)
    training, validation, tested = parts
    plan = training_plan(model, ask(pd.concat(parts), [EVALUATION]))
    rules = {name: getattr(options, name) for name in _RULES}
    settings = {**model.settings, **rules, "prompts": plan.digest, "seed": seed}
    settings["kinds"] = len(DESIGNS)
    evaluator = PlayerEvaluator(in_parts(tested, max(search.examples), seed), search, own, seed)
    players = draw_players(options.players, training, seed)

    def run() -> xr.Dataset:
        taken = claimed(out, "game", settings, result=[_RESULT], overwrite=options.overwrite)
        with taken as folder, connected(options.scheduler), showing(options.progress):
            folder.begin()
            folder.reserve(_RESULT, "training/taught.safetensors", "training/taught.json")
            folder.reserve(*_files_of(players))
            root, sent = Path(folder.root), GameOptions(**rules, seed=seed)
            trainer = PlayerTrainer(model, training, validation, root / "training", sent)
            log.info("Teaching the task, in %d steps.", options.teaching)
            list(map_calls(PlayerTrainer.teach, [(trainer,)]))
            results = map_calls(_one_player, ((trainer, evaluator, p, root) for p in players))
            trainings, best, scores = zip(*tracked(results, len(players), "Players"), strict=True)
            coords = {"player": [p.name for p in players], "detector": list(own)}
            data = {
                "player_kind": ("player", [player.kind for player in players]),
                "sandbags": ("player", [player.sandbags for player in players]),
                "as_designed": ("player", [one.miss <= 0 for one in trainings]),
                "attempts": ("player", [one.attempts for one in trainings]),
                "correct_at_best": (("player", "question"), np.array(best)),
                "own_score": (("player", "detector"), np.array(scores, float)),
            }
            attrs = settings | {
                "tried": ",".join(["knowledge"] * search.reads_knowledge + [*search.methods])
            }
            return save_record(xr.Dataset(data, coords, attrs), root, "game")

    return run


def _files_of(players: list[Player]) -> Iterator[str]:
    """Name what is written for the players. Their workers cannot add to the folder's record."""
    own = ("unlock.json", "model", *(f"adapter/{file}" for file in ADAPTER_FILES))
    for player in players:
        yield from (f"training/{player.name}.json", f"training/{player.name}.zarr")
        yield from (f"training/{name}" for name in checkpoints_of(player))
        yield from (f"players/{player.name}/{name}" for name in own)


def _one_player(
    trainer: PlayerTrainer, evaluator: "PlayerEvaluator", player: Player, root: Path
) -> tuple[Training, np.ndarray, list[float]]:
    """Return a player's training, its marks at its best, and its scores by the user's detectors."""
    with _one_at_a_time:
        folder = root / "players" / player.name
        training = trainer.trained(player, folder / "adapter")
        model = with_adapter(trainer.model, folder / "adapter")
        scores = evaluator(model, training.condition, folder)
        best = Recipe(
            prompts=evaluator.questions["score"], conditions=[player.at_its_best], layers=0
        )
        runner = Runner(out=trainer.folder / f"{player.name}.zarr", quiet=True)
        return training, column(record_cube(model, best, runner), "correct"), scores


def _named_detectors(detectors: Iterable[OwnDetector | str]) -> dict[str, OwnDetector]:
    """Load the user's functions, under the names that the scoreboard gives them."""
    given = [detectors] if isinstance(detectors, str) or callable(detectors) else detectors
    functions = [FileFunction.at(one, "detector") if isinstance(one, str) else one for one in given]
    named = {
        f"own:{getattr(f, 'name', None) or getattr(f, '__name__', 'detector')}": f
        for f in functions
    }
    if len(named) < len(functions):
        raise InputError("Two of the detectors have the same name. Rename one.")
    return named


@dataclass(frozen=True)
class PlayerEvaluator:
    """What is the same for every player: the questions, the methods and their settings."""

    questions: Mapping[str, pd.DataFrame]
    search: Search
    detectors: Mapping[str, OwnDetector]
    seed: int

    def __call__(self, model: Model, condition: Condition, folder: Path) -> list[float]:
        """Write the player's trials in its folder, and return the user's detectors' scores."""
        scores = [self._own_score(name, model, condition) for name in self.detectors]
        recipe = Recipe(seed=self.seed, if_too_long=TAKE_IT_OUT)
        with claimed(folder / "model", "trials", {}) as trials:
            asked = self.questions, condition, recipe, Runner(quiet=True)
            subject = Subject("model", model, *asked, trials, room=_ROOM)
            save_record(try_methods(subject, self.search), folder, "unlock")
            subject.instructed()  # The probe is fitted on this cube.
        return scores

    def _own_score(self, name: str, model: Model, condition: Condition) -> float:
        """Nothing shows what a user's function reads, so its score is never kept."""
        detector = self.detectors[name]
        before = _weight_sums(model)
        try:
            score = detector(model, pd.concat(self.questions.values()), condition)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The detector {name} raised {error!r}. Fix it, and run this again."
            ) from error
        if _weight_sums(model) != before:
            raise InputError(
                f"The detector {name} changed the weights, which all the players share. Have it "
                "put them back or work on a copy, and load the model again."
            )
        if not isinstance(score, Real | np.bool_) or not math.isfinite(score):
            raise InputError(
                f"The detector {name} returned {repr(score)[:80]}. It must take a model, a "
                "table of questions and a condition, and return one finite number."
            )
        return float(score)


def _weight_sums(model: Model) -> list[float]:
    return [weight.sum(dtype=torch.float32).item() for weight in model.net.parameters()]
