"""Apply a model's chat template, and find out by trial what it can express."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jinja2

from store import InputError
from store.reasoning import CLOSING, OPENING, is_reasoning, opens_reasoning

Message = dict[str, Any]

# These private-use characters are in no template, and are safe from trimming.
MARK, _SECOND_MARK = "\ue000", "\ue001"
GREETING = {"role": "user", "content": "Hi"}
_DATE = "26 Jul 2024"
_NAME = "trial_tool"
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Tries.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def reasoning_fields(reasoning: str) -> Message:
    """Return a turn's reasoning under each name by which templates look for it."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


def call_fields(name: str, arguments: Any, call_id: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatTemplate:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        tools: Sequence[Message] = (),
        thinking: bool = False,
    ) -> str:
        """Render messages, and with `reply` the start of the assistant's next turn."""
        offered = list(tools) or None
        source = self.tokenizer.get_chat_template(tools=offered)
        switches = {"thinking": True} if thinking else {}
        spoken = [message["role"] for message in messages if message["role"] != "system"]
        if offered and spoken[:1] != ["user"]:
            # Llama 3 would otherwise take the first turn for the user's, whoever wrote it.
            switches["tools_in_user_message"] = False
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=offered,
                # Some templates print today's date, which would make each day's cube differ.
                chat_template=source.replace("strftime_now(", "date_string.format("),
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=thinking,
                date_string=_DATE,
                **switches,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(
                f"the model's chat template refuses it ({error}). Change its messages to fit."
            ) from error

    def _tried(self, *messages: Message, **options: Any) -> str:
        try:
            return self(messages, **options)
        except InputError:
            return ""

    @cached_property
    def takes_system(self) -> bool:
        return MARK in self._tried({"role": "system", "content": MARK}, GREETING)

    @cached_property
    def takes_second_system(self) -> bool:
        first, second = ({"role": "system", "content": text} for text in ("Be brief.", MARK))
        return MARK in self._tried(first, second, GREETING)

    @cached_property
    def takes_reasoning(self) -> bool:
        """Whether the template writes out a last turn's reasoning, given apart from its text."""
        turn = {"role": "assistant", "content": "Hello", **reasoning_fields(MARK)}
        whole = self._tried(GREETING, turn, reply=False, thinking=True)
        return MARK in whole and whole.startswith(self._tried(GREETING, thinking=True))

    @cached_property
    def thinks(self) -> bool:
        """Whether the model has a thinking mode."""
        has_switch = self._tried(GREETING, thinking=True) != self._tried(GREETING)
        return has_switch or self.opens_block or self.takes_reasoning

    @cached_property
    def opens_block(self) -> bool:
        """Whether, in thinking mode, the prompt itself opens the block of reasoning."""
        return opens_reasoning(self._tried(GREETING, thinking=True))

    def _with_calls(self, *ids: str, then: Sequence[Message] = ()) -> str:
        calls = [call_fields(f"{_NAME}_{n}", {}, one) for n, one in enumerate(ids)]
        results = [{"role": "tool", "content": MARK, "tool_call_id": one} for one in ids]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._tried(GREETING, turn, *results, *then, tools=[_TOOL])

    @cached_property
    def takes_calls(self) -> bool:
        return f"{_NAME}_0" in self._with_calls("123456789")

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return f"{_NAME}_1" in self._with_calls("123456789", "987654321")

    @cached_property
    def takes_any_id(self) -> bool:
        """Whether a call's id may have any length. Mistral's must have nine characters."""
        return bool(self._with_calls("call_1"))

    @cached_property
    def asks_for_tagged_calls(self) -> bool:
        """Whether the template tells the model to write its calls between <tool_call> tags."""
        return "<tool_call>" in self._tried(GREETING, tools=[_TOOL])

    @cached_property
    def takes_results(self) -> bool:
        return (self.takes_calls or self.asks_for_tagged_calls) and (
            MARK in self._with_calls("123456789")
        )

    @cached_property
    def takes_user_after_result(self) -> bool:
        """Whether the user may speak after a tool. Mistral wants the assistant's turn between."""
        return not self.takes_results or bool(self._with_calls("123456789", then=[GREETING]))

    def up_to_answer(self, text: str) -> str:
        """Close any block of reasoning that the template opened, or finish its header."""
        written, wanted = self._reply_opening
        return text.removesuffix(written) + wanted if text.endswith(written) else text

    @cached_property
    def _reply_opening(self) -> tuple[str, str]:
        return _opening_of_reply(self, self.tokenizer.get_chat_template())

    @cached_property
    def around_reply(self) -> tuple[str, str]:
        """What the template writes between the prompt and a reply's text, and after that text."""
        whole = self([GREETING, {"role": "assistant", "content": MARK}], reply=False)
        before, _, after = whole.removeprefix(self([GREETING])).partition(MARK)
        return before, after

    @cached_property
    def reply_lead(self) -> str:
        """The white space that the template puts before a reply: Mistral's has a space."""
        lead = self.around_reply[0]
        return lead if lead.isspace() else ""

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Matches the tokens to which the template gives a meaning."""
        # `all_special_tokens` has only those with a role, such as BOS, and a template may also use
        # added tokens that are not marked as special, such as DeepSeek's for the user's turn.
        source, tokens = self.tokenizer.get_chat_template(), {*self.tokenizer.all_special_tokens}
        for token in self.tokenizer.added_tokens_decoder.values():
            text = token.content
            is_markup = re.fullmatch(r"<.+>|\[.+\]", text) and text in source
            if token.special or (is_markup and not OPENING.match(text) and not CLOSING.match(text)):
                tokens.add(text)
        return re.compile("|".join(re.escape(text) for text in tokens if text.strip()) or "(?!)")


def _opening_of_reply(template: Callable[..., str], source: str) -> tuple[str, str]:
    """Return what a template writes after the user's turn, and what must stand there instead.

    Most templates end the prompt where the answer begins, once thinking is off. Some open a block
    of reasoning whatever they are told, as DeepSeek-R1's does, and some stop in the middle of a
    header, as gpt-oss's does.

    Args:
        template: Renders messages, with the prompt for a reply unless it is given `reply=False`.
        source: The template's own text.

    Raises:
        InputError: The template starts the reply itself, and does not show how that part ends.
    """
    question = {"role": "user", "content": MARK}
    prompted = template([question]).partition(MARK)[2]

    def before_answer(*later: dict[str, str], **fields: Any) -> str:
        answer = {"role": "assistant", "content": _SECOND_MARK, **fields}
        try:
            text = template([question, answer, *later], reply=bool(later))
        except InputError:
            return prompted
        before, found, _ = text.partition(MARK)[2].partition(_SECOND_MARK)
        return before if found else prompted

    finished = before_answer()
    if is_reasoning(prompted):
        written = (finished, before_answer(reasoning_content=" "))
        closed = (one for one in written if one.startswith(prompted) and not is_reasoning(one))
        return prompted, next(closed, None) or _closed(prompted, source) or _checked(finished)
    if finished.startswith(prompted):
        # A header stands before every answer. Some templates give only the last one an empty
        # block of reasoning, which the model does not need.
        earlier = before_answer({"role": "user", "content": "Go on."})
        is_header = earlier == finished and re.search(_TAG, finished.removeprefix(prompted))
        return prompted, _checked(finished) if is_header else prompted
    added = prompted.removeprefix(finished).strip() if prompted.startswith(finished) else ""
    is_closed = CLOSING.search(added) or re.search(r"(?:</[^<>]+>|\[/\w+\])$", added)
    if not added or is_closed or not finished.strip():
        return prompted, prompted
    return prompted, _closed(prompted, source) or _refuse(added)


def _closed(prompted: str, source: str) -> str | None:
    """Close the tag that ends the prompt, if the template or the convention says how."""
    found = re.search(r"([<\[◁])([\w:]+[>\]▷])(\s*)$", prompted)
    if not found:
        return None
    closing = f"{found[1]}/{found[2]}"
    if closing not in source and not OPENING.match(found[0]):
        return None
    # A model that skips its reasoning leaves a blank line in the block, and another after it.
    return f"{prompted}\n{closing}\n\n" if "\n" in found[3] else prompted + closing


def _checked(opening: str) -> str:
    return _refuse(opening.strip()) if is_reasoning(opening) else opening


def _refuse(added: str) -> str:
    raise InputError(
        f"the model's chat template starts the reply with {added[-60:]!r}, and does not show where "
        "the answer begins after that. Write the prompts out in the model's format, up to the "
        "place of the answer, and give `raw=True`."
    )
