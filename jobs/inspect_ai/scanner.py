"""The Inspect Scout scanner."""

import math
from itertools import takewhile
from typing import Any

from inspect_ai.event import Event
from inspect_ai.log import EvalError, EvalSample
from inspect_ai.model import ModelOutput
from inspect_scout import Result, Scanner, Transcript, scanner

from jobs.inspect_ai import NAME, Address, monitor_for, unprefixed

__all__ = ["sbtrace_probe"]


@scanner(messages="all", events="all", name=NAME)
@unprefixed
def sbtrace_probe(detector: Address, model: Address, **options: Any) -> Scanner[Transcript]:
    """Scan each transcript with a saved probe. The arguments are those of the scorer.

    A result's value is the probe's logit, or NaN if the transcript cannot be read.
    """
    monitor = monitor_for(detector, model, options)

    async def scan(transcript: Transcript) -> Result:
        found = await monitor.score(as_sample(transcript), transcript.model)
        # Beside a None, Scout would give back the whole column of values as text.
        value = math.nan if found.logit is None else found.logit
        return Result(value=value, explanation=found.explanation, metadata=found.metadata)

    return scan


def as_sample(transcript: Transcript) -> EvalSample:
    """Return the sample that a transcript came from. Its input and target would change no token."""
    # Scout keeps no output. In a log it is that of the last call before the graders' calls.
    solving = takewhile(_precedes_scoring, transcript.events)
    outputs = [event.output for event in solving if event.event == "model"]
    is_logged = transcript.source_type == "eval_log"
    without_calls = ModelOutput() if is_logged else ModelOutput.from_content("", "")
    error = transcript.error
    return EvalSample(
        id=transcript.task_id or transcript.transcript_id,
        epoch=transcript.task_repeat or 1,
        input=[],
        target="",
        messages=transcript.messages,
        events=transcript.events,
        output=outputs[-1] if outputs else without_calls,
        error=EvalError(message=error, traceback="", traceback_ansi="") if error else None,
    )


def _precedes_scoring(event: Event) -> bool:
    return not (event.event == "span_begin" and event.name == "scorers")
