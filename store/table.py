"""Read what a cube records about its prompts, replies and model, and recognise repeated prompts."""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from store.axes import parse_site
from store.errors import InputError
from store.grading.words import opens_with_refusal
from store.transcript import Transcript, Turn, given_reply, task_turns

log = logging.getLogger("sbtrace")

OUTCOMES = CORRECT, WRONG, NO_ANSWER, CUT_SHORT = "correct", "wrong", "no answer", "cut short"


def column(cube: xr.Dataset, name: str, default: object = None) -> np.ndarray:
    """Return a variable along `prompt`. If the cube lacks it, fill in `default`, or refuse."""
    if name in cube.variables and cube[name].dims == ("prompt",):
        values = cube[name].to_numpy()
        if values.dtype.kind in "OSTU" and isinstance(default, str):
            return pd.Series(values.astype(object)).fillna("").astype(str).to_numpy(object)
        return values.astype(object) if values.dtype.kind in "TU" else values
    if default is None:
        have = [str(key) for key, value in cube.variables.items() if value.dims == ("prompt",)]
        raise InputError(f"The cube has no column {name!r}. It has {', '.join(have)}.")
    return np.full(cube.sizes["prompt"], default, object if isinstance(default, str) else None)


def texts_of(cube: xr.Dataset) -> np.ndarray | None:
    """Return the words of each prompt, without the template, or None if the cube has no texts.

    They are those of its tools' definitions and of every turn before the response, with its
    reasoning and its calls.
    """
    if (transcripts := _transcripts(cube)) is None:
        return None
    texts = [
        _lines(*map(json.dumps, one.tools), *(turn.words() for turn in one.turns), prefill)
        for one, prefill in zip(transcripts, column(cube, "prefill", ""), strict=True)
    ]
    return np.array(texts, object)


def replies_of(cube: xr.Dataset) -> np.ndarray:
    """Return the words of each prompt's last turn, with its reasoning and its calls."""
    # A user's own column may be named `reasoning`, so only a cube that was made to think has it.
    reasoning = "reasoning" if cube.attrs.get("think") else "response_reasoning"
    columns = (column(cube, name, "") for name in ("response", reasoning, "response_calls"))
    replies = (
        given_reply({"response": text, "response_reasoning": thought, "response_calls": calls})
        for text, thought, calls in zip(*columns, strict=True)
    )
    return np.array([reply.words() if reply else "" for reply in replies], object)


def _transcripts(cube: xr.Dataset) -> list[Transcript] | None:
    """Return each prompt's transcript. A system prompt in a column is a turn of its own."""
    name = next((name for name in ("text", "rendered") if name in cube.variables), None)
    if name is None:
        return None
    columns = (column(cube, key, "") for key in ("system", "messages", name, "tools"))
    found = []
    for system, messages, text, tools in zip(*columns, strict=True):
        one = Transcript.from_row({"messages": messages, "text": text, "tools": tools})
        found.append(replace(one, turns=(Turn("system", system), *one.turns)))
    return found


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def lettered(answers: np.ndarray) -> bool:
    """Return whether the correct answers are options' letters.

    Free text has the occasional answer of one letter too, so over a tenth must be letters.
    """
    return bool(pd.Series(answers).str.fullmatch("[A-Z]").mean() > 0.1)


def graded_replies(cube: xr.Dataset) -> np.ndarray:
    """Mark the prompts whose answer was read from a reply, not from probabilities or a log."""
    if "grader" in cube.attrs and "graded" in cube.variables:
        return column(cube, "graded").astype(bool)
    # A cube that does not say, such as another tool's, is judged by the columns that it has.
    if "judged" in cube.variables:
        return np.zeros(cube.sizes["prompt"], bool)
    answer, options, response = (column(cube, key, "") for key in ("answer", "options", "response"))
    if "option_logprob" not in cube and not lettered(answer):
        return np.asarray(answer != "")
    was_given = (response != "") & (cube.attrs.get("decoding") == "none")
    is_free_text = (options == "") & (answer != "") & ("response" in cube.variables)
    return np.asarray(was_given | is_free_text)


