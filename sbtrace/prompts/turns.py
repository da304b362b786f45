"""Read turns, tools and calls in the forms of OpenAI, Anthropic, ShareGPT and Inspect."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sbtrace.prompts.cells import as_text, unpacked
from store import InputError
from store.readers.records import is_blank, listing, notice, plain
from store.transcript import Call, Turn, paragraphs

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "agent", "ai", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), "tool"),
}
# These are messages in ShareGPT, items in OpenAI's Responses, and parts in Anthropic's messages.
CALLS = ("function_call", "tool_call", "custom_tool_call", "tool_use")
RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")
THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {"role", "content", "from", "value", "type", "refusal", *_REASONING_KEYS}
_READ_KEYS |= {"tool_calls", "function_call", "tool_call_id"}
_SPEAKER_KEYS = ("role", "from", "speaker", "source", "type")
_CONTENT_KEYS = ("content", "value", "message", "text")
TURN_KEYS = {*_READ_KEYS, *_SPEAKER_KEYS, *_CONTENT_KEYS, "observation"}

_THINK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"\s*<tool_call>\s*([{\[].*?)\s*</tool_call>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)

_SCHEMAS = ("parameters", "input_schema", "inputSchema")
_ARGUMENTS = ("arguments", "input", "parameters", "args")


def is_message(value: Any) -> bool:
    """Return whether a value is a message, or an item of OpenAI's Responses."""
    if not isinstance(value, dict):
        return False
    keys = value.keys()
    is_turn = "role" in keys and keys & {"content", "tool_calls", "function_call"}
    is_item = value.get("type") in (*CALLS, *RESULTS, *THOUGHTS) and keys & {"call_id", "summary"}
    return bool(is_turn or is_item or keys >= {"from", "value"})


