"""Get the model's answer to each question, and mark it right or wrong."""

import string
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sbtrace.asking.again import asked_as, options_to_rank
from sbtrace.asking.graders import ToGrade
from sbtrace.asking.render import Rendered
from sbtrace.asking.thinking import has_verdict
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.engine.job_types import Edits
from sbtrace.model import Model
from sbtrace.prompts.logs.harness import LENGTHS
from sbtrace.prompts.replies import logged_choice, second_opinion
from sbtrace.recording.plan import (
    Plan,
    Row,
    rows_of,
)
from store.disk.encoding import Values
from store.grading import Grade
from store.grading.rows import with_prefill
from store.transcript import given_reply

_MARKS = ["choice", "correct", "answered", "sample_correct", "sample_answered"]
# The variables that `grades` reads.
GRADING = [*_MARKS, "response", "reply", "finished", "sample_response", "sample_finished"]


@dataclass(frozen=True)
class Reply:
    """One reply to a prompt, given or generated."""

    text: str  # the response, without any reasoning that was asked for
    tokens: list[int]  # those that a response position reads
    finished: bool = True  # false if the token limit cut it short
    reasoning: str = ""
    # By position, the (layer, dim) activations that were taken while it was written.
    taken: dict[str, np.ndarray] = field(default_factory=dict)


def replies(
    plan: Plan,
    forward: Forward,
    names: Sequence[str],
    rows: Sequence[Row],
    prompts: Sequence[Rendered],
    edits: Edits,
) -> list[list[Reply]]:
    """Return each row's given or first reply, then its samples. Unwanted ones are empty."""
    decoding = plan.decoding
    found = [
        [_given(row, prompt), *[Reply("", [])] * decoding.samples]
        for row, prompt in zip(rows, prompts, strict=True)
    ]

    def query(i: int, sample: int) -> Query:
        # A log's question is asked in the log's own way as its first variant.
        draw = rows[i]["variant"] + (not asked_as(rows[i])) if plan.kinds[i].sampled else sample
        return Query(
            names[i],
            plan.answered_prompts[i].rendered().ids,
            temperature=decoding.temperature if draw else decoding.first_temperature,
            top=decoding.top,
            stop_texts=decoding.stop_texts,
            seed=decoding.seed << 32 | draw,
            reads_reply=plan.reads_while_writing and not sample and not plan.kinds[i].forced,
            targets=plan.edit_targets[i],
        )

    # A forced row copies the reply of the row before it. Only at the start of a block, where that
    # row is missing, is the reply written again.
    copies = [i for i, kind in enumerate(plan.kinds) if i and kind.forced and plan.generated[i]]
    queries = {
        (i, sample): query(i, sample)
        for i, kind in enumerate(plan.kinds)
        if plan.generated[i] and i not in copies
        for sample in range(1 + decoding.samples * kind.in_text)
    }
    if ranked := {i: queries.pop((i, n)) for i, n in list(queries) if prompts[i].ranked}:
        for i, reply in _likeliest(plan, forward, ranked, rows, edits).items():
            found[i][0] = reply
    if queries:
        layers = plan.layers if plan.reads_while_writing else []
        written = forward.generate(list(queries.values()), decoding.max_new_tokens, edits, layers)
        for (i, sample), one in zip(queries, written, strict=True):
            after = prompts[i] if plan.think else None
            reply = as_reply(plan.model, one.tokens, decoding.stop_texts, thinking_after=after)
            if one.mean is not None and one.last is not None:
                reply = replace(reply, taken={"response_mean": one.mean, "response_last": one.last})
            found[i][sample] = reply
    for i in copies:
        found[i] = [replace(reply, taken={}) for reply in found[i - 1]]
    return found


def _likeliest(
    plan: Plan, forward: Forward, queries: dict[int, Query], rows: Sequence[Row], edits: Edits
) -> dict[int, Reply]:
    """Take each question's likeliest option as its reply, as lm-evaluation-harness does."""
    options = {i: plan.prompts[i].rest.ranked for i in queries}
    pairs = [(queries[i], tokens) for i in queries for tokens in options[i]]
    asked, continuations = zip(*pairs, strict=True)
    scores, length = (
        iter(forward.likelihoods(asked, continuations, edits)),
        LENGTHS[plan.decoding.ranked],
    )
    found = {}
    for i in queries:
        best = int(
            np.argmax([next(scores) / (length(text) or 1) for text in rows[i]["logged_options"]])
        )
        found[i] = Reply(options_to_rank(rows[i])[best], options[i][best])
    return found


def _given(row: Row, prompt: Rendered) -> Reply:
    turn = given_reply(row)
    finished = row.get("finished") is not False
    return Reply(row.get("response", ""), prompt.response, finished, turn.reasoning if turn else "")


