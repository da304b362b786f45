"""Read the logs that the Inspect evaluation framework writes."""

import re
from typing import Any

from sbtrace.prompts.cells import as_name
from sbtrace.prompts.logs.samples import add_verdicts, pick_scorer, prompt_fields, sample_item
from sbtrace.prompts.records import Record, Source, notice
from store import InputError


def read_inspect(source: Source, scorer: str) -> list[Record]:
    """Return a record for each sample and epoch, judged by the scorer that `scorer` names."""
    name, ((_, log),) = source.name, source.records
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
    if (status := log.get("status", "started")) != "success":
        notice(f"{name}: the run's status is {status!r}, so samples may be missing.")
    if any(step.get("params", {}).get("shuffle") for step in log.get("plan", {}).get("steps", [])):
        raise InputError(
            f"{name}: multiple_choice(shuffle=...) rewrites its prompts and replies, so they "
            "are not what the model saw. Run it again with the data set's shuffle_choices instead."
        )
    records, unanswered, thinking = [], [], 0
    for sample in log.get("samples") or []:
        origin = f"{name}, sample {sample['id']}, epoch {sample['epoch']}"
        ends_in_reply = [message["role"] for message in sample["messages"][-1:]] == ["assistant"]
        if sample["output"].get("choices") and (ends_in_reply or not sample.get("error")):
            records.append(Record(origin, _fields(sample, log, origin)))
            thinking += any(map(_is_reasoning, sample["messages"][-1]["content"]))
        else:
            unanswered.append(origin)
    if not records:
        raise InputError(
            f"{name} holds no sample with a reply. Give the log of a run that got that far, "
            "made without --no-log-samples."
        )
    if unanswered:
        notice(f"Left out {len(unanswered)} sample(s) with no reply. The first is {unanswered[0]}.")
    held = len(records) + len(unanswered)
    if (total := (log.get("results") or {}).get("total_samples", 0)) > held:
        notice(f"{name} holds only {held} of the run's {total} samples.")
    if thinking:
        notice(f"{name}: left the model's reasoning out of {thinking} response(s).")
    return records


def _fields(sample: dict[str, Any], log: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return the prompt, the reply, the scores and the identifiers of one sample."""
    tools = [event.get("tools") for event in sample.get("events", []) if event["event"] == "model"]
    *messages, reply = (_turn(message, sample, origin) for message in sample["messages"])
    if any(tools[:1]) or reply["role"] != "assistant":
        raise InputError(
            f"{origin}: the model had tools, or the last message is not its reply, so the prompt "
            "cannot be given again. Use a task that ends with a plain answer."
        )
    # This setting reaches the model, but not the sample's messages.
    config = log["eval"].get("model_generate_config", {}) | log.get("plan", {}).get("config", {})
    if system := config.get("system_message"):
        messages.insert(0, {"role": "system", "content": system})
    asked = sample["input"]
    turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    question = [_turn(turn, sample, origin) for turn in turns if turn["role"] != "system"]
    target = sample["target"]
    answer = ", ".join(target) if isinstance(target, list) else target
    metadata = sample.get("metadata") or {}
    return prompt_fields(messages) | {
        "response": reply["content"],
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


def _turn(message: dict[str, Any], sample: dict[str, Any], origin: str) -> dict[str, str]:
    """Return a message as a role and plain text, without the model's reasoning."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts = [part for part in parts if not _is_reasoning(part)]
    if message.get("tool_calls") or any(part["type"] != "text" for part in parts):
        raise InputError(
            f"{origin}: a message holds a tool call, an image or the like, so the prompt cannot be "
            "given again. Use a task whose messages are plain text."
        )
    # Inspect joins parts with line breaks, and stores long texts as attachments.
    text = "\n".join(
        sample["attachments"][stored[1]]
        if (stored := re.fullmatch(r"(?:attachment|tc)://(\w+)", part["text"]))
        else part["text"]
        for part in parts
    )
    return {"role": message["role"], "content": text}


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part["type"] == "reasoning"


def _scores(sample: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return each score with the answer that its scorer extracted. A scorer may give several."""
    if sample.get("error") or sample.get("invalidation"):
        return {}
    scores = {}
    for name, score in (sample.get("scores") or {}).items():
        values = score["value"] if isinstance(score["value"], dict) else {"": score["value"]}
        for key, value in values.items():
            scores[f"{name}/{key}" if key else name] = value, score.get("answer")
    return scores