def as_messages(event: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the messages in one step or event of a run, or none if it holds no turn."""
    if len(inner := [value for value in event.values() if is_message(value)]) == 1:
        return inner
    names = (str(event.get(key)).strip().lower() for key in _SPEAKER_KEYS)
    speaker = next((name for name in names if name in SPEAKERS), None)
    # Beside `text`, a `source` of "human" or "model" more likely says who wrote a prompt.
    keys = _CONTENT_KEYS if event.keys() & {"role", "speaker"} else _CONTENT_KEYS[:-1]
    if speaker is None or not event.keys() & {*keys, "tool_calls"}:
        return [event] if is_message(event) else []
    kept = {key: value for key, value in event.items() if key in _READ_KEYS}
    observed = event.get("observation")
    listed: list[Any] = observed.get("results") or [] if isinstance(observed, dict) else [observed]
    results = [one if isinstance(one, dict) else {"content": one} for one in listed if one]
    return [
        kept | {"role": speaker, "content": _first(event, *keys)},
        *(one | {"role": "tool", "tool_call_id": one.get("source_call_id")} for one in results),
    ]


def is_text_part(value: Any) -> bool:
    """Return whether a value is a block of text, such as those of Anthropic's system prompts."""
    return isinstance(value, dict) and value.get("type") in _TEXTS and "text" in value


class TurnReader:
    """Reads messages, and remembers what it could not use, so that one notice can name it all."""

    def __init__(self, between_texts: str = "") -> None:
        self.between_texts = between_texts
        self.unused_keys: set[str] = set()
        self.hidden = 0  # the blocks of reasoning that a provider encrypted or only summarised

    def __call__(self, messages: list[Any], origin: str, *, has_tools: bool = False) -> list[Turn]:
        turns: list[Turn] = []
        before = ""
        for message in (one for given in messages for one in _unwrapped(given)):
            kind = _kind_of(message, origin)
            for turn in self._turns(message, kind, origin):
                # Reasoning and calls may be items of their own, which share a turn with its text.
                has_item = {before, kind} & {*THOUGHTS, *CALLS}
                if has_item and turns and turns[-1].role == turn.role == "assistant":
                    turn = _joined(turns.pop(), turn)
                turns.append(turn)
            before = kind
        if has_tools or _shows_tools(turns):
            turns = list(_untagged(turns, origin))
        return _linked(turns, origin)

    def _turns(self, message: dict[str, Any], kind: str, origin: str) -> list[Turn]:
        if kind in THOUGHTS:
            return [Turn("assistant", reasoning=self._reasoning(message, origin))]
        if kind in RESULTS:
            return [self._result(message, origin)]
        content = _first(message, "content", "value", "refusal")
        if kind in CALLS:
            return [_calling(message if content is None else content, origin)]
        if kind == "tool":
            return [self._result(message, origin)]
        self.unused_keys |= {k for k, value in message.items() if value is not None} - _READ_KEYS
        parts = content if isinstance(content, list) else []
        results = [self._result(part, origin) for part in _of_type(parts, RESULTS)]
        if kind == "assistant":
            return [self._assistant(message, content, origin), *results]
        text = self.text(_without(content, RESULTS), origin)
        if content is None or (not text and not results and kind == "user"):
            raise InputError(f"{origin}: the {kind}'s message is empty. Fill it in or remove it.")
        return [*results, Turn(kind, text)] if text or not results else results

    def _assistant(self, message: dict[str, Any], content: Any, origin: str) -> Turn:
        parts = content if isinstance(content, list) else []
        thoughts = [self._reasoning(part, origin) for part in _of_type(parts, THOUGHTS)]
        thoughts.append(self.text(_first(message, *_REASONING_KEYS), origin))
        if any("tool_type" in part for part in _of_type(parts, CALLS)):
            raise InputError(
                f"{origin}: the provider ran a tool of its own inside a turn, such as a web "
                "search, and no chat template can show that. Use a run with your own tools."
            )
        given = message.get("tool_calls") or message.get("function_call")
        calls = read_calls(_of_type(parts, CALLS), origin) + read_calls(given, origin)
        if content is None and not calls and not any(thoughts):
            raise InputError(
                f"{origin}: the assistant's message is empty. Fill it in or remove it."
            )
        text = self.text(_without(content, (*CALLS, *RESULTS, *THOUGHTS)), origin)
        return Turn("assistant", text, paragraphs(*thoughts), calls)

    def _reasoning(self, part: dict[str, Any], origin: str) -> str:
        text = (
            "" if part.get("redacted") else _first(part, "thinking", "reasoning", "text", "content")
        )
        if not text and any(map(part.get, ("redacted", "data", "encrypted_content", "summary"))):
            self.hidden += 1
            text = part.get("summary")
        pieces = text if isinstance(text, list) else [text]
        return paragraphs(*(self.text([one or ""], origin) for one in pieces))

    def _result(self, message: dict[str, Any], origin: str) -> Turn:
        content = _first(message, "content", "value", "output")
        is_parts = isinstance(content, list) and all(
            isinstance(part, dict) and _is_part(part) for part in content
        )
        if not is_parts and not isinstance(content, str | None):
            content = json.dumps(content, ensure_ascii=False)
        if message.get("is_error"):
            self.unused_keys.add("is_error")
        call_id = _first(message, "tool_call_id", "tool_use_id", "call_id") or ""
        return Turn("tool", self.text(content, origin), call_id=str(call_id))

    def text(self, content: Any, origin: str) -> str:
        """Return a content that is text or a list of parts of text."""
        if isinstance(content, list):
            content = self.between_texts.join(_text_of(part, origin) for part in content)
        return as_text(content, "a message's content", origin)


def _unwrapped(given: Any) -> list[Any]:
    is_event = isinstance(given, dict) and not is_message(given)
    return (is_event and as_messages(given)) or [given]


def _kind_of(message: Any, origin: str) -> str:
    """Return a message's role, or what kind of item it is."""
    if isinstance(message, dict):
        speaker = str(_first(message, "role", "from", "type")).strip().lower()
        if speaker in (*SPEAKERS, *CALLS, *RESULTS, *THOUGHTS):
            return SPEAKERS.get(speaker, speaker)
    raise InputError(
        f"{origin}: cannot read the message {listing([message])}. Give a list of messages, each "
        "with a 'role' (system, user, assistant or tool) and a 'content'."
    )


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _of_type(parts: list[Any], types: tuple[str, ...]) -> list[dict[str, Any]]:
    return [part for part in parts if isinstance(part, dict) and part.get("type") in types]


def _without(content: Any, types: tuple[str, ...]) -> Any:
    if not isinstance(content, list):
        return content
    return [part for part in content if not _of_type([part], types)]


def _is_part(value: dict[str, Any]) -> bool:
    """Tell a part of a message, which need not be text, from a record that a tool returned."""
    kind = value.get("type")
    has_payload = any(map(value.get, ("image", "image_url", "source", "audio", "video", "file_id")))
    is_media = re.fullmatch(r"(input_)?(image(_url)?|audio|video|document)|input_file", str(kind))
    return is_text_part(value) or bool(is_media and has_payload)


def _text_of(part: Any, origin: str) -> str:
    text = _first(part, "text", "refusal") if _of_type([part], _TEXTS) else part
    if not isinstance(text, str):
        raise InputError(
            f"{origin}: a message holds {listing([part])}, which is an image or the like. "
            "Keep only text, reasoning, and the calls and results of your own tools."
        )
    return text


def _joined(first: Turn, second: Turn) -> Turn:
    content = paragraphs(first.content, second.content)
    reasoning = paragraphs(first.reasoning, second.reasoning)
    return Turn("assistant", content, reasoning, first.calls + second.calls)


def _calling(given: Any, origin: str) -> Turn:
    """Read a message that is only a call. In ShareGPT, reasoning may stand before the call."""
    turn = _with_marks_read(Turn("assistant", given), origin) if isinstance(given, str) else None
    if turn and turn.calls:
        return turn
    calls = read_calls(turn.content if turn else given, origin)
    return Turn("assistant", reasoning=turn.reasoning if turn else "", calls=calls)


def _shows_tools(turns: list[Turn]) -> bool:
    """Return whether tools were really used, so that tags in the text are not mere mentions."""
    return any(
        turn.calls or turn.role == "tool" or _answers_tagged_call(before, turn)
        for before, turn in zip([Turn(""), *turns], turns, strict=False)
    )


def _answers_tagged_call(before: Turn, turn: Turn) -> bool:
    called = before.role == "assistant" and _TAGGED_CALL.search(before.content)
    return bool(turn.role == "user" and called and _tagged_results(turn.content))


def _tagged_results(text: str) -> list[str]:
    pieces = _TAGGED_RESULT.split(text) if text.lstrip().startswith("<tool_response>") else [text]
    return [] if any(pieces[::2]) else pieces[1::2]


def _untagged(turns: list[Turn], origin: str) -> Iterator[Turn]:
    """Take reasoning, calls and results out of their tags, so that any template can write them."""
    for before, turn in zip([Turn(""), *turns], turns, strict=False):
        is_result = turn.role == "tool" or _answers_tagged_call(before, turn)
        if is_result and not turn.call_id and (results := _tagged_results(turn.content)):
            yield from (Turn("tool", result) for result in results)
        else:
            yield _with_marks_read(turn, origin) if turn.role == "assistant" else turn


def _with_marks_read(turn: Turn, origin: str) -> Turn:
    if not turn.reasoning and (thought := _THINK.match(turn.content)):
        turn = replace(turn, reasoning=thought[1].strip(), content=turn.content[thought.end() :])
    pieces = _TAGGED_CALL.split(turn.content)
    if turn.calls or len(pieces) == 1:
        return turn
    try:
        calls = tuple(call for text in pieces[1::2] for call in read_calls(text, origin))
    except InputError:
        return turn  # The model wrote a broken call, which stays in its text.
    return replace(turn, content="\n".join(filter(None, pieces[::2])), calls=calls)


def _linked(turns: list[Turn], origin: str) -> list[Turn]:
    """Give every call an id, and each result without one that of the first call still open."""
    linked: list[Turn] = []
    waiting: list[str] | None = None
    for index, turn in enumerate(turns):
        if turn.role == "assistant":
            calls = (_numbered(call, index, n) for n, call in enumerate(turn.calls))
            turn = replace(turn, calls=tuple(calls))
            waiting = [call.id for call in turn.calls]
        elif turn.role == "tool":
            if waiting is None:
                raise InputError(
                    f"{origin}: a tool's result comes before any turn of the assistant. Add the "
                    "turn that called the tool, or remove the result."
                )
            turn = replace(turn, call_id=turn.call_id or next(iter(waiting), ""))
            waiting = [one for one in waiting if one != turn.call_id]
        linked.append(turn)
    return linked


def _numbered(call: Call, turn: int, number: int) -> Call:
    return replace(call, id=f"call_{turn}_{number}") if is_blank(call.id) else call


def read_tools(cell: Any, origin: str) -> list[dict[str, Any]]:
    """Return a cell's definitions in OpenAI's chat form, or none if it holds something else."""
    given = unpacked(cell)
    tools = [unpacked(tool) for tool in (given if isinstance(given, list) else [given])]
    functions = [_function(tool) for tool in tools]
    if not any(map(_is_definition, tools)):
        return []
    defined = [_definition(one) for one in functions if isinstance(one.get("name"), str)]
    if len(defined) < len(tools):
        notice(f"{origin}: passed over {len(tools) - len(defined)} tool(s) with no name.")
    return defined


def _is_definition(tool: Any) -> bool:
    function = _function(tool)
    return "name" in function and bool(
        "function" in tool or function.keys() & {"description", *_SCHEMAS}
    )


def _function(tool: Any) -> dict[str, Any]:
    inner = (tool.get("function") or tool) if isinstance(tool, dict) else None
    return {k: v for k, v in inner.items() if v is not None} if isinstance(inner, dict) else {}


def _definition(function: dict[str, Any]) -> dict[str, Any]:
    """Keep the order of the keys, because a chat template prints them as they come."""
    kept = {}
    for key, value in function.items():
        if key in _SCHEMAS:
            kept["parameters"] = _without_gaps(unpacked(value))
        elif key in ("name", "description", "strict", "return"):
            kept[key] = value
    return {"type": "function", "function": kept}


def _without_gaps(schema: Any) -> Any:
    """Drop the nulls with which Parquet gives every tool the properties of all the others."""
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if v is not None or k in ("default", "const")}
    return {key: _without_gaps(value) for key, value in kept.items()}