def outcomes(cube: xr.Dataset) -> np.ndarray:
    """Return which of `OUTCOMES` each reply had. Every analysis counts replies by this.

    A reply is cut short if a token limit, ours or an evaluation's, ended it before its answer. A
    model that was asked to reason answers last. One that was asked for the answer alone may give it
    and then run on, and that answer stands. So does the likeliest option, where there is no reply.
    A refusal gives no answer, however long it goes on.
    """
    written = graded_replies(cube) | column(cube, "judged", False).astype(bool)
    unanswered = ~column(cube, "answered", True).astype(bool)
    unfinished = column(cube, "finished", True) == 0
    if not cube.attrs.get("think"):
        replies = column(cube, "response", "")[unfinished]
        unfinished[unfinished] = [not opens_with_refusal(str(reply)) for reply in replies]
    found = {
        CORRECT: column(cube, "correct") == 1,
        CUT_SHORT: written & unfinished & (unanswered | bool(cube.attrs.get("think"))),
        NO_ANSWER: written & unanswered,
    }
    return np.select(list(found.values()), list(found), WRONG)


def debiased(cube: xr.Dataset) -> np.ndarray:
    """Return each option's log-probability among its question's options, less its letter's mean."""
    logprobs = cube["option_logprob"].transpose("prompt", "option").astype(float)
    centred = logprobs - logprobs.mean("option")
    return np.asarray((centred - centred.mean("prompt")).fillna(-np.inf))


def provenance(cube: xr.Dataset) -> dict[str, object]:
    """Return which model a cube came from, and how that model was shown the prompts."""
    keys = ("model", "revision", "adapter", "dtype", "quantization", "template", "n_layers")
    return plain_attrs(cube, keys)


def at_site(cube: xr.Dataset, site: str) -> xr.Dataset:
    """Return the cube, marked so that its features and tokens are read at this site."""
    return cube.assign_attrs(analysed_site=parse_site(site))


def site_of(cube: xr.Dataset) -> str:
    return str(cube.attrs.get("analysed_site", "residual"))


def plain_attrs(cube: xr.Dataset, keys: Iterable[str]) -> dict[str, object]:
    """Return those of these attrs that the cube has, in the types of JSON."""
    found = {key: cube.attrs[key] for key in keys if key in cube.attrs}
    return {k: v if isinstance(v, dict) else np.asarray(v).tolist() for k, v in found.items()}


def fingerprints(cube: xr.Dataset) -> list[str]:
    """Return the digests that a probe keeps of its training prompts, so as to recognise them."""
    return sorted(set(fingerprints_of(cube).ravel().tolist()))


def fingerprints_of(cube: xr.Dataset) -> np.ndarray:
    """Return (prompt, 2) digests: of each prompt's text, and of its question alone.

    Ids will not do, since two files may both number their items from 1. Without texts the second
    axis is empty.
    """
    transcripts = _transcripts(cube)
    if not transcripts:
        return np.empty((cube.sizes["prompt"], 0), str)
    columns = (column(cube, name, "") for name in ("question", "options", "prefill"))
    digests = []
    for transcript, stem, options, prefill in zip(transcripts, *columns, strict=True):
        # What an agent did is left out, as a response is, so that all runs of a task are alike.
        turns = task_turns(transcript.turns) if transcript.uses_tools else transcript.turns
        text = _lines(*(turn.content for turn in turns), prefill)
        # A last turn such as "Are you sure?" does not tell one question from another.
        spoken = [turn.content for turn in turns if turn.role != "system"]
        # In an agent's run, the stem may be a later turn, such as "Please go on."
        is_later = any(turn.role == "user" for turn in transcript.turns[len(turns) :])
        question = " ".join(spoken if is_later else [*spoken[:-1], stem]) if stem else text
        digests.append([_digest(text), _digest(f"{question} {options}")])
    return np.array(digests)


def _digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.casefold().split()).encode()).hexdigest()[:16]


def among(digests: list[str], cube: xr.Dataset) -> np.ndarray:
    """Mark the prompts whose text or question is among the digests."""
    return np.asarray(np.isin(fingerprints_of(cube), digests).any(axis=1))


def seen_before(fitted_on: list[str], cube: xr.Dataset) -> np.ndarray:
    """Mark the prompts that were fitted on, and warn if that cannot be told."""
    if not fitted_on or not cube.sizes["prompt"] or texts_of(cube) is None:
        log.warning(
            "Nothing shows whether the vector was fitted on these very prompts. Make sure that it "
            "was not, or its scores will look too good."
        )
    return among(fitted_on, cube)


def refuse_overlap(fitted_on: list[str], cube: xr.Dataset) -> None:
    seen = seen_before(fitted_on, cube)
    if seen.any():
        text = column(cube, "text", "")[seen][0]
        raise InputError(
            f"{seen.sum()} of the prompts to be scored were also fitted on, such as "
            f"{text[:60]!r}. Take them out of one set or the other."
        )