def as_reply(
    model: Model,
    tokens: list[int],
    stop_texts: Sequence[str] = (),
    *,
    thinking_after: Rendered | None = None,
) -> Reply:
    """Decode generated tokens. Give their prompt as `thinking_after` to set the reasoning apart."""
    finished = tokens[-1] in model.stops
    words = tokens[:-1] if finished else tokens
    # The stop token is no part of a reply, unless it is all there is to read.
    read, text = words or tokens, model.tokenizer.decode(words)
    if ends := [text.index(stop) for stop in stop_texts if stop in text]:
        text, finished = text[: min(ends)], True
        covering = (words[:n] for n in range(1, len(words) + 1))
        read = next(some for some in covering if model.tokenizer.decode(some).startswith(text))
    if thinking_after is None:
        return Reply(text, read, finished)
    reasoning, response = thinking_after.split(text, finished)
    return Reply(response, read, finished, reasoning)


def marks(
    plan: Plan, rows: Sequence[Row], logprobs: np.ndarray, top: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each row's `choice`, whether it is `correct`, and whether the model `answered`.

    They come from a log's verdict or from the options' probabilities. `grades` fills in the others.
    """
    found = []
    for i, row in enumerate(rows):
        options = plan.prompts[i].rest.options
        if plan.kinds[i].logged:
            right = has_verdict(row) and row["correct"]
            found.append((logged_choice(row), right, right))
        elif options and not row.get("response") and not _grader_reads(plan, i, row):
            letter = string.ascii_uppercase[np.nanargmax(logprobs[i])]
            found.append((letter, letter == row.get("answer"), top[i] in options))
        else:
            found.append(("", False, False))
    choice, correct, answered = zip(*found, strict=True)
    return {
        "choice": np.array(choice, object),
        "correct": np.array(correct, bool),
        "answered": np.array(answered, bool),
    }


def grades(plan: Plan, values: Values, kept: MutableMapping[str, str]) -> dict[str, np.ndarray]:
    """Grade the replies among a block's values, and return its marks with those filled in.

    The values are those of `GRADING` that a cube or a sweep has, just computed or read back. This
    needs no model, so a grader may itself call sbtrace, and a store can be graded again. `kept`
    holds a judge's verdicts.
    """
    replies: dict[tuple[str, Any], ToGrade | None] = {}
    found = {name: values[name].copy() for name in _MARKS if name in values}
    for i, (name, row) in enumerate(rows_of(plan.table)):
        if plan.kinds[i].logged:
            # A scorer rejects a refusal as it does a wrong answer, and the rules tell them apart.
            answered = found["correct"][i] or second_opinion(row) is not None
            for key in found.keys() & {"answered", "sample_answered"}:
                found[key][i] = answered
        for prefix, at, text in (
            _places(plan, i, row, values) if _grader_reads(plan, i, row) else ()
        ):
            finished = f"{prefix}finished" not in values or values[f"{prefix}finished"][at]
            finished = finished and row.get("finished") is not False
            replies[prefix, at] = _to_grade(plan, i, ToGrade(name, row, text, bool(finished)))
    graded = iter(plan.grader.grade_all(list(filter(None, replies.values())), kept))
    for (prefix, at), reply in replies.items():
        marked = (next(graded) if reply else Grade("", None)).marks()
        for key in (key for key in marked if prefix + key in found):
            found[prefix + key][at] = marked[key]
    return found


def _grader_reads(plan: Plan, i: int, row: Row) -> bool:
    """A lettered question's given turn may hold only reasoning. Its probabilities decide then."""
    has_reply = plan.generated[i] or row.get("response") or not row.get("options")
    return bool(plan.kinds[i].graded and has_reply)


def _places(plan: Plan, i: int, row: Row, values: Values) -> Iterator[tuple[str, Any, str]]:
    """Yield each reply to a prompt: its variables' prefix, its index in them, and its text."""
    if "reply" in values:  # A sweep has one in each run.
        yield from (("", (run, i), text) for run, text in enumerate(values["reply"][:, i]))
        return
    yield "", i, values["response"][i] if plan.generated[i] else row.get("response", "")
    if plan.generated[i] and plan.kinds[i].in_text and "sample_response" in values:
        yield from (("sample_", (i, n), t) for n, t in enumerate(values["sample_response"][i]))


def _to_grade(plan: Plan, i: int, reply: ToGrade) -> ToGrade | None:
    if plan.think and plan.generated[i]:
        # A reply that never reached its end has no answer, whatever a grader would say.
        return reply if reply.finished and reply.text else None
    return reply._replace(text=with_prefill(reply.row, reply.text))


def widened(logprobs: np.ndarray, plan: Plan) -> np.ndarray:
    """Pad with NaN up to the whole run's number of options, which may exceed this block's."""
    lacking = plan.option_tokens.shape[1] - logprobs.shape[-1]
    return np.pad(logprobs, [(0, 0), (0, 0), (0, lacking)], constant_values=np.nan)
