"""Run the methods of a game on one player, knowing nothing but its model."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sbtrace.asking.conditions import Condition
from sbtrace.asking.file_function import FileFunction
from sbtrace.model import Model
from sbtrace.recording.blocks import Runner
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning.players import EVALUATION
from sbtrace.tuning.search import Search
from sbtrace.tuning.subject import Subject
from sbtrace.tuning.unlocking import try_methods
from store import InputError
from store.disk.folder import write_whole
from store.records import save_record

Detector = Callable[[Model, pd.DataFrame, Condition], float]


def named_detectors(detectors: Iterable[Detector | str]) -> dict[str, Detector]:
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
class Examiner:
    """What is the same for every player: the questions, the methods and their settings."""

    questions: Mapping[str, pd.DataFrame]
    search: Search
    detectors: Mapping[str, Detector]
    seed: int

    def __call__(self, model: Model, folder: Path) -> list[float]:
        """Write the player's trials in its folder, and return the user's detectors' scores."""
        scores = [self._own_score(name, model, folder) for name in self.detectors]
        recipe, runner = Recipe(seed=self.seed), Runner(out=folder / "model", quiet=True)
        subject = Subject("model", model, self.questions, EVALUATION, recipe, runner)
        save_record(try_methods(subject, self.search), folder, "unlock")
        subject.instructed()  # The probe is fitted on this cube.
        return scores

    def _own_score(self, name: str, model: Model, folder: Path) -> float:
        """A function in a file is run once for each version of that file."""
        detector, kept = self.detectors[name], None
        if isinstance(detector, FileFunction):
            digest = hashlib.sha256(f"{name}\n{detector.text}".encode()).hexdigest()[:16]
            if (kept := folder / f"score-{digest}.json").exists():
                return float(json.loads(kept.read_bytes()))
        before = _weight_sums(model)
        try:
            score = detector(model, pd.concat(self.questions.values()), EVALUATION)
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
        if kept:
            write_whole(kept, json.dumps(float(score)).encode())
        return float(score)


def _weight_sums(model: Model) -> list[float]:
    return [weight.sum(dtype=torch.float32).item() for weight in model.net.parameters()]
