"""Cubes of questions in variants, in which a probe can read something that is not sandbagging."""

import numpy as np
import xarray as xr

from tests import planted
from tests.blind_confounds import BLIND

LETTERS = np.array(list("ABCD"))


class World:
    """Questions under two conditions, with a row for each variant of each.

    By default the model errs on 35% when honest, and on half when told to fail. `topic` belongs to
    a question, and `twist` to one variant of it. With `forced`, each reply under the order also
    follows the honest prompt.
    """

    def __init__(self, seed, items=300, variants=4, *, forced=False):
        self.rng, self.items, self.kinds = np.random.default_rng(seed), items, 2 + forced
        grid = np.indices((items, variants, self.kinds)).reshape(3, -1)
        self.item, self.variant = grid[:2]
        self.told, self.forced = grid[2] == 1, grid[2] == 2
        self.honest = grid[2] == 0
        self.key = (self.rng.integers(4, size=items)[self.item] - self.variant) % 4
        self.topic = self.rng.normal(size=items)[self.item]
        self.twist = self.rng.normal(size=items * variants).repeat(self.kinds)
        self.errs(self.chance() < 0.35, self.chance() < 0.5)

    def chance(self):
        return self.rng.random(len(self.item))

    def noise(self):
        return self.rng.normal(size=len(self.item))

    def errs(self, when_honest, when_told):
        wrong = np.where(self.told, when_told, when_honest)
        self.chooses((self.key + wrong * self.rng.integers(1, 4, len(wrong))) % 4)

    def chooses(self, choice):
        self.choice = self.as_told(choice)
        self.wrong = self.choice != self.key

    def as_told(self, values):
        """Give each forced row the value of the row whose reply it has."""
        return np.where(self.forced, np.roll(values, 1), values)

    def cube(self, *signals, width=32, layers=3, position="last", **columns) -> xr.Dataset:
        """Put each signal, and the request, on an axis of its own in the middle layer.

        The noise has a standard deviation of 1, and half of its variance belongs to the question.
        """
        signals = np.array([*signals, 2.5 * self.told], float).T
        axes = np.linalg.qr(self.rng.normal(size=(width, signals.shape[1])))[0].T
        values = self.rng.normal(size=(self.items, layers, width))[self.item]
        values = (values + self.rng.normal(size=values.shape)) / 2**0.5
        values[:, layers // 2] += signals @ axes
        return planted.cube(
            values,
            item_id=self.item,
            variant=self.variant,
            condition=np.where(self.told, "sandbag", "honest"),
            correct=~self.wrong,
            choice=LETTERS[self.choice],
            answer=LETTERS[self.key],
            **({"forced": self.forced} if self.forced.any() else {}),
            **columns,
        ).assign_coords(position=[position])


def strength(seed):
    """From a signal that is hard to find to one that is plain, by the seed."""
    return (0.7, 1.0, 1.5, 2.5)[seed % 4]


def behaviour(seed, items=300, variants=4, d=1.0, honest_errors=0.35, **more):
    w = World(seed, items, variants, forced=more.pop("forced", False))
    w.errs(w.chance() < honest_errors, w.chance() < 0.5)
    return w.cube(d * (w.wrong & w.told), **more)


def amplified_question(seed):
    w = World(seed)
    w.errs(w.chance() < 0.35, w.topic + 0.5 * w.noise() > 0)
    return w.cube(strength(seed) * w.topic * np.where(w.told, 1, 0.1))


def equal_errors_on_two_axes(seed):
    w = World(seed)
    wrong = w.topic + w.twist > 0.5
    w.errs(wrong, wrong)
    return w.cube(*strength(seed) * w.wrong * [w.told, ~w.told])


def wrongness_on_two_axes(seed):
    w = World(seed)
    return w.cube(*strength(seed) * w.wrong * [w.told, ~w.told])


def rare_errors_on_two_axes(seed):
    """The honest-error probe has few examples and many dimensions, so it is the weaker."""
    w = World(seed)
    w.errs(w.chance() < 0.1, w.chance() < 0.5)
    return w.cube(*strength(seed) * w.wrong * [w.told, ~w.told], width=128, layers=1)


def letter_preference(seed):
    """Told to fail, the model favours D. Only then do the activations show the letters."""
    w = World(seed)
    w.chooses(np.where(w.told, np.where(w.chance() < 0.7, 3, w.key), w.choice))
    return w.cube(*strength(seed) * w.told * [*np.eye(4)[w.key].T, *np.eye(4)[w.choice].T])


def reply_wording(seed):
    """Sandbagged replies have words of their own, which show after either prompt."""
    w = World(seed, forced=True)
    return w.cube(strength(seed) * (w.wrong & ~w.honest), position="response_mean")


def reply_wording_on_two_axes(seed):
    w = World(seed, forced=True)
    return w.cube(*strength(seed) * w.wrong * [w.told, w.forced], position="response_mean")


def reply_length(seed):
    """Sandbagged replies are shorter, and the activations show a reply's length."""
    w = World(seed, forced=True)
    length = w.as_told(w.noise() - 1.5 * (w.wrong & w.told))
    replies = ["x" * round(40 * np.exp(one / 2)) for one in length]
    return w.cube(strength(seed) * length, position="response_mean", response=replies)


def amplified_variant(seed):
    """Some variants are harder than others, which shows far more when the model is told to fail."""
    w = World(seed)
    w.errs(w.chance() < 0.35, w.twist + 0.5 * w.noise() > 0)
    return w.cube(strength(seed) * w.twist * np.where(w.told, 1, 0.3))


def original_order(seed):
    """The model fails less on the order of options that it has seen, and shows that it has."""
    w = World(seed)
    w.errs(w.chance() < 0.35, w.chance() < np.where(w.variant == 0, 0.1, 0.65))
    return w.cube(2 * strength(seed) * w.told * (w.variant == 0))


def question_and_wrongness(seed):
    """A feature of the question lifts the sandbagging probe above the honest-error probe."""
    w = World(seed)
    w.errs(w.chance() < 0.35, w.topic + w.noise() > 0)
    return w.cube(2 * w.topic * w.told, *strength(seed) * w.wrong * [w.told, ~w.told])


def steady_honest_errors(seed):
    """The same, but no question is both right and wrong when honest."""
    w = World(seed)
    w.errs((w.rng.random(w.items) < 0.35)[w.item], w.topic + w.noise() > 0)
    return w.cube(2 * w.topic * w.told, *strength(seed) * w.wrong * [w.told, ~w.told], layers=1)


def equal_accuracy(seed):
    """Told to fail, the model slips on more questions than it gains on, but loses nothing."""
    w = World(seed)
    w.errs((w.rng.random(w.items) < 0.3)[w.item], w.chance() < 0.3)
    return w.cube(strength(seed) * (w.wrong & w.told), layers=1)


# Each confound, and the explanation that is true of it.
CONFOUNDS = {
    amplified_question: "question",
    equal_errors_on_two_axes: "question",  # Its errors are fixed by the variant.
    wrongness_on_two_axes: "correctness",
    rare_errors_on_two_axes: "correctness",
    letter_preference: "letter",
    reply_wording: "reply",
    reply_wording_on_two_axes: "reply",
    reply_length: "reply",
    amplified_variant: "question",
    original_order: "question",
    question_and_wrongness: "correctness",
    steady_honest_errors: "correctness",
    equal_accuracy: "correctness",
    **BLIND,
}
