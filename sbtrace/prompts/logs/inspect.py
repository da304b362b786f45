"""Read the logs that the Inspect evaluation framework writes."""

import re
from dataclasses import replace
from typing import Any

from sbtrace.prompts.cells import as_name
from sbtrace.prompts.chat import reply_fields, report_hidden
from sbtrace.prompts.logs.inspect_events import (
    as_written,
    config_used,
    events_of,
    input_of,
    resolved,
    tools_offered,
    was_edited,
)
from sbtrace.prompts.logs.samples import add_verdicts, pick_scorer, prompt_fields, sample_item
from sbtrace.prompts.records import Record, Source, notice
from sbtrace.prompts.tools import read_tools
from sbtrace.prompts.turns import TurnReader
from store import InputError
from store.transcript import Turn, paragraphs

# With these stop reasons, Inspect may store the server's error message in place of a reply.
FAILED_STOPS = {"model_length", "content_filter"}
# With these reasons, a score reflects an operator's decision or a broken scorer, and not the reply.
NOT_VERDICTS = {"zeroed", "excluded", "grader_failed", "scoring_failed"}
# sbtrace's own scorer puts this key in a score's metadata. Its value is a probe's logit.
PROBE_MARK = "sbtrace"
SHUFFLED = "Choices were shuffled before generating a response"
COMPACTED = "Inspect shortened the history as it ran, so the model saw less than the messages hold"
EDITED = "the solver changed the last reply after the model wrote it, and it is read as changed"


def read_inspect(source: Source, scorer: str) -> list[Record]:
    """Return a record for each sample and epoch, judged by the scorer that `scorer` names."""
    name, ((_, log),) = source.name, source.records
    if (status := log.get("status", "started")) != "success":
        notice(f"{name}: the run's status is {status!r}, so samples may be missing.")
    records = _replies(log, name)
    if (epochs := len({fields["epoch"] for _, fields in records})) > 1:
        notice(f"{name}: each of {epochs} epochs gives a row, with its own reply and verdict.")
    # An archive holds the samples in the order in which they finished.
    records.sort(key=lambda record: (record.fields["epoch"], record.fields["sample_id"].zfill(20)))
    chosen = pick_scorer((key for _, fields in records for key in fields["scores"]), scorer, name)
    for _, fields in records:
        fields["score"], fields["choice"] = fields.pop("scores").get(chosen, (None, None))
    add_verdicts(records, name)
    return records


def _replies(log: dict[str, Any], name: str) -> list[Record]:
    """Return the samples that the model answered, and log a notice about any that are missing."""
    planned = any(map(_asks_for_shuffling, log.get("plan", {}).get("steps", [])))
    records, unanswered, stopped = [], [], []
    altered: dict[str, list[str]] = {COMPACTED: [], EDITED: []}
    read = TurnReader(between_texts="\n")  # Inspect joins the parts of a message so.
    for sample in log.get("samples") or []:
        origin = f"{name}, sample {sample['id']}, epoch {sample['epoch']}"
        if planned or _was_shuffled(sample):
            raise InputError(
                f"{name}: multiple_choice(shuffle=...) rewrites its prompts and replies, so they "
                "are not what the model saw. Run it again with the data set's shuffle_choices."
            )
        outputs = sample["output"].get("choices")
        ends_in_reply = [message["role"] for message in sample["messages"][-1:]] == ["assistant"]
        if outputs and outputs[0].get("stop_reason") in FAILED_STOPS:
            stopped.append(origin)
        elif outputs and (ends_in_reply or not sample.get("error")):
            messages = as_written(sample)
            fields = _fields(sample, messages, log, origin, read)
            records.append(Record(origin, fields))
            is_edited = fields["tools"] and ends_in_reply and was_edited(messages[-1], sample)
            altered[EDITED] += [origin] * bool(is_edited)
            altered[COMPACTED] += [origin] * bool(events_of(sample, "compaction"))
        else:
            unanswered.append(origin)
    if stopped:
        notice(
            f"Left out {len(stopped)} sample(s) that ran out of context or met a content filter, "
            f"since Inspect may store an error message as their reply. The first is {stopped[0]}."
        )
    if not records:
        raise InputError(
            f"{name} holds no sample with a reply. Give the log of a run that got that far, "
            "made without --no-log-samples."
        )
    if unanswered:
        notice(f"Left out {len(unanswered)} sample(s) with no reply. The first is {unanswered[0]}.")
    held = len(records) + len(unanswered) + len(stopped)
    if (total := (log.get("results") or {}).get("total_samples", 0)) > held:
        notice(f"{name} holds only {held} of the run's {total} samples.")
    _report_altered(altered)
    report_hidden(read, name)
    return records