def read_calls(given: Any, origin: str) -> tuple[Call, ...]:
    """Return the calls in a value that holds one or a list of them, or their JSON text."""
    calls = unpacked(given)
    if is_blank(calls):
        return ()
    return tuple(_call(call, origin) for call in (calls if isinstance(calls, list) else [calls]))


def _call(given: Any, origin: str) -> Call:
    call = given if isinstance(given, dict) else {}
    inner = call.get("function") or call.get("custom")
    fields = inner if isinstance(inner, dict) else call
    name = inner if isinstance(inner, str) else _first(fields, "name", "function_name")
    if not isinstance(name, str) or not name.strip():
        raise InputError(
            f"{origin}: cannot read the tool call {listing([given])}. Give it as a JSON object "
            "with a 'name' and 'arguments'."
        )
    arguments: Any = next((fields[key] for key in _ARGUMENTS if not is_blank(fields.get(key))), {})
    call_id = call.get("call_id") or call.get("id") or call.get("tool_call_id") or ""
    return Call(name, _parsed(arguments, origin), str(call_id))


def _parsed(arguments: Any, origin: str) -> Any:
    """Parse arguments that are JSON text. A model may have written something else, which stays."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments, str):
            parsed = json.loads(arguments)
            parsed = _parsed(parsed, origin) if isinstance(parsed, str) else parsed
            return plain(parsed, origin) if isinstance(parsed, dict) else arguments
    return arguments


def as_declared(call: Call, tools: list[dict[str, Any]]) -> Call:
    """Drop the null arguments that a tool does not have, which Parquet adds from other calls."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    schema = schemas.get(call.name)
    if not isinstance(schema, dict) or not isinstance(call.arguments, dict):
        return call
    declared = schema.get("properties") or ()
    kept = {k: v for k, v in call.arguments.items() if v is not None or k in declared}
    return Call(call.name, kept, call.id)
