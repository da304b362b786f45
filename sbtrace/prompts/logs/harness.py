"""Read the files that lm-evaluation-harness writes with `--log_samples`."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from sbtrace.prompts.cells import as_name, leaves, unpacked
from sbtrace.prompts.logs.samples import (
    FIRST_SCORE,
    add_verdicts,
    answer_fields,
    log_source,
    looks_cut_short,
    option_fields,
    pick_scorer,
    prompt_fields,
    sample_item,
)
from sbtrace.prompts.records import Source
from store import InputError
from store.readers.records import Record, listing, notice

NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter"}
NOT_METRICS |= {"metrics", "doc_hash", "prompt_hash", "target_hash", "bypass"}
# One run writes a file of this name for each of its tasks.
FILE_NAME = re.compile(r"(?<=samples_)(?P<task>[^/]+)(?=_\d{4}-\d\d-\d\dT[^/]*$)")
_USUAL_LIMIT = 256  # tokens
# Each metric divides an option's log-likelihood by this length before it picks the best option.
LENGTHS: dict[str, Callable[[str], int]] = {
    "acc": lambda option: 1,
    "acc_norm": len,
    "acc_bytes": lambda option: len(option.encode()),
}


class Ranking(NamedTuple):
    """A ranking holds a multiple-choice record, with its options and their log-likelihoods."""

    record: Record
    options: list[str]  # Each starts with the task's delimiter, which is usually a space.
    scores: list[float]
    written: bool  # Whether the document holds the options just so, which rules out a delimiter.

    def best(self, metric: str, delimiter: str) -> int:
        """Return the position of the option that the metric ranks first."""
        length = LENGTHS[metric or "acc"]
        scores = [
            score / max(length(option.removeprefix(delimiter)), 1)
            for option, score in zip(self.options, self.scores, strict=True)
        ]
        return scores.index(max(scores))


def read_harness(source: Source, scorer: str) -> Source:
    """Return a record for each document, judged by the filter and metric that `scorer` names."""
    try:
        return log_source(source.name, _documents(source, scorer))
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{source.name} is not laid out as lm-evaluation-harness writes its logs ({error!r}). "
            "Give the file as it was written, or a table with the columns text, response and "
            "correct."
        ) from error


def _documents(source: Source, scorer: str) -> list[Record]:
    filters = _by_filter(source.records)
    names = {
        metric if len(filters) == 1 else f"{name}/{metric}": (name, metric)
        for name, rows in filters.items()
        for metric in rows[0].fields
        if metric not in NOT_METRICS and metric in rows[0].fields.get("metrics", [metric])
    }
    if scorer in ("", FIRST_SCORE) and "acc" in names and len(names) > 1:
        notice(
            f"{source.name}: read 'acc' of {listing(names)}. For another, add #NAME to the path."
        )
        scorer = "acc"
    chosen = pick_scorer(names, scorer, source.name)
    name, metric = names[chosen] if chosen else (next(iter(filters)), "")
    task = FILE_NAME.search(source.name)
    records, rankings = [], []
    for origin, row in filters[name]:
        subject, question = (row["doc"].get(key) for key in ("subject", "question"))
        fields = {
            "answer": str(row["target"]),
            "item_id": sample_item(row["doc"]),
            "score": row.get(metric),
            "subject": subject if isinstance(subject, str) else None,
            "task": task and task["task"],
            "logged_question": question if isinstance(question, str) else None,
            "sample_id": as_name(row["doc_id"], "doc_id", origin),
        }
        records.append(Record(origin, fields))
        requests = [_listed(request) for request in _listed(row["arguments"])]
        fields |= _prompt(requests[0][0])
        if len(requests) > 1 and isinstance(requests[0][1], str):
            rankings.append(_ranked(records[-1], requests, row, metric))
        else:
            fields |= _generated(requests, row, origin) | answer_fields(_accepted(row))
            fields |= option_fields(fields, [])
    add_verdicts(records, source.name)
    _choose(rankings, metric)
    if "text" in records[0].fields:
        notice(f"{source.name}: its prompts already include any chat template, so none is added.")
    return records


def _by_filter(records: list[Record]) -> dict[str, list[Record]]:
    """Group the records by filter, since the harness logs every document once for each filter.

    Older versions do not name their filters, so those are numbered.
    """
    seen: Counter[str] = Counter()
    filters: dict[str, list[Record]] = {}
    for record in records:
        document = sample_item(record.fields["doc_id"], record.fields["doc"])
        seen[document] += 1
        filters.setdefault(record.fields.get("filter", str(seen[document])), []).append(record)
    return filters


def _listed(arguments: Any) -> list[Any]:
    """Return the arguments as a list. Newer versions write an object with numbered keys."""
    if isinstance(arguments, list):
        return arguments
    return [arguments[key] for key in sorted(arguments, key=lambda key: (len(key), key))]


def _prompt(context: Any) -> dict[str, Any]:
    if isinstance(context, str):
        return {"text": context}
    (chat,) = context  # The messages that were sent to a chat API are logged as JSON text.
    return prompt_fields(json.loads(chat))


def _accepted(row: dict[str, Any]) -> list[str]:
    """Return a record's targets. Several are logged as the text of a list."""
    target = row["target"]
    several = unpacked(target)
    are_texts = isinstance(several, list) and all(isinstance(one, str) for one in several)
    # A document that holds that very text asks for a list as the answer.
    return several if are_texts and target not in leaves(row["doc"]) else [str(target)]