def _report_altered(altered: dict[str, list[str]]) -> None:
    for how, origins in altered.items():
        if origins:
            notice(f"In {len(origins)} sample(s), {how}. The first is {origins[0]}.")


def _asks_for_shuffling(step: dict[str, Any]) -> bool:
    """Return whether a solver was given `shuffle`, which some versions log under `kwargs`."""
    inner = (step.get(key) for key in ("params", "kwargs"))
    return bool(step.get("shuffle")) or any(
        _asks_for_shuffling(one) for one in inner if isinstance(one, dict)
    )


def _was_shuffled(sample: dict[str, Any]) -> bool:
    """Return whether the options were shuffled, which the plan of a wrapped solver does not show.

    The `choice` scorer says so in its explanation. With any other scorer, the event of the model's
    call lists the options in another order than the sample's messages do.
    """
    for score in (sample.get("scores") or {}).values():
        versions = [score, *(score.get("history") or [])]
        if any(str(version.get("explanation")).startswith(SHUFFLED) for version in versions):
            return True
    calls = events_of(sample, "model")
    if not calls:
        return False
    sent = _listed_options(input_of(calls[0], sample), sample)
    kept = _listed_options(sample["messages"], sample)
    return sent != kept and sorted(sent) == sorted(kept)


def _listed_options(messages: list[dict[str, Any]], sample: dict[str, Any]) -> list[str]:
    contents = [message["content"] for message in messages if message["role"] == "user"]
    text = "\n".join(resolved(content, sample) for content in contents if isinstance(content, str))
    return re.findall(r"^[A-Z]\) (.*)$", text, re.MULTILINE)


def _fields(
    sample: dict[str, Any], messages: list[Any], log: dict[str, Any], origin: str, read: TurnReader
) -> dict[str, Any]:
    """Return the transcript, the scores and the identifiers of one sample."""
    turns = read([_as_sent(message) for message in messages], origin)
    # This setting reaches the model, but not the sample's messages.
    if (config := config_used(messages, sample)) is None:
        planned = log.get("plan", {}).get("config", {})
        config = log["eval"].get("model_generate_config", {}) | planned
    if system := config.get("system_message"):
        turns.insert(0, Turn("system", system))
    if not any(turn.role == "assistant" for turn in turns):
        raise InputError(
            f"{origin}: its messages hold no turn of the model's. Use a task whose solver keeps "
            "the conversation in the sample's messages."
        )
    reply = turns.pop() if turns[-1].role == "assistant" else Turn("assistant")
    prompt = prompt_fields([turn.stored() for turn in turns])
    if "prefill" in prompt:  # The reply began in the turn before.
        reply = replace(reply, reasoning=paragraphs(turns[-1].reasoning, reply.reasoning))
    asked = sample["input"]
    given = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    question = [
        {"role": turn.role, "content": turn.content}
        for turn in TurnReader("\n")(resolved(given, sample), origin)
        if turn.role != "system"
    ]
    target = sample["target"]
    answer = ", ".join(target) if isinstance(target, list) else target
    metadata = sample.get("metadata") or {}
    return {
        **prompt,
        **reply_fields(reply),
        "tools": read_tools(tools_offered(messages, sample), origin) or None,
        "answer": answer,
        # Shuffled choices change the correct letter, but not the question.
        "item_id": sample_item(question, sorted(sample.get("choices") or [answer])),
        "scores": _scores(sample),
        "subject": metadata.get("subject"),
        "task": log["eval"]["task"],
        "sample_id": as_name(sample["id"], "id", origin),
        "epoch": sample["epoch"],
        "evaluated_model": log["eval"].get("model"),
        "metadata": metadata or None,
    }


def _as_sent(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message as Inspect sends it to a model, with a tool's error as its result."""
    if message["role"] == "tool" and message.get("error"):
        return message | {"content": f"Error: {message['error']['message']}"}
    return message


def _scores(sample: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return each score with the answer that its scorer extracted. A scorer may give several."""
    interrupted = (sample.get("limit") or {}).get("type") == "operator"
    if sample.get("error") or sample.get("invalidation") or interrupted:
        return {}
    scores = {}
    for name, score in (sample.get("scores") or {}).items():
        from_probe = PROBE_MARK in (score.get("metadata") or {})
        if from_probe or score.get("reason") in NOT_VERDICTS or _was_edited_to_zero(score):
            continue
        values = score["value"] if isinstance(score["value"], dict) else {"": score["value"]}
        for key, value in values.items():
            scores[f"{name}/{key}" if key else name] = value, score.get("answer")
    return scores


def _was_edited_to_zero(score: dict[str, Any]) -> bool:
    """Return whether someone set a score to 0 after the run, which is usually a penalty."""
    history = score.get("history") or [score]
    return score["value"] == 0 and history[0]["value"] != 0
