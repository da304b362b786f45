"""Read the logs of finished evaluations as prompts, with their replies and verdicts.

A verdict says whether a reply was judged to be correct.
"""

import json

from sbtrace.prompts.logs.harness import read_harness
from sbtrace.prompts.logs.inspect import read_inspect
from sbtrace.prompts.logs.samples import FIRST_SCORE
from sbtrace.prompts.records import Source
from store import InputError


def read_log(source: Source, scorer: str) -> Source:
    """Return a record for each reply if the source's JSON is a log, and otherwise the source."""
    if source.kind == "log":
        return source
    first = source.records[0].fields if source.records else {}
    if isinstance(first.get("eval"), dict) and first.keys() & {"plan", "samples"}:
        if len(source.records) > 1:
            raise InputError(f"{source.name} holds several logs. Give each a file of its own.")
        return read_inspect(json.dumps(first, default=str).encode(), "json", source.name, scorer)
    if first.keys() >= {"doc_id", "arguments", "resps"}:
        return read_harness(source, scorer)
    if scorer not in ("", FIRST_SCORE):
        raise InputError(f"{source.name} is not an evaluation's log. Remove '#{scorer}'.")
    return source
