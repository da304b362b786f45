"""Read what an Inspect sample records only in its events, such as the tools that were on offer."""

import re
from typing import Any

Sample = dict[str, Any]
Event = dict[str, Any]
Message = dict[str, Any]


def events_of(sample: Sample, kind: str) -> list[Event]:
    """Return the events of one kind, such as "model" for the calls of any model."""
    return [event for event in sample.get("events", []) if event["event"] == kind]


def input_of(call: Event, sample: Sample) -> list[Message]:
    """Return the messages that a model was sent."""
    # An archive stores each message once, and its events refer to ranges of that list.
    pool = (sample.get("events_data") or {}).get("messages", [])
    pooled = [one for start, stop in call.get("input_refs") or [] for one in pool[start:stop]]
    return pooled or call.get("input", [])


def _output_of(call: Event) -> Message:
    choices = (call.get("output") or {}).get("choices")
    return choices[0]["message"] if choices else {}


def resolved(value: Any, sample: Sample) -> Any:
    """Return a value with its texts in full. Inspect stores a long one as an attachment."""
    if isinstance(value, dict):
        return {key: resolved(inner, sample) for key, inner in value.items()}
    if isinstance(value, list):
        return [resolved(inner, sample) for inner in value]
    stored = isinstance(value, str) and re.fullmatch(r"(?:attachment|tc)://(\w+)", value)
    return sample["attachments"][stored[1]] if stored else value


def _own_calls(messages: list[Message], sample: Sample) -> list[Event]:
    """Return the calls of the model that wrote these messages, not a grader's or a subagent's."""
    calls, ids = events_of(sample, "model"), {message.get("id") for message in messages} - {None}
    return [call for call in calls if _output_of(call).get("id") in ids] or calls[:1]


def tools_offered(messages: list[Message], sample: Sample) -> list[Any]:
    """Return the tools of the model that wrote these messages."""
    calls = _own_calls(messages, sample)
    offered = {tool["name"]: tool for call in calls for tool in call.get("tools") or []}
    return resolved(list(offered.values()), sample)


def config_used(messages: list[Message], sample: Sample) -> dict[str, Any] | None:
    """Return the settings with which the last of these messages was written, if they are logged."""
    calls = _own_calls(messages, sample)
    return resolved(calls[-1].get("config"), sample) if calls else None


def was_edited(reply: Message, sample: Sample) -> bool:
    """Return whether the events show that no model wrote this reply. An edit changes its id."""
    written = {_output_of(call).get("id") for call in events_of(sample, "model")} - {None}
    return bool(written) and reply.get("id") not in written


def as_written(sample: Sample) -> list[Message]:
    """Return a sample's messages, with each submission of an answer as the model wrote it.

    When Inspect's ReAct agent ends, it removes the calls of its `submit` tool from the messages,
    along with their results and the reasoning before them, and adds each answer to the turn's text.
    """
    messages = resolved(sample["messages"], sample)
    kept = {call["id"] for message in messages for call in message.get("tool_calls") or []}
    removed = {one["id"]: one for one in events_of(sample, "tool") if one["id"] not in kept}
    # This maps the id of the message that a model answered to what it wrote next.
    originals: dict[str | None, dict[str, Any]] = {}
    for event in events_of(sample, "model"):
        output = _output_of(event)
        if any(call["id"] in removed for call in output.get("tool_calls") or []):
            originals |= {last.get("id"): output for last in input_of(event, sample)[-1:]}
    originals.pop(None, None)
    for index in reversed(range(1, len(messages))):
        if original := originals.get(messages[index - 1].get("id")):
            ids = [call["id"] for call in original["tool_calls"]]
            results = [resolved(_result(removed[one]), sample) for one in ids if one in removed]
            if _ends_in_answer(messages[index], results):
                messages[index:] = _restored(resolved(original, sample), results, messages[index:])
    return messages


def _result(event: Event) -> Message:
    fields = {"content": event.get("result"), "error": event.get("error")}
    return {"role": "tool", "tool_call_id": event["id"], **fields}


def _ends_in_answer(message: Message, results: list[Message]) -> bool:
    """Tell a submission from a subagent's call, which is not in the messages either."""
    content = message["content"]
    text = content if isinstance(content, str) else content[-1].get("text", "") if content else ""
    return message["role"] == "assistant" and any(
        result["error"] or text.strip().endswith(str(result["content"]).strip())
        for result in results
    )


def _restored(original: Message, results: list[Message], messages: list[Message]) -> list[Message]:
    """Replace the first message, and put the results of its calls in the order of those calls."""
    if len(messages) == 1:
        return [original]  # The model never saw the result of its last submission.
    stop = next((i for i, one in enumerate(messages) if i and one["role"] != "tool"), len(messages))
    order = {call["id"]: n for n, call in enumerate(original["tool_calls"])}
    results = sorted(messages[1:stop] + results, key=lambda one: order.get(one["tool_call_id"], 0))
    return [original, *results, *messages[stop:]]
