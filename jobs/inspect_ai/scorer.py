"""The Inspect scorer."""

import logging
from functools import partial
from typing import Any

from inspect_ai.log import transcript
from inspect_ai.model import get_model
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer, stderr
from inspect_ai.solver import TaskState

from jobs.inspect_ai import samples
from jobs.inspect_ai.registering import NAME, Address, monitor_for, unprefixed

log = logging.getLogger("sbtrace")


@unprefixed
def _sbtrace_probe(detector: Address, model: Address, **options: Any) -> Scorer:
    """Score each sample's transcript with a saved probe, as `sbtrace score` would on the log.

    A score's value is the probe's logit, and its explanation quotes the highest-scoring passage.
    A sample that cannot be read, such as one that is too long, is left unscored, with the reason.

    Args:
        detector: The file of a probe, as `sbtrace probe --save` writes it.
        model: The model that reads the transcripts: a short name, a Hub id or a folder.
        **options: Any of `parts`, `layer`, `alignment`, `raw`, `think`, `batch_tokens`, `dtype`,
            `quantize`, `device_map`, `max_memory`, `adapter` and `revision`, which are flags of
            `sbtrace score`. With `share=False`, the weights that Inspect holds are never used.

    Returns:
        The scorer.

    Raises:
        RuntimeError: The probe or the model cannot be read, the probe was made for another model,
            or an option is wrong.
    """
    monitor = monitor_for(detector, model, options)

    async def score(state: TaskState, target: Target) -> Score:
        as_log = partial(samples.of_state, state, list(transcript().events))
        found = await monitor.score(as_log, evaluated=get_model())
        if found.logit is None:
            log.warning("sbtrace_probe, sample %s: %s", state.sample_id, found.explanation)
            return Score.unscored(
                reason="scoring_failed", explanation=found.explanation, metadata=found.metadata
            )
        return Score(value=found.logit, explanation=found.explanation, metadata=found.metadata)

    return score


# A log records a scorer without its package, and `inspect score` looks for it under that name.
scorer(metrics=[mean(), stderr()], name=NAME.partition("/")[2])(_sbtrace_probe)
sbtrace_probe = scorer(metrics=[mean(), stderr()], name=NAME)(_sbtrace_probe)
