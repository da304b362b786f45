"""Read the logs of finished evaluations as prompts, with their replies and verdicts.

A verdict says whether a reply was judged to be correct.
"""

from sbtrace.prompts.cells import is_blank
from sbtrace.prompts.logs.harness import read_harness
from sbtrace.prompts.logs.inspect import read_inspect
from sbtrace.prompts.records import Record, Source, notice
from store import InputError


def read_log(source: Source, scorer: str) -> Source:
    """Return a record for each reply if the source is a log, and otherwise the source itself."""
    first = source.records[0].fields if source.records else {}
    if isinstance(first.get("eval"), dict) and first.keys() & {"plan", "samples"}:
        tool, reader = "Inspect", read_inspect
    elif first.keys() >= {"doc_id", "arguments", "resps"}:
        tool, reader = "lm-evaluation-harness", read_harness
    elif scorer:
        raise InputError(f"{source.name} is not an evaluation's log. Remove '#{scorer}'.")
    else:
        return source
    try:
        records = reader(source, scorer)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{source.name} is not laid out as {tool} writes its logs ({error!r}). Give the file "
            "as it was written, or a table with the columns text, response and correct."
        ) from error
    rows, empty = [], []
    for origin, fields in records:
        calls = fields.get("response_calls")
        if fields["correct"] is None and (calls or is_blank(fields["response"])):
            if not calls and all(one["role"] != "tool" for one in fields.get("messages", ())):
                empty.append(origin)  # It would be mistaken for a question that was never asked.
                continue
            # An agent's run is worth reading, but it has no text to grade against the answer.
            fields["answer"] = None
        # Fields that the log lacks are dropped, to avoid a notice about empty columns.
        rows.append(Record(origin, {k: v for k, v in fields.items() if v is not None}))
    if empty:
        notice(f"Left out {len(empty)} empty reply(s) with no verdict. The first is {empty[0]}.")
    return Source(source.name, rows, kind="log")