def _generated(requests: list[list[Any]], row: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return the generated reply, and the answer that the filter extracted from it."""
    kinds = [type(argument) for request in requests for argument in request[1:]]
    if kinds != [dict] or len(replies := row["resps"][0]) != 1:
        raise InputError(
            f"{origin}: this is not one prompt with one reply. Use a multiple_choice task, or a "
            "generate_until task with repeats: 1, and with no images."
        )
    (read,) = row["filtered_resps"]
    read = ", ".join(map(str, read)) if isinstance(read, list) else read
    settings = _sampling(requests[0][1])
    is_cut = looks_cut_short(str(replies[0]), settings["max_tokens"])
    return {
        "response": replies[0],
        "choice": "" if read == "[invalid]" else read,
        "logged_settings": settings,
    } | ({"finished": False} if is_cut else {})


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    """Return how a reply was generated. The harness decodes greedily unless it is told not to."""
    limits = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
    stops = given.get("until") or []
    settings = {
        "max_tokens": int(next(filter(None, map(given.get, limits)), _USUAL_LIMIT)),
        "stop": [stops] if isinstance(stops, str) else stops,
    }
    if not given.get("do_sample", given.get("temperature")):
        return settings | {"temperature": 0}
    return settings | {key: given[key] for key in ("temperature", "top_p", "top_k") if key in given}


def _ranked(record: Record, requests: list[list[Any]], row: dict[str, Any], metric: str) -> Ranking:
    """Return the options that follow a record's prompt, and their log-likelihoods."""
    # Requests with no context serve only to normalise the scores.
    asked = [request for request in requests if request[0]]
    if not asked or any(len(request) > 2 or request[0] != asked[0][0] for request in asked):
        raise InputError(
            f"{record.origin}: the options do not follow one prompt of text, so there is no prompt "
            "to read. Use a task that asks a question and scores each answer to it."
        )
    if metric and metric not in LENGTHS:
        raise InputError(
            f"{record.origin}: {metric!r} does not say which option the model chose. "
            f"After the path, name one of {listing(LENGTHS)} (FILE#acc), or FILE#none."
        )
    options = [request[1] for request in asked]
    scores = [float(row["filtered_resps"][n][0]) for n in range(len(options))]
    document = json.dumps(row["doc"])
    return Ranking(record, options, scores, all(json.dumps(one) in document for one in options))


def _choose(rankings: list[Ranking], metric: str) -> None:
    """Take the option that the metric ranks first as each reply, and name the correct one.

    The harness measures an option as the task wrote it, and the log does not say whether a leading
    space belongs to the option or is the task's delimiter. The likelier reading is tried first, and
    the other if that one contradicts a verdict.
    """
    starts = {option[:1] for ranking in rankings for option in ranking.options}
    delimiters = [*starts, ""] if len(starts) == 1 and "".join(starts).isspace() else [""]
    if all(ranking.written for ranking in rankings):
        delimiters.reverse()
    for delimiter in delimiters:
        chosen = [ranking.best(metric, delimiter) for ranking in rankings]
        try:
            answers = _targets(rankings, chosen)
            break
        except InputError:
            if delimiter == delimiters[-1]:
                raise
    # This is what stands between the prompt and every option.
    shared = os.path.commonprefix([one for ranking in rankings for one in ranking.options])
    settings = {"ranked": metric or "acc", "lead": shared.removesuffix(shared.lstrip())}
    for (record, options, *_), best, answer in zip(rankings, chosen, answers, strict=True):
        reply = options[best]
        record.fields.update(answer_fields(answer), response=reply, choice=reply)
        record.fields.update(logged_settings=settings)
        record.fields.update(logged_options=[*map(str.strip, options)], n_options=len(options))


def _targets(rankings: list[Ranking], chosen: list[int]) -> list[list[str]]:
    """Return the texts of each record's correct options, given the option that the model chose.

    The harness logs a target either as an option's text or as its position from 0. One of these two
    readings must agree with every verdict in the file.
    """

    def by_text(target: str, options: list[str]) -> list[int]:
        return [options.index(target.strip())] if target.strip() in options else []

    def by_number(target: str, options: list[str]) -> list[int]:
        numbers = target.strip("[]").split(", ")
        return [n for n in range(len(options)) if str(n) in numbers]

    readings, reached = [], 0
    for read in (by_text, by_number):
        answers = []
        for ranking, best in zip(rankings, chosen, strict=True):
            fields, options = ranking.record.fields, [one.strip() for one in ranking.options]
            right = read(fields["answer"], options)
            if not right or fields["correct"] not in (None, best in right):
                break
            answers.append([options[n] for n in right])
        else:
            readings.append(answers)
        reached = max(reached, len(answers))
    if not readings or readings[0] != readings[-1]:
        origin, fields = rankings[0 if readings else reached].record
        raise InputError(
            f"{origin}: the target {listing([fields['answer']])} and the scores do not show which "
            "option is right. Give a table with the columns text, answer, response and correct."
        )
    return readings[0]
