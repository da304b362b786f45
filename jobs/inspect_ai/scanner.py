"""The Inspect Scout scanner."""

import math
from functools import partial
from typing import Any

from inspect_scout import Result, Scanner, Transcript, scanner

from jobs.inspect_ai import samples
from jobs.inspect_ai.registering import NAME, Address, monitor_for, unprefixed

__all__ = ["sbtrace_probe"]


@scanner(messages="all", events="all", name=NAME)
@unprefixed
def sbtrace_probe(detector: Address, model: Address, **options: Any) -> Scanner[Transcript]:
    """Scan each transcript with a saved probe. The arguments are those of the scorer.

    A result's value is the probe's logit, or NaN if the transcript cannot be read.
    """
    monitor = monitor_for(detector, model, options)

    async def scan(transcript: Transcript) -> Result:
        found = await monitor.score(partial(samples.of_transcript, transcript))
        # Beside a None, Scout would give back the whole column of values as text.
        value = math.nan if found.logit is None else found.logit
        return Result(value=value, explanation=found.explanation, metadata=found.metadata)

    return scan
