"""Read conversations in the OpenAI and ShareGPT formats."""

from typing import Any

from sbtrace.prompts.cells import as_nested, as_text, is_blank
from sbtrace.prompts.records import Record, Unclear, listing, notice
from store import InputError

SPEAKERS = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
}


def read_conversations(records: list[Record], source: str) -> None:
    """Normalise each record's `messages`, and fill in its `text` and `response` from them."""
    unused: set[str] = set()
    for origin, fields in records:
        if isinstance(fields.get("text"), list) and not fields.get("messages"):
            fields["messages"] = fields.pop("text")
        if isinstance(fields.get("response"), list | dict):
            fields["response"] = _reply(fields["response"], origin)
        given = fields.pop("messages", None)
        if is_blank(given) or not (turns := as_nested(given, "messages", origin)):
            continue
        _attach([_turn(turn, origin) for turn in turns], fields, origin)
        unused |= {key for turn in turns for key, value in turn.items() if value is not None}
    if unused := unused - {"role", "content", "from", "value"}:
        notice(f"{source}: passed over {listing(sorted(unused))} inside the messages.")


def _reply(given: list | dict, origin: str) -> Any:
    """Return the text of a response that is written as one assistant's message."""
    message, *more = (given or [None]) if isinstance(given, list) else [given]
    if more or not isinstance(message, dict) or message.get("role") != "assistant":
        return given
    if others := [k for k, v in message.items() if v and k not in ("role", "content")]:
        notice(f"{origin}: passed over {listing(others)} inside the response.")
    return _turn(message, origin)["content"]


def _turn(turn: Any, origin: str) -> dict[str, str]:
    speaker = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    role = SPEAKERS.get(str(speaker).strip().lower())
    if role is None or turn.get("tool_calls") or turn.get("function_call"):
        raise InputError(
            f"{origin}: cannot read the message {listing([turn])}. Give a list of messages, each "
            "with a 'role' (system, user or assistant) and a 'content', and no tool calls."
        )
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = "".join(_text_part(part, origin) for part in content)
    if is_blank(content) and (role == "user" or content is None):
        raise InputError(f"{origin}: the {role}'s message is empty. Fill it in or remove it.")
    return {"role": role, "content": as_text(content, "a message's content", origin)}


def _text_part(part: Any, origin: str) -> str:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    text = part.get("text") if is_text else part
    if not isinstance(text, str):
        raise InputError(f"{origin}: a message holds {listing([part])}. Keep only parts of text.")
    return text


def _attach(messages: list[dict[str, str]], fields: dict[str, Any], origin: str) -> None:
    """Store the last user turn as `text`, and move a final assistant turn to `response`."""
    derived = {}
    if messages[-1]["role"] == "assistant":
        derived["response"] = messages.pop()["content"]
    if not messages or messages[-1]["role"] != "user":
        raise Unclear(
            f"{origin}: nothing from the user is left to answer. "
            "End the messages with a user's turn, or with one reply to it.",
            "messages",
        )
    derived["text"] = messages[-1]["content"]
    for column, content in derived.items():
        if as_text(fields.get(column), column, origin) not in ("", content):
            raise Unclear(
                f"{origin}: the {column} differs from that in messages. Keep only one.", column
            )
    if not is_blank(fields.get("system")) and any(turn["role"] == "system" for turn in messages):
        raise InputError(f"{origin}: both system and messages hold a system prompt. Keep only one.")
    fields.update(derived, messages=messages)
