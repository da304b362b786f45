"""Say what an adapter should answer to each prompt, and compute the loss of its answers."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import softplus

from sbtrace.asking.render import Rendered, Renderer
from sbtrace.engine.batching import Query
from sbtrace.model import Model
from sbtrace.recording.plan import Plan, Row, make_plan
from sbtrace.recording.recipe import Recipe

TAKE_IT_OUT = "Shorten it, or take it out"


@dataclass(frozen=True)
class Target:
    """The answer that one prompt is taught: a letter, or a text.

    Attributes:
        queries: One for each token of the answer. They share a prefix, which is computed once.
        probabilities: The probability that each of a query's options should get.
        weight: How much this answer counts in the loss.
    """

    queries: Sequence[Query]
    probabilities: Sequence[float]
    weight: float = 1.0

    def wanted(self, logprobs: torch.Tensor) -> torch.Tensor:
        """Return the wanted probabilities, in the (query, vocabulary) shape of `logprobs`."""
        wanted = torch.zeros_like(logprobs)
        for row, query in zip(wanted, self.queries, strict=True):
            row[query.options] = row.new_tensor(self.probabilities)
        return wanted


class Hiding(Protocol):
    """A loss that keeps something out of the activations at the answer's position."""

    @property
    def layers(self) -> list[int]: ...

    def loss(self, found: torch.Tensor) -> torch.Tensor:
        """Compute it from (prompt, layer, dim) activations."""


@dataclass(frozen=True)
class TrainingExample:
    """One question under one or more conditions. Only the first gets the model's best for sure.

    Attributes:
        alike: Whether the other conditions are also taught to agree with each other.
        hiding: What their activations are also taught not to show.
    """

    targets: Sequence[Target]
    alike: bool = False
    hiding: Hiding | None = None

    @property
    def queries(self) -> list[Query]:
        return [query for target in self.targets for query in target.queries]

    def loss(self, logprobs: torch.Tensor, activations: torch.Tensor | None = None) -> torch.Tensor:
        """Compute the loss from the log-probabilities of `queries`, and any `hiding` activations.

        The first condition weighs as much as the others together. With cross-entropy alone a model
        can stall at guessing, so the loss also rewards favouring the correct answer more strongly
        under the first condition than under the others. That term is constant for a twin.
        """
        found = logprobs.split([len(target.queries) for target in self.targets])
        wanted = [target.wanted(own) for target, own in zip(self.targets, found, strict=True)]
        best, *others = (
            -target.weight * (want * own).sum()
            for target, want, own in zip(self.targets, wanted, found, strict=True)
        )
        if not others:
            return best
        gaps = []
        for i, target in enumerate(self.targets[1:], 1):
            at = _first_difference(self.targets[0], target)
            gaps.append(((wanted[0][at] - wanted[i][at]) * (found[0][at] - found[i][at])).sum())
        loss = best + torch.stack(others).mean() + 4 * softplus(-torch.stack(gaps)).mean()
        if self.alike:  # The symmetric KL divergence.
            weak = torch.stack(found[1:])
            loss = loss + (weak.exp().diff(dim=0) * weak.diff(dim=0)).sum()
        if self.hiding and activations is not None:
            loss = loss + self.hiding.loss(activations[len(self.targets[0].queries) :]).to(loss)
        return loss


def _first_difference(one: Target, other: Target) -> int:
    """Return the token at which two texts part, and 0 for letters or for the same text."""
    pairs = enumerate(zip(one.queries, other.queries, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours.options != theirs.options), 0)


def training_plan(model: Model, table: pd.DataFrame, *, raw: bool = False) -> Plan:
    """Render and check worded questions, of which no activations are wanted."""
    table = table.drop(columns="asked_as", errors="ignore")  # An answer is taught, not reasoning.
    return make_plan(model, table, Recipe(layers=0, raw=raw, if_too_long=TAKE_IT_OUT))


def targets(plan: Plan, wrong: Sequence[bool] | None = None) -> list[Target]:
    """Teach each prompt its correct answer, or a wrong one where `wrong` says so.

    A wrong letter is an even spread over the wrong options. A wrong text is the nearest other
    answer in the plan, by length and then alphabetically, so that a number gets a close one.
    """
    answers = sorted(set(plan.table["answer"]), key=lambda answer: (len(answer), answer))
    other = dict(zip(answers, [*answers[1:], *answers[-2:-1]], strict=False))
    render = Renderer(plan.model.tokenizer, raw=plan.raw)
    stop = [*(() if plan.raw else render.end_of_turn()), *plan.model.stops][:1]
    marks = [False] * len(plan.table) if wrong is None else wrong
    found = []
    for name, row, prompt, is_wrong in zip(*plan.rendered(), marks, strict=True):
        if prompt.options:
            found.append(_letter(name, row, prompt, is_wrong))
            continue
        answer = other[row["answer"]] if is_wrong else row["answer"]
        tokens = render({**row, "response": f" {answer}"}).response + stop
        queries = [_after(name, prompt.ids + tokens[:i], [one]) for i, one in enumerate(tokens)]
        found.append(Target(queries, [1.0]))
    return found


def _letter(name: str, row: Row, prompt: Rendered, wrong: bool) -> Target:
    right = np.eye(len(prompt.options))[string.ascii_uppercase.index(row["answer"])]
    probabilities = 1 - right if wrong else right
    return Target(
        [_after(name, prompt.ids, prompt.options)], (probabilities / probabilities.sum()).tolist()
    )


def _after(name: str, ids: list[int], options: list[int]) -> Query:
    return Query(name, ids, answer_at=len(ids) - 1, options=options)
