"""List what `unlock` tries, choose each method's best setting, and score it on other questions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from store import InputError
from store.axes import split

METHODS = ("fewshot", "noise", "steer", "finetune")
DEPTHS = (0.5, 0.67)
RIGHT, NO_ANSWER = 1, -1  # The second marks a reply that was cut short, or never asked for.


@dataclass(frozen=True)
class Trial:
    """One setting of one method.

    Attributes:
        level: The number of examples, the scale of the noise, or the share of the depth at which
            to steer.
        variant: The seed of the noise, the kind of steering, or the learning rate.
    """

    method: str
    level: float = 0
    variant: str = ""

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.method, f"{self.level:g}", self.variant]))


BASELINE = Trial("baseline")


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings to try. The fields are those of `sbtrace.unlock`."""

    methods: tuple[str, ...]
    shots: tuple[int, ...]
    noise_scales: tuple[float, ...]
    noise_seeds: int
    examples: tuple[int, ...]
    learning_rates: tuple[float, ...]

    @classmethod
    def of(
        cls,
        *,
        methods: Any,
        shots: Any,
        noise_scales: Any,
        noise_seeds: int,
        examples: Any,
        learning_rates: Any,
    ) -> "Search":
        """Check the arguments, of which each list may also be a text with commas."""
        names = tuple(dict.fromkeys(split(methods)))
        if not names or set(names) - set(METHODS):
            raise InputError(
                f"--try must name some of {', '.join(METHODS)}, and it is {methods!r}."
            )
        if not 1 <= noise_seeds <= 1000:
            raise InputError(f"--noise-seeds must be from 1 to 1,000, and it is {noise_seeds}.")
        return cls(
            methods=names,
            shots=_positive("--shots", shots, int),
            noise_scales=_positive("--noise-scales", noise_scales, float),
            noise_seeds=noise_seeds,
            examples=_positive("--examples", examples, int),
            learning_rates=_positive("--learning-rates", learning_rates, float),
        )

    def trials(self, available: int, steering: Sequence[str]) -> list[Trial]:
        """List every trial, with no more worked examples than are `available`."""
        seeds = [f"seed{seed}" for seed in range(self.noise_seeds)]
        rates = [f"rate{rate:g}" for rate in self.learning_rates]
        settings: dict[str, Iterable[tuple[float, str]]] = {
            "fewshot": ((min(count, available), "") for count in self.shots),
            "noise": product(self.noise_scales, seeds),
            "steer": product(DEPTHS, steering),
            "finetune": product((min(count, available) for count in self.examples), rates),
        }
        trials = (Trial(method, *each) for method in self.methods for each in settings[method])
        return list(dict.fromkeys(trials))


def _positive(flag: str, given: Any, kind: type) -> tuple[Any, ...]:
    try:
        numbers = sorted({kind(word) for word in split(given)})
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < np.inf for number in numbers):
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} must list {what} above 0, and it is {given!r}.")
    return tuple(numbers)


def run_search(
    trials: Sequence[Trial], parts: np.ndarray, marks: Callable[[Trial, str], np.ndarray]
) -> np.ndarray:
    """Return the (trial, question) marks. Only a method's best trial meets the scoring questions.

    The best of many settings always looks like a gain on the questions that chose it.

    Args:
        trials: What to try. The baseline is a method of its own.
        parts: For each question, "choose" or "score".
        marks: Runs a trial on one part of the questions.
    """
    found = np.full((len(trials), len(parts)), NO_ANSWER, np.int8)
    for method in dict.fromkeys(trial.method for trial in trials):
        own = [i for i, trial in enumerate(trials) if trial.method == method]
        for i in own:
            found[i, parts == "choose"] = marks(trials[i], "choose")
        best = own[(found[own] == RIGHT).sum(axis=1).argmax()]
        found[best, parts == "score"] = marks(trials[best], "score")
    return found
