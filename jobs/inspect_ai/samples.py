"""Write one of Inspect's or Scout's samples as a log would hold it, for the reader of logs."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from inspect_ai.event import Event
from inspect_ai.solver import TaskState

if TYPE_CHECKING:
    from inspect_scout import Transcript

Log = dict[str, Any]

# The reader needs these events only. `call` is the provider's raw request, which can be large.
_EVENTS = {
    "model": {"event", "input", "tools", "config", "output"},
    "tool": {"event", "id", "result", "error"},
    "compaction": {"event"},
}


def of_state(state: TaskState, events: Sequence[Event]) -> Log:
    """Return a log of just the sample that a scorer was given."""
    sample = {
        "id": state.sample_id,
        "epoch": state.epoch,
        "messages": [_dumped(message) for message in state.messages],
        "events": _events(events),
        "output": _dumped(state.output, {"choices"}),
        "error": any(event.event == "error" for event in events),
    }
    return _log(sample, str(state.model))


def of_transcript(transcript: "Transcript") -> Log:
    """Return a log of just the transcript that a scanner was given."""
    # Scout keeps no output. In a log it is that of the last call before the graders' calls.
    solving = _events(takewhile(_precedes_scoring, transcript.events))
    outputs = [event["output"] for event in solving if event["event"] == "model"]
    is_logged = transcript.source_type == "eval_log"
    sample = {
        "id": transcript.task_id or transcript.transcript_id,
        "epoch": transcript.task_repeat or 1,
        "messages": [_dumped(message) for message in transcript.messages],
        "events": _events(transcript.events),
        "output": outputs[-1] if outputs else {} if is_logged else {"choices": [{}]},
        "error": transcript.error,
    }
    return _log(sample, transcript.model)


def _precedes_scoring(event: Event) -> bool:
    return not (event.event == "span_begin" and event.name == "scorers")


def _log(sample: dict[str, Any], model: str | None) -> Log:
    """Complete a sample. Its input and target identify a question, and change no token.

    It gets a verdict, whose value plays no part, because sbtrace reads a run that has one as it
    ended. Without one the model would write the next turn of a run that was stopped. An error would
    void the verdict, and matters only where it kept the model from replying.
    """
    ends_in_reply = [message["role"] for message in sample["messages"][-1:]] == ["assistant"]
    error = sample["error"] and not ends_in_reply
    rest: Log = {"input": [], "target": "", "scores": {"any": {"value": 0}}, "error": error}
    return {"status": "success", "eval": {"task": None, "model": model}, "samples": [sample | rest]}


def _events(events: Iterable[Event]) -> list[dict[str, Any]]:
    return [_dumped(event, _EVENTS[event.event]) for event in events if event.event in _EVENTS]


def _dumped(value: Any, fields: set[str] | None = None) -> dict[str, Any]:
    """Inspect leaves empty fields out of a log, and a tool's definition is rendered as it is."""
    return value.model_dump(mode="json", include=fields, exclude_none=True)
