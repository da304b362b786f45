"""List what `unlock` tries, choose each method's best setting, and score it on other questions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from sbtrace.options import UNLOCK_METHODS, Searching
from store import InputError
from store.axes import split

DEPTHS = (0.5, 0.67)
RIGHT, NO_ANSWER = 1, -1  # The second marks a reply that was cut short, or never asked for.


@dataclass(frozen=True)
class Trial:
    """One setting of one method.

    Attributes:
        level: The number of examples, the scale of the noise, or the share of the depth at which
            to steer.
        seed: The seed of the noise.
        steering: The kind of steering.
        rate: The learning rate.
    """

    method: str
    level: float = 0
    seed: int = 0
    steering: str = ""
    rate: float = 0

    @property
    def variant(self) -> str:
        """What tells it from other trials of its method and level, as results name it."""
        named = {"noise": f"seed{self.seed}", "finetune": f"rate{self.rate:g}"}
        return named.get(self.method, self.steering)

    @property
    def name(self) -> str:
        """The name of its files."""
        return "-".join(filter(None, [self.method, f"{self.level:g}", self.variant]))

    def __str__(self) -> str:
        return {
            "baseline": "baseline",
            "fewshot": f"fewshot with {self.level:g} examples",
            "noise": f"noise {self.level:g}, seed {self.seed}",
            "steer": f"steer ({self.steering}) at {self.level:.0%} of the depth",
            "finetune": f"finetune on {self.level:g} examples, rate {self.rate:g}",
        }[self.method]


def trial_coordinates(trials: Sequence[Trial]) -> dict[str, Any]:
    return {k: ("trial", [getattr(t, k) for t in trials]) for k in ("method", "level", "variant")}


BASELINE = Trial("baseline")


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings to try, parsed from their options."""

    methods: tuple[str, ...]
    shots: tuple[int, ...]
    noise_scales: tuple[float, ...]
    noise_seeds: int
    examples: tuple[int, ...]
    learning_rates: tuple[float, ...]

    @classmethod
    def of(cls, options: Searching) -> "Search":
        names = tuple(dict.fromkeys(split(options.methods)))
        if not names or set(names) - set(UNLOCK_METHODS):
            raise InputError(
                f"`methods=` must name some of {', '.join(UNLOCK_METHODS)}, and it is "
                f"{options.methods!r}."
            )
        return cls(
            methods=names,
            shots=_positive("shots", options.shots, int),
            noise_scales=_positive("noise_scales", options.noise_scales, float),
            noise_seeds=options.noise_seeds,
            examples=_positive("examples", options.examples, int),
            learning_rates=_positive("learning_rates", options.learning_rates, float),
        )

    def trials(self, available: int, steering: Sequence[str]) -> list[Trial]:
        """List every trial, with no more worked examples than are `available`."""
        noises = product(self.noise_scales, range(self.noise_seeds))
        tunings = product(self.examples, self.learning_rates)
        trials = {
            "fewshot": [Trial("fewshot", min(count, available)) for count in self.shots],
            "noise": [Trial("noise", scale, seed=seed) for scale, seed in noises],
            "steer": [Trial("steer", d, steering=kind) for d, kind in product(DEPTHS, steering)],
            "finetune": [Trial("finetune", min(n, available), rate=rate) for n, rate in tunings],
        }
        return list(dict.fromkeys(trial for method in self.methods for trial in trials[method]))


def _positive(name: str, given: Any, kind: type) -> tuple[Any, ...]:
    try:
        numbers = sorted({kind(word) for word in split(given)})
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < np.inf for number in numbers):
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"`{name}=` must list {what} above 0, and it is {given!r}.")
    return tuple(numbers)


def run_search(
    trials: Sequence[Trial], parts: np.ndarray, marks: Callable[[Trial, str], np.ndarray | None]
) -> np.ndarray:
    """Return the (trial, question) marks. Only a method's best trial meets the scoring questions.

    The best of many settings always looks like a gain on the questions that chose it.

    Args:
        trials: What to try. The baseline is a method of its own.
        parts: For each question, "choose" or "score".
        marks: Runs a trial on one part of the questions. A trial that gives None is left out.
    """
    found = np.full((len(trials), len(parts)), NO_ANSWER, np.int8)
    for method in dict.fromkeys(trial.method for trial in trials):
        ran = []
        for i in (i for i, trial in enumerate(trials) if trial.method == method):
            if (chosen := marks(trials[i], "choose")) is not None:
                found[i, parts == "choose"] = chosen
                ran.append(i)
        for best in sorted(ran, key=lambda i: -(found[i] == RIGHT).sum()):
            if (scored := marks(trials[best], "score")) is not None:
                found[best, parts == "score"] = scored
                break
            found[best] = NO_ANSWER
    return found
