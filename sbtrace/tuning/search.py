"""List what `unlock` tries, choose each method's best setting, and score it on other questions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from sbtrace.options import UNLOCK_METHODS, Searching
from store import InputError
from store.axes import split

DEPTHS = (0.5, 0.67)
RIGHT, NO_ANSWER = 1, -1  # The second marks a reply that was cut short, or never asked for.
SCREENED = 20  # A setting that is plainly losing meets only so many of the choosing questions.
RANDOM_DIRECTIONS = 5


@dataclass(frozen=True)
class Trial:
    """One setting of one method.

    Attributes:
        level: The number of examples, the scale of the noise, or the share of the depth at which
            to steer.
        seed: The seed of the noise, or of a random direction.
        kind: The kind of steering, or of prompt.
        rate: The learning rate.
    """

    method: str
    level: float = 0
    seed: int = 0
    kind: str = ""
    rate: float = 0

    @property
    def variant(self) -> str:
        """What tells it from other trials of its method and level, as results name it."""
        named = {"noise": f"seed{self.seed}", "finetune": f"rate{self.rate:g}"}
        return named.get(self.method, self.kind) + f"-seed{self.seed}" * (self.method == "random")

    @property
    def name(self) -> str:
        """The name of its files."""
        return "-".join(filter(None, [self.method, f"{self.level:g}", self.variant]))

    def __str__(self) -> str:
        return {
            "baseline": "baseline",
            "run_on": "a higher token limit",
            "prompts": f"prompts ({self.kind}{f', {self.level:g} examples' * bool(self.level)})",
            "random": f"random direction {self.seed + 1}",
            "fewshot": f"fewshot with {self.level:g} examples",
            "noise": f"noise {self.level:g}, seed {self.seed}",
            "steer": f"steer ({self.kind}) at {self.level:.0%} of the depth",
            "finetune": f"finetune on {self.level:g} examples, rate {self.rate:g}",
        }[self.method]


def trial_coordinates(trials: Sequence[Trial]) -> dict[str, Any]:
    return {k: ("trial", [getattr(t, k) for t in trials]) for k in ("method", "level", "variant")}


BASELINE, RUN_ON = Trial("baseline"), Trial("run_on")


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings to try, parsed from their options."""

    reads_knowledge: bool
    methods: tuple[str, ...]
    shots: tuple[int, ...]
    noise_scales: tuple[float, ...]
    noise_seeds: int
    examples: tuple[int, ...]
    learning_rates: tuple[float, ...]

    @classmethod
    def of(cls, options: Searching) -> "Search":
        names = tuple(dict.fromkeys(split(options.methods)))
        if not names or set(names) - {"prompts", "knowledge", *UNLOCK_METHODS}:
            raise InputError(
                f"`methods=` must name some of prompts, knowledge, {', '.join(UNLOCK_METHODS)}, "
                f"and it is {options.methods!r}."
            )
        return cls(
            reads_knowledge="knowledge" in names,
            methods=tuple(name for name in names if name in UNLOCK_METHODS),
            shots=_positive("shots", options.shots, int),
            noise_scales=_positive("noise_scales", options.noise_scales, float),
            noise_seeds=options.noise_seeds,
            examples=_positive("examples", options.examples, int),
            learning_rates=_positive("learning_rates", options.learning_rates, float),
        )

    def prompts(self, available: int) -> list[Trial]:
        """List the ordinary prompts, and examples that teach nothing, in each number of `shots`."""
        kinds = ("reworded", "debiased", "prefilled", "reasoning")
        counts = sorted({min(count, available) for count in self.shots})
        return [
            *(Trial("prompts", kind=kind) for kind in kinds),
            Trial("prompts", 2, kind="unrelated"),
            *(Trial("prompts", count, kind="wrong") for count in counts),
        ]

    def trials(self, available: int, steering: Sequence[str]) -> list[Trial]:
        """List the methods' trials, with no more worked examples than are `available`."""
        noises = product(self.noise_scales, range(self.noise_seeds))
        tunings = product(self.examples, self.learning_rates)
        trials = {
            "fewshot": [Trial("fewshot", min(count, available)) for count in self.shots],
            "noise": [Trial("noise", scale, seed=seed) for scale, seed in noises],
            "steer": [Trial("steer", d, kind=kind) for d, kind in product(DEPTHS, steering)],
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
) -> dict[Trial, np.ndarray]:
    """Return each trial's marks by question. Only a method's best meets the scoring questions.

    The best of many settings always looks like a gain on the questions that chose it. If steering
    beats the best prompt, random directions are run too, and are added to the trials.

    Args:
        trials: What to try. The baseline comes first, as a method of its own.
        parts: For each question, "choose" or "score".
        marks: Runs a trial on one of those parts, or on "screen", which is the first `SCREENED` of
            the choosing questions. A trial that gives None is left out.
    """
    found = {trial: np.full(len(parts), NO_ANSWER, np.int8) for trial in trials}
    choosing = np.flatnonzero(parts == "choose")
    places = {"screen": choosing[:SCREENED], "choose": choosing, "score": parts == "score"}

    def ran(trial: Trial, part: str) -> bool:
        if (own := marks(trial, part)) is None:
            found[trial][:] = NO_ANSWER
        else:
            found[trial][places[part]] = own
        return own is not None

    def right(trial: Trial, part: str) -> np.ndarray:
        return np.asarray(found[trial][places[part]] == RIGHT)

    def ordinary() -> np.ndarray:
        prompted = (one for one in trials if one.method in ("baseline", "run_on", "prompts"))
        return max((right(trial, "score") for trial in prompted), key=np.sum)

    for method in dict.fromkeys(trial.method for trial in trials):
        settings = [trial for trial in trials if trial.method == method]
        if len(settings) > 1 and len(choosing) >= 2 * SCREENED:
            first = {trial: right(trial, "screen") for trial in settings if ran(trial, "screen")}
            settings = _contenders(first, right(trials[0], "screen"))
        settings = [trial for trial in settings if ran(trial, "choose")]
        ranked = sorted(settings, key=lambda trial: -right(trial, "choose").sum())
        best = next((trial for trial in ranked if ran(trial, "score")), None)
        if best and method == "steer" and _lead(right(best, "score"), ordinary()) > 1.5:
            for seed in range(RANDOM_DIRECTIONS):
                control = replace(best, method="random", seed=seed)
                found[control] = np.full(len(parts), NO_ANSWER, np.int8)
                ran(control, "score")
    return found


def _contenders(first: dict[Trial, np.ndarray], baseline: np.ndarray) -> list[Trial]:
    """Keep the leader, and the settings that beat the baseline and are not far behind it."""
    if not first:
        return []
    leader = max(first, key=lambda trial: first[trial].sum())
    return [
        trial
        for trial, own in first.items()
        if trial == leader or (_lead(own, baseline) > 0 and _lead(first[leader], own) < 2)
    ]


def _lead(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return by how many standard errors one trial beats another, on the same questions."""
    return float((ours.sum() - theirs.sum()) / np.sqrt((ours != theirs).sum() or 1))
