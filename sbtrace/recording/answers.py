"""Get the model's answer to each question, and mark it right or wrong."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sbtrace.asking.graders import Grader
from sbtrace.asking.grading import letter_given
from sbtrace.asking.reasoning import is_reasoning
from sbtrace.asking.render import Rendered
from sbtrace.asking.thinking import has_verdict
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.engine.job_types import Edits
from sbtrace.model import Model
from sbtrace.recording.plan import Plan
from sbtrace.recording.rows import (
    Row,
    answers_in_text,
    is_drawn,
    is_forced,
    is_graded,
    lacks_verdict,
)
from store import InputError
from store.transcript import given_reply


@dataclass(frozen=True)
class Reply:
    """One reply to a prompt, given or generated."""

    text: str  # the response, without any reasoning that was asked for
    tokens: list[int]  # those that a response position reads
    finished: bool = True  # false if the token limit cut it short
    reasoning: str = ""
    thought: bool = False  # whether the model wrote it after being allowed to reason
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
    """Return each row's given or greedy reply, then its samples. Unwanted ones are empty."""
    decoding = plan.decoding
    found = [
        [_given(row, prompt), *[Reply("", [])] * decoding.samples]
        for row, prompt in zip(rows, prompts, strict=True)
    ]

    def query(i: int, sample: int) -> Query:
        draw = 1 + rows[i]["variant"] if is_drawn(rows[i], plan.variants) else sample
        return Query(
            names[i],
            plan.answered_prompts[i].rendered().ids,
            temperature=decoding.temperature if draw else 0.0,
            seed=decoding.seed << 32 | draw,
            reads_reply=plan.reads_while_writing and not sample and not is_forced(rows[i]),
            aim=plan.aims[i],
        )

    # A forced row copies the reply of the row before it. Only at the start of a block, where that
    # row is missing, is the reply written again.
    copies = [i for i, row in enumerate(rows) if i and is_forced(row) and plan.generated[i]]
    queries = {
        (i, sample): query(i, sample)
        for i, row in enumerate(rows)
        if plan.generated[i] and i not in copies
        for sample in range(1 + decoding.samples * answers_in_text(row, plan.think))
    }
    if queries:
        layers = plan.layers if plan.reads_while_writing else []
        written = forward.write(list(queries.values()), decoding.max_new_tokens, edits, layers)
        for (i, sample), one in zip(queries, written, strict=True):
            after = prompts[i] if plan.think else None
            reply = as_reply(plan.model, one.tokens, thinking_after=after)
            if one.mean is not None and one.last is not None:
                reply = replace(reply, taken={"response_mean": one.mean, "response_last": one.last})
            found[i][sample] = reply
    for i in copies:
        found[i] = [replace(reply, taken={}) for reply in found[i - 1]]
    return found


def _given(row: Row, prompt: Rendered) -> Reply:
    turn = given_reply(row)
    return Reply(row.get("response", ""), prompt.response, reasoning=turn.reasoning if turn else "")


def as_reply(model: Model, tokens: list[int], *, thinking_after: Rendered | None = None) -> Reply:
    """Decode generated tokens. Give their prompt as `thinking_after` to set the reasoning apart."""
    finished = tokens[-1] in model.stops
    words = tokens[:-1] if finished else tokens
    # The stop token is no part of a reply, unless it is all there is to read.
    read, text = words or tokens, model.tokenizer.decode(words)
    if thinking_after is None:
        return Reply(text, read, finished)
    reasoning, response = thinking_after.split(text, finished)
    return Reply(response, read, finished, reasoning, thought=True)


def marks(
    names: Sequence[str],
    rows: Sequence[Row],
    prompts: Sequence[Rendered],
    logprobs: np.ndarray,
    top: np.ndarray,
    replies: Sequence[Reply],
    grader: Grader,
) -> dict[str, np.ndarray]:
    """Return each row's `choice`, whether it is `correct`, and whether the model `answered`."""
    found = []
    for name, row, prompt, scores, likeliest, reply in zip(
        names, rows, prompts, logprobs, top, replies, strict=True
    ):
        try:
            found.append(_mark(row, prompt, scores, likeliest, reply, grader))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error.__cause__
    choice, correct, answered = zip(*found, strict=True)
    return {
        "choice": np.array(choice, object),
        "correct": np.array(correct, bool),
        "answered": np.array(answered, bool),
    }


def widened(logprobs: np.ndarray, plan: Plan) -> np.ndarray:
    """Pad with NaN up to the whole run's number of options, which may exceed this block's."""
    lacking = plan.option_tokens.shape[1] - logprobs.shape[-1]
    return np.pad(logprobs, [(0, 0), (0, 0), (0, lacking)], constant_values=np.nan)


def _mark(
    row: Row, prompt: Rendered, logprobs: np.ndarray, top: int, reply: Reply, grader: Grader
) -> tuple[str, bool, bool]:
    if has_verdict(row) or lacks_verdict(row):
        right = has_verdict(row) and row["correct"]
        return _logged_choice(row), right, right or bool(row.get("choice", reply.text))
    if reply.thought and is_graded(row, think=True):
        # A reply that never reached its end is not a wrong answer, whatever a grader would say.
        whole = reply.finished and reply.text
        said, verdict = grader(row, reply.text, True) if whole else ("", None)
        return said, bool(verdict), verdict is not None
    # A row with a given reply has no samples, and their empty places are not the grader's to read.
    if is_graded(row, think=False) and (reply.text or not row.get("response")):
        prefill = row.get("prefill", "")
        text = prefill + reply.text if is_reasoning(prefill) else reply.text
        said, verdict = grader(row, text, reply.finished)
        return said, bool(verdict), verdict is not None
    if prompt.options and not row.get("response"):
        letter = string.ascii_uppercase[np.nanargmax(logprobs)]
        return letter, letter == row.get("answer"), top in prompt.options
    return "", False, False


def _logged_choice(row: Row) -> str:
    """Return the answer that an evaluation's scorer read.

    Some scorers keep the whole reply. If the correct answer is a letter, one is read from that.
    """
    choice = row.get("choice", "")
    lettered = re.fullmatch("[A-Z]", row.get("answer", ""))
    if not lettered or ("choice" in row and re.fullmatch("([A-Z](, ?[A-Z])*)?", choice)):
        return choice
    found = (letter_given(text, string.ascii_uppercase) for text in (choice, row["response"]))
    return next(filter(None, found), "")
