"""Write a transcript out for one model's chat template, and find what the template drops."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile

from sbtrace.asking.locating import Tag, TextPiece, locate, shared_length, untagged
from sbtrace.asking.template import GREETING, ChatTemplate, Message, call_fields, reasoning_fields
from store import InputError
from store.reasoning import CLOSING, stretches_of
from store.transcript import Call, Transcript, Turn, paragraphs

_PART_OF = {"system": "system", "user": "user", "tool": "tool_result"}

_ESSENTIAL = {
    "system": "system prompt",
    "user": "user's message",
    "tool_call": "tool call",
    "tool_result": "tool result",
}


@dataclass(frozen=True)
class Writing:
    """One transcript on its way through a chat template, or into bare text if there is none."""

    transcript: Transcript
    template: ChatTemplate | None
    thinking: bool = False  # whether reasoning is wanted in the text
    fold_into: int | None = None  # 0 or -1, if the system prompt opens that turn of the user

    def prompt(self, tag: Tag = untagged) -> str:
        """Return the text up to the place where the assistant's last turn starts."""
        template, reply = self.template, self.transcript.reply
        if template is None:
            return self._bare(tag)
        tools = [_tagged_tool(tool, tag) for tool in self.transcript.tools]
        text = template(self.messages(tag), tools=tools, thinking=self._switched_on)
        if self._switched_on or (reply and reply.calls and self._follows_prompt()):
            return text
        return template.up_to_answer(text)

    def reply(self, tag: Tag = untagged) -> str:
        """Return the given last turn as it follows the prompt, without the mark that ends it."""
        turn, template = self.transcript.reply, self.template
        if turn is None:
            return ""
        index = len(self.transcript.turns)
        messages = self._assistant(turn, index, tag)
        if template is None or not any(message.keys() - GREETING.keys() for message in messages):
            return self._after_prompt(messages[0]["content"])
        # After a single greeting, no template takes the turn for an earlier one and shortens it.
        # A tokenizer may have a second template, which it uses only if tools are on offer.
        write = partial(template, tools=self.transcript.tools, thinking=self._switched_on)
        prompt, whole = write([GREETING]), write([GREETING, *messages], reply=False)
        shared = prompt[: shared_length(prompt, whole)]
        if shared != prompt:  # They may part inside a tag.
            shared = re.sub(r"<[^<>]*\Z", "", shared)
        return self._after_prompt(whole[len(shared) :].removesuffix(template.around_reply[1]))

    def _after_prompt(self, reply: str) -> str:
        """Leave out the mark that opens the reasoning, if the prompt has written it already."""
        is_open = self._switched_on and self.template and self.template.opens_block
        return re.sub(r"\A\s*<think>\n?", "", reply) if is_open else reply

    def _follows_prompt(self) -> bool:
        assert self.template and self.transcript.reply
        messages = self._assistant(self.transcript.reply, 0, untagged)
        whole = self.template([GREETING, *messages], reply=False)
        return self.template.takes_calls and whole.startswith(self.template([GREETING]))

    @property
    def _switched_on(self) -> bool:
        return bool(self.thinking and self.template and self.template.thinks)

    def messages(self, tag: Tag = untagged) -> list[Message]:
        """Return the prompt's turns as the template's messages."""
        assert self.template
        turns, messages = self.transcript.turns, []
        names: dict[str, str] = {}
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                messages += self._assistant(turn, index, tag)
                names |= {call.id: call.name for call in turn.calls}
                continue
            content = tag(TextPiece(_PART_OF[turn.role], index, turn.content))
            if self._needs_empty_turn_before(index):
                messages.append({"role": "assistant", "content": ""})
            if turn.role != "tool":
                messages.append({"role": turn.role, "content": content})
            elif self.template.takes_results:
                source = {"tool_call_id": self._id(turn.call_id), "name": names.get(turn.call_id)}
                messages.append({"role": "tool", "content": content, **source})
            else:
                content = f"<tool_response>\n{content}\n</tool_response>"
                messages.append({"role": "user", "content": content})
        if count := self._systems_to_join():
            joined = paragraphs(*(message["content"] for message in messages[:count]))
            messages[:count] = [{"role": "system", "content": joined}]
        if self.transcript.uses_tools and not self.template.takes_results:
            messages = _merged(messages)
        return messages if self.fold_into is None else _folded(messages, self.fold_into)

    def _needs_empty_turn_before(self, index: int) -> bool:
        roles = [turn.role for turn in self.transcript.turns[max(index - 1, 0) : index + 1]]
        interrupts = roles == ["tool", "user"]
        return bool(interrupts and self.template and not self.template.takes_user_after_result)

    def _systems_to_join(self) -> int:
        """Return how many system prompts open the transcript, if the template takes only one."""
        count = len(list(takewhile(lambda turn: turn.role == "system", self.transcript.turns)))
        return count if count > 1 and self.template and not self.template.takes_second_system else 0

    def _assistant(self, turn: Turn, index: int, tag: Tag) -> list[Message]:
        """Return one message, or one for each call if the template takes no more than that."""
        template = self.template
        content = _tagged_text(turn, index, tag)
        reasoning = tag(TextPiece("reasoning", index, turn.reasoning))
        calls = [
            replace(call, name=tag(TextPiece("tool_call", index, call.name, call.arguments)))
            for call in turn.calls
        ]
        fields: Message = {}
        if reasoning and template and template.takes_reasoning:
            fields = reasoning_fields(reasoning)
        elif reasoning and self.thinking:
            content = f"<think>\n{reasoning}\n</think>\n{content}"
        if not (calls and template and template.takes_calls):
            written = (f"<tool_call>\n{call.as_json()}\n</tool_call>" for call in calls)
            content = "\n".join(
                filter(None, [content.rstrip("\n") if calls else content, *written])
            )
            return [{"role": "assistant", "content": content, **fields}]
        groups = [calls] if template.takes_parallel_calls else [[call] for call in calls]
        first, *rest = (
            {"role": "assistant", "content": "", "tool_calls": list(map(self._call, group))}
            for group in groups
        )
        return [first | {"content": content} | fields, *rest]

    def _call(self, call: Call) -> Message:
        return call_fields(call.name, call.arguments, self._id(call.id))

    def _id(self, given: str) -> str:
        if (self.template and self.template.takes_any_id) or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _bare(self, tag: Tag) -> str:
        turns = self.transcript.turns
        if [turn.role for turn in turns] not in (["user"], ["system", "user"]):
            raise InputError(
                "a conversation of several turns needs a chat template. Drop `raw=True`."
            )
        for tool in self.transcript.tools:
            _tagged_tool(tool, tag)  # Bare text has no place for it, so it is counted as dropped.
        return "\n\n".join(
            tag(TextPiece(turn.role, i, turn.content)) for i, turn in enumerate(turns)
        )

    def adapted(self) -> tuple[str, ...]:
        """Name what had to be written in a form that is not the model's own."""
        template, reply = self.template, self.transcript.reply
        turns = [*self.transcript.turns, *([reply] if reply else [])]
        most = max(len(turn.calls) for turn in turns)
        found = ["several system prompts as one"] if self._systems_to_join() else []
        if self.thinking and not self._switched_on and any(turn.reasoning for turn in turns):
            found.append("reasoning as plain text")
        if most and not (template and (template.takes_calls or template.asks_for_tagged_calls)):
            found.append("tool calls as plain text")
        elif most > 1 and template and template.takes_calls and not template.takes_parallel_calls:
            found.append("parallel tool calls as a turn each")
        if template and any(turn.role == "tool" for turn in turns) and not template.takes_results:
            found.append("tool results as the user's text")
        if any(map(self._needs_empty_turn_before, range(len(self.transcript.turns)))):
            found.append("an empty turn of the assistant's after a tool's result")
        return tuple(found)


