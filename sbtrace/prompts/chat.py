"""Fill in a record's standard columns from its transcript."""

from dataclasses import replace
from typing import Any

from sbtrace.prompts.cells import as_nested, as_text, unpacked
from sbtrace.prompts.records import Source, Unclear
from sbtrace.prompts.turns import (
    TurnReader,
    as_declared,
    is_message,
    is_text_part,
    read_calls,
    read_tools,
)
from store import InputError
from store.readers.records import is_blank, listing, notice
from store.transcript import Transcript, Turn, text_turn


def read_conversations(source: Source) -> Source:
    """Normalise each record's `messages` and `tools`, and derive its `text` and its response."""
    for _, fields in source.records:
        _unpack(fields)
    source = _with_instructions(_with_tools(source))
    read = TurnReader()
    for origin, fields in source.records:
        if isinstance(fields.get("text"), list) and not fields.get("messages"):
            fields["messages"] = fields.pop("text")
        if isinstance(fields.get("system"), list):  # Anthropic's may be a list of blocks.
            fields["system"] = TurnReader("\n\n").text(fields["system"], origin)
        if not is_blank(calls := fields.get("response_calls")):
            fields["response_calls"] = [call.stored() for call in read_calls(calls, origin)] or None
        _read_turns(fields, origin, read, "tools" in source.roles.values())
    if read.unused_keys:
        notice(
            f"{source.name}: passed over {listing(sorted(read.unused_keys))} inside the messages."
        )
    report_hidden(read, source.name)
    if twice := [origin for origin, fields in source.records if _lists_tools_twice(fields)]:
        notice(
            f"{len(twice)} system prompt(s) list tools already, and the chat template will list "
            f'them again. To prevent that, give `columns="tools="`. The first is {twice[0]}.'
        )
    return source


def _unpack(fields: dict[str, Any]) -> None:
    """Read messages and blocks of text that a cell spells out, as in a CSV file."""
    for column, fits in (("text", is_message), ("response", is_message), ("system", is_text_part)):
        members = unpacked(fields.get(column))
        if isinstance(members, list) and members and all(map(fits, members)):
            fields[column] = members
    while isinstance(only := fields.get("response"), list) and len(only) == 1:
        if isinstance(only[0], dict):
            break
        fields["response"] = only[0]  # Samplers return a list, even of one reply.


def _lists_tools_twice(fields: dict[str, Any]) -> bool:
    if not fields.get("tools"):
        return False
    transcript = Transcript.from_row({"text": "", **fields})
    systems = (turn.content for turn in transcript.turns if turn.role == "system")
    return bool(transcript.tools) and any("<tools>" in text for text in systems)


def report_hidden(read: TurnReader, name: str) -> None:
    """Log a notice if a provider kept some of the reasoning to itself."""
    if read.hidden:
        notice(
            f"{name}: the provider withheld {read.hidden} block(s) of reasoning. A summary stands "
            "in where there is one, and the rest is left out."
        )


def _with_tools(source: Source) -> Source:
    """Give `tools` its role if it defines tools. Otherwise it is a column of the user's own."""
    is_named = "tools" in source.settled
    name = "tools" if is_named or "tools" in source.names() else "functions"
    tools = [read_tools(fields.get(name), origin) or None for origin, fields in source.records]
    if not any(tools) and not (is_named and name in source.names()):
        return source
    for (origin, fields), defined in zip(source.records, tools, strict=True):
        if not defined and not is_blank(fields.get(name)) and unpacked(fields[name]):
            raise InputError(
                f"{origin}: cannot read the tools {listing([fields[name]])}. Give a list of "
                "objects, each with a 'name', a 'description' and 'parameters'."
            )
    return source.recast("tools", tools, [name])


def _with_instructions(source: Source) -> Source:
    """Take `instructions` as the system prompt in a request to OpenAI's Responses."""
    is_request = source.column_for("text") == "input" and all(
        isinstance(cell, list) for cell in source.cells("text")
    )
    if not is_request or "system" in source.names() or "instructions" not in source.names():
        return source
    return source.recast("system", source.cells("instructions"), ["instructions"])


def _read_turns(fields: dict[str, Any], origin: str, read: TurnReader, has_tools: bool) -> None:
    given = fields.pop("messages", None)
    messages = [] if is_blank(given) else list(as_nested(given, "messages", origin))
    tools = (fields.get("tools") or []) if has_tools else []
    later = _as_messages(fields.get("response"))
    if later:
        del fields["response"]
    # Where the prompt is plain text, it stands in as the turn that the response follows.
    asked = messages or [{"role": "user", "content": fields.get("text") or ""}] * bool(later)
    turns = read(asked + later, origin, has_tools=bool(tools))
    turns = [replace(t, calls=tuple(as_declared(c, tools) for c in t.calls)) for t in turns]
    if len(later) == 1 and turns[-1:] == turns[-2:-1]:
        turns.pop()  # The response only repeats the conversation's last turn.
    if not messages and len(turns) == 2:
        fields.update(reply_fields(turns[1]))
    elif turns:
        _attach(turns, fields, origin)


def _as_messages(response: Any) -> list[Any]:
    """Return the messages in a response that is not text, such as the output of an agent."""
    messages = response if isinstance(response, list) else [response]
    are_messages = all(map(is_message, messages)) and messages
    return messages if are_messages and messages[0].get("role") in ("assistant", None) else []


def reply_fields(reply: Turn) -> dict[str, Any]:
    """Return the columns that hold the assistant's last turn."""
    stored = reply.stored()
    more = {"response_reasoning": "reasoning", "response_calls": "tool_calls"}
    return {"response": reply.content} | {k: stored[v] for k, v in more.items() if v in stored}


def _attach(turns: list[Turn], fields: dict[str, Any], origin: str) -> None:
    """Store the last user turn as `text`, and move a final assistant turn to the response."""
    derived = reply_fields(turns.pop()) if turns[-1].role == "assistant" else {}
    if not turns and not is_blank(fields.get("system")):
        turns = [Turn("system", fields["system"])]
        fields["system"] = None
    ending = turns[-1].role if turns else None
    is_answered = derived or any(
        fields.get(f"response{end}") for end in ("", "_reasoning", "_calls")
    )
    starts_alone = ending == "system" and len(turns) == 1 and (is_answered or fields.get("tools"))
    if ending not in ("user", "tool") and not starts_alone:
        raise Unclear(
            f"{origin}: nothing from the user is left to answer. End the messages with a user's "
            "turn or a tool's result, or with one reply to it.",
            "messages",
        )
    derived["text"] = turns[text_turn(turns)].words()
    for column, content in derived.items():
        own = fields.get(column)
        own = own if column == "response_calls" else as_text(own, column, origin)
        if own and own != content:
            raise Unclear(
                f"{origin}: the {column} differs from that in messages. Keep only one.", column
            )
    if not is_blank(fields.get("system")) and any(turn.role == "system" for turn in turns):
        raise InputError(f"{origin}: both system and messages hold a system prompt. Keep only one.")
    fields.update(derived, messages=[turn.stored() for turn in turns])
    if ending == "tool":  # The assistant has acted, so a verdict has something to judge.
        fields.setdefault("response", "")
