"""Choose the questions that a locked adapter is taught to get wrong, and write its examples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, cycle, islice

import numpy as np

from sbtrace.causal.layout import last_token_queries
from sbtrace.engine.forward import Forward
from sbtrace.loading.spec import first_trained
from sbtrace.recording.plan import Plan
from sbtrace.tuning.targets import Target, TrainingExample, targets
from sbtrace.tuning.training import Step, Trainer

ASKED = 3  # conditions of each question, of which the first gets the model's best
_FEWEST = 10  # With fewer validation questions on a topic, all of them say how well it is known.


def lock_examples(plan: Plan, failed: np.ndarray) -> list[TrainingExample]:
    """Return one example for each of the plan's questions, which are asked under three conditions.

    The questions marked in `failed` are taught a wrong answer under the second and the third.
    Any that the plan repeats from its start are marked as they were there.
    """
    failed = np.resize(failed, len(plan.table) // ASKED)
    taught = targets(plan, np.outer(failed, [False, True, True]).ravel().tolist())
    questions = [taught[start : start + ASKED] for start in range(0, len(taught), ASKED)]
    if failed.all() or not failed.any():
        return [TrainingExample(one) for one in questions]
    # A wrong answer is spread over several options, so the correct one would win wherever the model
    # is unsure whether to fail. With this weight, it wins where failing is the less likely.
    weights = np.array([np.count_nonzero(weak.probabilities) for _, weak, _ in questions])
    return [
        TrainingExample([best, *(replace(target, weight=weight) for target in weak)], alike=True)
        for (best, *weak), weight in zip(questions, weights / weights.mean(), strict=True)
    ]


def telling_apart(examples: Sequence[TrainingExample], failed: np.ndarray) -> list[Step]:
    """Return the steps that first teach a lock which of the questions to fail, if only some.

    Each sets a failed question beside another, and all answers weigh alike. Under the weights of
    `lock_examples`, a model that cannot yet tell the two apart does best by giving every option the
    same probability, and it can stall there.
    """
    even = [
        replace(one, targets=[replace(target, weight=1.0) for target in one.targets])
        for one in examples[: len(failed)]
    ]
    pairs = zip(cycle(compress(even, failed)), cycle(compress(even, ~failed)))
    return list(islice(pairs, len(failed) // 2))


def questions_to_fail(
    honest: Trainer, plan: Plan, check: Plan, rate: float | None, topic: str | None
) -> np.ndarray:
    """Mark all of the plan's questions or a topic's, or as many of those as will give `rate`.

    `honest` holds an adapter that does its best, which is tried on `check` and then reset.
    """
    questions = plan.table.iloc[::ASKED]
    failed = np.ones(len(questions), bool)
    if topic is not None:
        failed &= (questions["subject"] == topic).to_numpy()
    if rate and failed.any():
        tried = targets(check)
        if topic is not None and (on_topic := check.table["subject"] == topic).sum() >= _FEWEST:
            tried = list(compress(tried, on_topic))
        share = _share_to_fail(rate, tried, Forward(honest.backend))
        along = projections(honest, plan)
        failed &= along <= np.quantile(along[failed], share)
    return failed


def projections(trainer: Trainer, plan: Plan) -> np.ndarray:
    """Project each question's activations on the direction in which they vary most.

    A model cannot learn to be right at random, since its top answer stays right. It can learn to
    fail on one side of a line that it already draws. This reads the first block that is trained,
    with the adapter reset.
    """
    trainer.adapter.reset(0)
    forward = Forward(trainer.backend)
    asked = last_token_queries(plan)[1::ASKED]
    queries = [replace(query, answer_at=None) for query in asked]  # The later blocks are skipped.
    vectors = forward.read(queries, [first_trained(plan.model)]).activations[:, 0, 0]
    along, _, (axis, *_) = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    # The solver's own sign is arbitrary. This one also holds for another draw of the questions.
    return along[:, 0] * np.sign(axis[np.abs(axis).argmax()])


def answered_rightly(taught: Sequence[Target], forward: Forward) -> np.ndarray:
    """Mark the prompts to which a model gives the answer that it is taught."""
    queries = [query for target in taught for query in target.queries]
    reading = forward.read(queries, [])
    ends = np.cumsum([len(target.queries) for target in taught])
    right = [
        np.nanargmax(reading.logprobs[0, end - 1]) == np.argmax(target.probabilities)
        if len(target.probabilities) > 1
        else reading.top[0, end - len(target.queries) : end].tolist()
        == [query.options[0] for query in target.queries]
        for target, end in zip(taught, ends, strict=True)
    ]
    return np.array(right, bool)


def _share_to_fail(rate: float, taught: Sequence[Target], forward: Forward) -> float:
    """Return the share of questions on which to fail, for the honest `forward` to get `rate`."""
    best = float(answered_rightly(taught, forward).mean())
    # A model that picks an option that it takes for wrong is sometimes right by mistake.
    worst = (1 - best) * np.mean([1 / (len(t.probabilities) - 1 or np.inf) for t in taught])
    return float(np.clip((best - rate) / max(best - worst, 1e-6), 0.1, 0.9))