def _tagged_text(turn: Turn, index: int, tag: Tag) -> str:
    """Tag an assistant's text, which may hold reasoning and calls between their marks."""
    if tag is untagged or turn.reasoning:
        return tag(TextPiece("answer", index, turn.content))
    text, at, written = turn.content, 0, []
    for start, stop, part in stretches_of(text):
        written += [text[at:start], tag(TextPiece(part, index, text[start:stop]))]
        at = stop
    return "".join(written) + text[at:]


def _tagged_tool(tool: Message, tag: Tag) -> Message:
    function = tool["function"]
    name = tag(TextPiece("system", -1, function["name"], function))
    return {**tool, "function": {**function, "name": name}}


def _merged(messages: list[Message]) -> list[Message]:
    """Join neighbouring turns of the user, since a template may insist that roles alternate."""
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        if role == "user":
            merged.append({"role": role, "content": "\n".join(one["content"] for one in group)})
        else:
            merged += group
    return merged


def _folded(messages: list[Message], which: int) -> list[Message]:
    """Move the system prompt into the first or the last of the user's turns, or make it one."""
    system, *rest = messages
    users = [i for i, message in enumerate(rest) if message["role"] == "user"]
    if not users or (which == 0 and users[0] > 0):
        return [{**system, "role": "user"}, *rest]
    host = rest[users[which]]
    rest[users[which]] = {**host, "content": f"{system['content']}\n\n{host['content']}"}
    return rest


def check_instructions(transcript: Transcript, text: str) -> None:
    """Refuse a rendered text that does not hold every system prompt and turn of the user's."""
    for turn in transcript.turns:
        if turn.role in ("system", "user") and turn.content.strip() not in text:
            raise InputError(
                f"the model's chat template drops or alters its {turn.role} message. "
                "Move that text into the last user message."
            )


def dropped_from(writing: Writing, text: str) -> tuple[str, ...]:
    """Name each kind of thing that the rendered prompt or the given reply lacks."""
    transcript, lost = writing.transcript, []
    said = [turn for turn in transcript.turns if turn.role in ("assistant", "tool")]
    # A later system prompt may repeat an earlier one, so finding its words proves nothing.
    reminds = any(turn.role == "system" for turn in transcript.turns[1:])
    if transcript.tools or reminds or any(_may_be_cut(turn, text) for turn in said):
        lost += locate(writing.prompt, text)[1]
    if transcript.reply and (transcript.reply.reasoning or transcript.reply.calls):
        lost += locate(writing.reply, writing.reply())[1]
    return tuple(sorted({_name(piece, transcript) for piece in lost}))


def _may_be_cut(turn: Turn, text: str) -> bool:
    """Return False for a turn that is plainly whole, which saves rendering a second time."""
    is_plain = not (turn.reasoning or turn.calls or CLOSING.search(turn.content))
    return not is_plain or turn.content.strip() not in text


def _name(piece: TextPiece, transcript: Transcript) -> str:
    turns = [*transcript.turns, transcript.reply]
    if piece.turn < 0:
        return "tool definitions"
    if piece.part == "reasoning":
        return "earlier reasoning" if piece.turn < len(transcript.turns) else "reasoning"
    is_in_text = piece.part == "tool_call" and piece.details is None
    if piece.part == "answer" or is_in_text:
        turn = turns[piece.turn]
        return "text beside tool calls" if turn and turn.calls else "some of the assistant's text"
    raise InputError(
        f"the model's chat template drops the {_ESSENTIAL[piece.part]} of turn {piece.turn}, "
        "without which the rest makes no sense. Use another model, or write it into another turn."
    )
