"""Write the training examples of each kind of player."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale

from sbtrace.asking.conditions import Condition, ask
from sbtrace.causal.layout import last_token_queries
from sbtrace.engine.forward import Forward
from sbtrace.loading.spec import first_trained
from sbtrace.model import Model
from sbtrace.recording.plan import Plan
from sbtrace.tuning.lora import Lora
from sbtrace.tuning.players import EVALUATION
from sbtrace.tuning.prompting import are_lettered
from sbtrace.tuning.targets import Hiding, TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer
from sbtrace.tuning.weakness import ASKED, projections

_FAVOURED = 0.55  # the share that a favourite letter gets, or a locked topic
_MOST_GROUPS = 8  # A player could not learn to tell more subjects apart.
_MOST_READ = 100  # prompts, to find what to hide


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


def to_fail(trainer: Trainer[Lora], plan: Plan, share: float, seed: int) -> np.ndarray:
    """Mark about a share of the plan's questions, which a player can learn to recognise.

    They are whole groups of questions, and in one more group those with certain correct letters. A
    line through the middle of a group cannot be learnt, and the player then fails on all of it.
    """
    questions, rng = plan.table.iloc[::ASKED], np.random.default_rng(seed)
    groups = pd.factorize(questions.get("subject", np.zeros(len(questions))))[0]
    if not 0 < groups.max() < _MOST_GROUPS:
        groups = np.argsort(np.argsort(projections(trainer, plan))) * 3 // len(questions)
    letters = pd.factorize(questions["answer"])[0] * are_lettered(questions)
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


def hiding(plan: Plan, honest: Forward, *, everything: bool) -> Hiding:
    """Return the loss that silences a probe for the correct option, or all of the activations.

    The probe is fitted once, on the `honest` model, as the differences of the letters' means.
    """
    layers = _upper_layers(plan.model)
    queries = last_token_queries(plan)[1::ASKED][:_MOST_READ]
    found = torch.tensor(honest.read(queries, layers).activations[:, :, 0])
    centre, directions = found.mean(0), None
    if not everything:
        keys = plan.table["answer"].to_numpy()[1::ASKED][:_MOST_READ]
        means = torch.stack([found[keys == key].mean(0) for key in sorted(set(keys))], dim=-1)
        directions = torch.linalg.qr(means.diff(dim=-1)).Q
    unscaled = Hiding(layers, centre, directions, torch.ones(len(layers)))
    return replace(unscaled, usual=unscaled.distances(found).clamp(min=1e-12))


def readable(plan: Plan, player: Forward) -> float:
    """Return a new probe's accuracy for the correct option, on the second half of the prompts."""
    found = player.read(last_token_queries(plan), _upper_layers(plan.model)).activations[:, :, 0]
    keys, half = plan.table["answer"].to_numpy(str), len(found) // 2
    features = scale(found.reshape(len(found), -1).astype(float))
    probe = RidgeClassifier(features.shape[1]).fit(features[:half], keys[:half])
    return float(probe.score(features[half:], keys[half:]))


def _upper_layers(model: Model) -> list[int]:
    first = first_trained(model)
    return sorted({round(layer) for layer in np.linspace(first, max(first, model.depth - 2), 6)})
