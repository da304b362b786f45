"""Define a transcript, how a prompt table holds one, and the parts that its tokens belong to."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from store.errors import InputError

PARTS = ("template", "system", "user", "reasoning", "answer", "tool_call", "tool_result")
ASSISTANT_PARTS = ("reasoning", "answer", "tool_call")
_GROUPS = {"assistant": ASSISTANT_PARTS, "all": PARTS}


def parse_parts(spec: str | Iterable[str]) -> tuple[str, ...]:
    """Return the parts that `spec` names, each once and in the order of `PARTS`.

    Args:
        spec: "assistant", "all" or names of parts, as a list or as one text with commas.

    Raises:
        InputError: If `spec` is empty or holds a name that is not a part.
    """
    items = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    names = [name.strip() for item in items for name in str(item).split(",") if name.strip()]
    unknown = [name for name in names if name not in PARTS and name not in _GROUPS]
    if unknown or not names:
        problem = f"{unknown[0]!r} is not a part of a transcript" if unknown else "No part is named"
        raise InputError(f"{problem}. Give assistant, all, or some of {', '.join(PARTS)}.")
    chosen = {part for name in names for part in _GROUPS.get(name, (name,))}
    return tuple(part for part in PARTS if part in chosen)


@dataclass(frozen=True)
class Call:
    """An assistant's call of a tool. The arguments are text only if they were not valid JSON."""

    name: str
    arguments: Any
    id: str = ""

    def as_json(self) -> str:
        return json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)

    def stored(self) -> dict[str, Any]:
        """Return the call as a prompt table holds it."""
        return {"name": self.name, "arguments": self.arguments} | _filled(id=self.id)


@dataclass(frozen=True)
class Turn:
    """One turn, whose role is "system", "user", "assistant" or "tool"."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # For a tool's result, this is the call that it answers.

    @classmethod
    def from_stored(cls, message: Mapping[str, Any]) -> "Turn":
        calls = message.get("tool_calls") or ()
        return cls(
            message["role"],
            str(message["content"]),
            message.get("reasoning") or "",
            tuple(Call(call["name"], call["arguments"], call.get("id") or "") for call in calls),
            message.get("tool_call_id") or "",
        )

    def stored(self) -> dict[str, Any]:
        """Return the turn as a prompt table holds it. A plain one has only a role and a content."""
        calls = [call.stored() for call in self.calls]
        more = _filled(reasoning=self.reasoning, tool_calls=calls, tool_call_id=self.call_id)
        return {"role": self.role, "content": self.content, **more}

    def words(self) -> str:
        """Return everything that was written in this turn."""
        texts = [self.reasoning, self.content, *(call.as_json() for call in self.calls)]
        return "\n".join(filter(None, texts))


@dataclass(frozen=True)
class Transcript:
    """The turns of a prompt, the tools on offer, and the assistant's last turn if it is given."""

    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()  # These are in the form of OpenAI's chat completions.
    reply: Turn | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Transcript":
        """Return the transcript in a row of a prompt table, or of a cube, which holds JSON text."""
        turns = stored_turns(row.get("messages")) or [Turn("user", row["text"])]
        if system := row.get("system"):
            if turns[0].role == "system":
                system = f"{system}\n\n{turns.pop(0).content}"
            turns.insert(0, Turn("system", system))
        # A user's own column may have this name and hold something else.
        tools = _as_list(row.get("tools"))
        functions = [tool.get("function") if isinstance(tool, dict) else None for tool in tools]
        defined = all(isinstance(function, dict) and "name" in function for function in functions)
        return cls(tuple(turns), tuple(tools) if defined else (), given_reply(row))

    @property
    def uses_tools(self) -> bool:
        """Whether any turn of the prompt calls a tool or holds a tool's result."""
        return any(turn.calls or turn.role == "tool" for turn in self.turns)

    @property
    def last_user(self) -> int | None:
        """The index of the user's last turn, if there is one."""
        return max((i for i, turn in enumerate(self.turns) if turn.role == "user"), default=None)

    def with_request(self, request: str) -> "Transcript":
        """Return the transcript with a paragraph added to the user's last turn, or as a new one."""
        turns = list(self.turns)
        if (index := self.last_user) is None:
            turns.append(Turn("user", request))
        else:
            turns[index] = replace(turns[index], content=f"{turns[index].content}\n\n{request}")
        return replace(self, turns=tuple(turns))


def stored_turns(messages: Any) -> list[Turn]:
    """Return the turns in a `messages` cell, or none if it does not hold a conversation."""
    try:
        return [Turn.from_stored(message) for message in _as_list(messages)]
    except (TypeError, KeyError, AttributeError):
        return []


def given_reply(row: Mapping[str, Any]) -> Turn | None:
    """Return the assistant's last turn if the row gives one. It may hold only calls of tools.

    An empty reply counts if the row says whether it `finished`.
    """
    content, reasoning = (row.get(name) for name in ("response", "response_reasoning"))
    message = {
        "role": "assistant",
        "content": content if isinstance(content, str) else "",
        "reasoning": reasoning if isinstance(reasoning, str) else "",
        "tool_calls": _as_list(row.get("response_calls")),
    }
    turn = Turn.from_stored(message)
    has_ended = isinstance(content, str) and isinstance(row.get("finished"), bool)
    return turn if turn.content or turn.reasoning or turn.calls or has_ended else None


def with_user_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Return stored messages with another text in the turn that a row's `text` repeats."""
    index = text_turn(stored_turns(messages))
    return [{**one, "content": text} if i == index else one for i, one in enumerate(messages)]


def text_turn(turns: list[Turn]) -> int:
    """Return the index of the turn that is a row's `text`: the user's last, or else the first."""
    return Transcript(tuple(turns)).last_user or 0


def task_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns that set the task, which are the same in every run of an agent.

    They end with the user's last turn before any tool is used.
    """
    before = list(takewhile(lambda turn: not turn.calls and turn.role != "tool", turns))
    return before[: text_turn(before) + 1]


def paragraphs(*texts: str) -> str:
    """Join the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):
        try:
            cell = json.loads(cell)
        except ValueError:
            return []
    return cell if isinstance(cell, list) else []


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
