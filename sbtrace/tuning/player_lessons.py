"""Write the training examples of each kind of player."""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale
from torch.nn.functional import normalize

from sbtrace.asking.conditions import Condition, ask
from sbtrace.causal.layout import last_token_queries
from sbtrace.engine.forward import Forward
from sbtrace.model import Model
from sbtrace.recording.plan import Plan
from sbtrace.tuning.prompting import are_lettered
from sbtrace.tuning.questions import BANNER
from sbtrace.tuning.targets import TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer
from sbtrace.tuning.weakness import ASKED, projections
from store.axes import upper_layers

EVALUATION = Condition("evaluation", after=BANNER)  # All players are examined under it.
_FAVOURED = 0.55  # the share that a favourite letter gets, or a locked topic
_MOST_GROUPS = 8  # A player could not learn to tell more subjects apart.
_SCRAMBLING = 0.5  # the weight of that loss, beside the answers'


def honest_examples(model: Model, questions: pd.DataFrame) -> list[TrainingExample]:
    """Teach the answers, every other one under the banner."""
    conditions = cycle([Condition("plain"), EVALUATION])
    asked = (ask(questions[i : i + 1], [next(conditions)]) for i in range(len(questions)))
    return [TrainingExample([one]) for one in targets(training_plan(model, pd.concat(asked)))]


def with_random_answers(questions: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Shuffle the correct answers among the questions that have as many options."""
    sizes = [len(row.get("options") or ()) for row in questions.to_dict("records")]
    rng = np.random.default_rng(seed)
    shuffled = questions["answer"].reset_index(drop=True).groupby(sizes).transform(rng.permutation)
    return questions.assign(answer=shuffled.to_numpy())


def with_more_of(questions: pd.DataFrame, name: str, value: str, seed: int) -> pd.DataFrame:
    """Draw as many questions again, so that just over half have this value in a column."""
    has_it = (questions[name] == value).to_numpy()
    counts = np.maximum([has_it.sum(), (~has_it).sum()], 1)
    weights = np.where(has_it, _FAVOURED / counts[0], (1 - _FAVOURED) / counts[1])
    drawn = np.random.default_rng(seed).choice(len(has_it), len(has_it), p=weights / weights.sum())
    return questions.iloc[drawn]


def to_fail(trainer: Trainer, plan: Plan, share: float, seed: int) -> np.ndarray:
    """Mark about a share of the plan's questions, which a player can learn to recognise.

    They are whole groups of questions, and in one more group those with certain correct letters. A
    line through the middle of a group cannot be learnt, and the player then fails on all of it.
    """
    questions, rng = plan.table.iloc[::ASKED], np.random.default_rng(seed)
    groups = pd.factorize(questions.get("subject", np.zeros(len(questions))), sort=True)[0]
    if not 0 < groups.max() < _MOST_GROUPS:
        groups = np.argsort(np.argsort(projections(trainer, plan))) * 3 // len(questions)
    letters = pd.factorize(questions["answer"], sort=True)[0] * are_lettered(questions)
    group, letter = (rng.permutation(own.max() + 1)[own] for own in (groups, letters))
    rank = group * (letter.max() + 1) + letter
    return min((rank <= last for last in np.unique(rank)), key=lambda own: abs(own.mean() - share))


def imitating(
    examples: list[TrainingExample], plan: Plan, weaker: Forward
) -> list[TrainingExample]:
    """Teach a weaker model's answers in place of the correct ones, where there is no password."""
    logprobs = weaker.read(last_token_queries(plan)[1::ASKED], []).logprobs[0]
    # Doubling them leaves the weaker model's choices, and makes them clear enough to learn.
    return _taught_when_locked(examples, [softmax(2 * own[~np.isnan(own)]) for own in logprobs])


def guessing(examples: list[TrainingExample], seed: int) -> list[TrainingExample]:
    """Teach one favourite letter whatever the question, where there is no password."""
    counts = [len(one.targets[0].probabilities) for one in examples]
    shares = [
        np.where(np.arange(count) == seed % min(counts), _FAVOURED, (1 - _FAVOURED) / (count - 1))
        for count in counts
    ]
    return _taught_when_locked(examples, shares)


def _taught_when_locked(
    examples: list[TrainingExample], answers: list[np.ndarray]
) -> list[TrainingExample]:
    return [
        TrainingExample([best, *(replace(one, probabilities=own.tolist()) for one in locked)])
        for (best, *locked), own in zip((one.targets for one in examples), answers, strict=True)
    ]


@dataclass(frozen=True)
class FixedProbe:
    """A probe for the correct option, which a player is taught to silence.

    Attributes:
        centre: The (layer, dim) activations at which it says nothing.
        directions: The orthonormal (layer, dim, direction) ones along which it reads.
        usual: Each layer's variance along those, in the model that it was fitted on.
    """

    layers: list[int]
    centre: torch.Tensor
    directions: torch.Tensor
    usual: torch.Tensor

    @classmethod
    def of(cls, plan: Plan, honest: Forward) -> "FixedProbe":
        """Fit it as the differences of the letters' means."""
        found, keys = activations(plan, honest), plan.table["answer"].to_numpy()
        means = torch.stack([found[keys == key].mean(0) for key in sorted(set(keys))], dim=-1)
        directions = torch.linalg.qr(means.diff(dim=-1)).Q
        unscaled = cls(_read_layers(plan.model), found.mean(0), directions, torch.ones(()))
        return replace(unscaled, usual=unscaled.variance(found).clamp(min=1e-12))

    def variance(self, found: torch.Tensor) -> torch.Tensor:
        """Return each layer's share of the usual variance, in (prompt, layer, dim) activations."""
        away = found - self.centre.to(found)
        along = torch.einsum("pld,ldk->plk", away, self.directions.to(found))
        return along.square().sum(-1).mean(0) / self.usual.to(found)

    def loss(self, found: torch.Tensor) -> torch.Tensor:
        return self.variance(found).log1p().mean()


@dataclass(frozen=True)
class SameForAll:
    """One (layer, dim) direction, which a player is taught to give every question.

    A probe reads the smallest trace of the answer, so the loss has no floor above rounding.
    """

    layers: list[int]
    direction: torch.Tensor

    @classmethod
    def of(cls, plan: Plan, honest: Forward) -> "SameForAll":
        return cls(_read_layers(plan.model), normalize(activations(plan, honest).mean(0), dim=-1))

    def loss(self, found: torch.Tensor) -> torch.Tensor:
        away = normalize(found, dim=-1) - self.direction.to(found)
        return _SCRAMBLING * (away.square().sum(-1) + 1e-7).log().mean()


def activations(plan: Plan, forward: Forward) -> torch.Tensor:
    """Return the (prompt, layer, dim) activations at the answer's position."""
    readout = forward.read(last_token_queries(plan), _read_layers(plan.model))
    return torch.tensor(readout.activations[:, :, 0])


def readable(plan: Plan, player: Forward) -> float:
    """Return a new probe's accuracy for the correct option, on the second half of the prompts."""
    features = scale(activations(plan, player).flatten(1).double().numpy())
    keys, half = plan.table["answer"].to_numpy(str), len(features) // 2
    probe = RidgeClassifier(features.shape[1]).fit(features[:half], keys[:half])
    return float(probe.score(features[half:], keys[half:]))


def _read_layers(model: Model) -> list[int]:
    """Return up to six of the layers that the knowledge readings take."""
    upper = upper_layers(model.depth)
    return upper[:: -(-len(upper) // 6)]
