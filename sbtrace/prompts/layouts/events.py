"""Gather the records of a file that has one turn in each into whole transcripts."""

import re
from dataclasses import replace
from typing import Any

from sbtrace.prompts.columns import roles_among
from sbtrace.prompts.records import Source
from sbtrace.prompts.turns import SPEAKERS, TURN_KEYS, as_messages
from store import InputError
from store.readers.records import Record, listing, notice, squash

CONVERSATION_ID = re.compile(
    r"(session|conv(ersation)?|chat|thread|dialog(ue)?|transcript|run|trace|episode|rollout)(id)?"
)


def gather_turns(source: Source) -> Source:
    """Return a record for each conversation, if the records are a user's and a model's turns."""
    if roles_among(source.names()) & {"messages", "response", "sandbagging"}:
        return source
    # A subagent's turns are logged among those of the agent, which never saw them.
    turns = [one for one in source.records if not one.fields.get("issidechain")]
    turns = [one for one in turns if as_messages(one.fields)]
    roles = {SPEAKERS.get(as_messages(fields)[0].get("role", "")) for _, fields in turns}
    if not roles >= {"user", "assistant"}:
        return source
    ids = [name for name in source.names() if CONVERSATION_ID.fullmatch(squash(name))]
    conversations: dict[str, list[Record]] = {}
    for turn in turns:
        conversations.setdefault(str([turn.fields.get(name) for name in ids]), []).append(turn)
    others = [name for name in source.names() if name not in TURN_KEYS]
    varying = [name for name in others if any(_varies(name, c) for c in conversations.values())]
    if needed := [name for name in varying if roles_among([name])]:
        raise InputError(
            f"{source.name} has a turn in each row, but {listing(needed)} changes within a "
            "conversation. Tell the conversations apart in a column named conversation_id. If "
            'each row is a prompt of its own, name its column with `columns="text=COLUMN"`.'
        )
    left_out = [listing(varying)] * bool(varying)
    if skipped := len(source.records) - len(turns):
        left_out.append(f"{skipped} row(s) with no turn of the agent's conversation")
    notice(
        f"{source.name}: read {len(turns)} rows as the turns of {len(conversations)} "
        f"transcript(s){', and passed over ' if left_out else ''}{' and '.join(left_out)}."
    )
    kept = [name for name in others if name not in varying]
    return replace(source, records=[_transcript(one, kept) for one in conversations.values()])


def _varies(name: str, turns: list[Record]) -> bool:
    return any(fields.get(name) != turns[0].fields.get(name) for _, fields in turns)


def _transcript(turns: list[Record], columns: list[str]) -> Record:
    origin, first = turns[0]
    shared = {name: first.get(name) for name in columns}
    messages: list[dict[str, Any]] = []
    for message in (message for _, fields in turns for message in as_messages(fields)):
        last = messages[-1] if messages else {}
        # A streamed message is logged a block at a time, under one id.
        in_blocks = all(isinstance(one.get("content"), list) for one in (last, message))
        if in_blocks and message.get("id") and message["id"] == last.get("id"):
            message = message | {"content": messages.pop()["content"] + message["content"]}
        messages.append(message)
    return Record(origin, shared | {"messages": messages})
