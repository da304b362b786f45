"""Apply a model's chat template, and find out by trial what it can express."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jinja2

from sbtrace.asking.reasoning import CLOSING, OPENING, opens_reasoning
from sbtrace.asking.reply_opening import reply_opening
from store import InputError

Message = dict[str, Any]

MARK = "\ue000"  # private use: in no template, and safe from trimming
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
        return reply_opening(self, self.tokenizer.get_chat_template())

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
