"""Turn a row of the prompt table into the exact tokens that the model sees."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from sbtrace.asking.reasoning import CLOSING, OPENING
from sbtrace.asking.reply_opening import reply_opening
from store import InputError

Messages = list[dict[str, str]]

_MARK = "\ue000"  # private use: in no template, and safe from trimming
_DATE = "26 Jul 2024"


@dataclass(frozen=True)
class Rendered:
    """One prompt as tokens."""

    text: str  # the prompt as the model sees it, special tokens included
    ids: list[int]
    own: range  # the tokens of the user's own text: not BOS, and not the template's
    options: list[int]  # for a question, the token that stands for each letter here
    response: list[int]  # the given answer's tokens, which follow `ids`
    folded: bool  # whether the system prompt had to move into the user's turn


class Renderer:
    """Renders rows through a tokenizer's chat template, or as bare text if `raw`."""

    def __init__(self, tokenizer: Any, *, raw: bool) -> None:
        self.tokenizer, self.raw = tokenizer, raw
        self._letters: dict[tuple[str, str], int] = {}

    def __call__(self, row: Mapping[str, Any]) -> Rendered:
        messages = list(row.get("messages") or [{"role": "user", "content": row["text"]}])
        if row.get("system"):
            messages = _with_system(row["system"], messages)
        text, start, stop, folded = self._plain(messages) if self.raw else self._chat(messages)
        prefill = row.get("prefill", "")
        if prefill:
            text += _joined("\n" if self.raw else self._reply_lead, prefill)

        encoded = self.tokenizer(
            text, add_special_tokens=self.raw, return_offsets_mapping=True, verbose=False
        )
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        bos = self.tokenizer.bos_token_id
        if ids[:2] == [bos, bos]:
            ids, spans = ids[1:], spans[1:]
        own = [
            i
            for i, (begin, end) in enumerate(spans)
            if end > start and begin < stop and (i > 0 or ids[0] != bos)
        ]
        if not own:
            raise InputError("none of its text became a token. Write a prompt there.")

        if prefill or self.raw:
            lead = "" if text[-1].isspace() or text[-1] in "([{*\"'`" else " "
        else:
            lead = self._reply_lead
        letters = string.ascii_uppercase[: len(row.get("options") or ())]
        options = [self._letter(text[-32:], lead + letter) for letter in letters]
        response = row.get("response", "")
        if response and not prefill and not self.raw:
            response = _joined(lead, response)
        return Rendered(
            text=self.tokenizer.bos_token + text if self._bos_was_added(text, ids) else text,
            ids=ids,
            own=range(own[0], own[-1] + 1),
            options=options,
            response=self._continuation(text[-32:], response)[0] if response else [],
            folded=folded,
        )

    def _bos_was_added(self, text: str, ids: list[int]) -> bool:
        tokenizer = self.tokenizer
        return ids[0] == tokenizer.bos_token_id and not text.startswith(tokenizer.bos_token)

    def _plain(self, messages: Messages) -> tuple[str, int, int, bool]:
        """Return the text, where the user's own part starts and stops, and if it was folded."""
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise InputError("a conversation of several turns needs a chat template. Drop --raw.")
        text = "\n\n".join(message["content"] for message in messages)
        return text, len(text) - len(messages[-1]["content"]), len(text), len(messages) > 1

    def _chat(self, messages: Messages) -> tuple[str, int, int, bool]:
        """Return what `_plain` does. Rendering marks in place of the user's turns locates them."""
        marked = [{**m, "content": _MARK} if m["role"] == "user" else m for m in messages]
        folded = messages[0]["role"] == "system" and not self._takes_system
        text, frame = (self._template(_fold(m) if folded else m) for m in (messages, marked))
        for message in messages:
            if message["role"] != "assistant" and message["content"].strip() not in text:
                raise InputError(
                    f"the model's chat template drops or alters its {message['role']} message. "
                    "Move that text into the last user message."
                )
        stop = len(text) - (len(frame) - frame.rindex(_MARK) - 1)
        return self._up_to_answer(text), frame.index(_MARK), stop, folded

    def _up_to_answer(self, text: str) -> str:
        """Close any block of reasoning that the template opened, or finish its header."""
        written, wanted = self._reply_opening
        return text.removesuffix(written) + wanted if text.endswith(written) else text

    @cached_property
    def _reply_opening(self) -> tuple[str, str]:
        return reply_opening(self._template, self.tokenizer.get_chat_template())

    def has_special_tokens(self, row: Mapping[str, Any]) -> bool:
        """Return whether any of a row's texts spells a token that the template gives a meaning."""
        if self.raw:
            return False
        texts = [row.get(name) or "" for name in ("text", "system", "prefill", "response")]
        texts += [message["content"] for message in row.get("messages") or ()]
        return any(map(self._special_tokens.search, texts))

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        # `all_special_tokens` has only those with a role, such as BOS, and a template may also use
        # added tokens that are not marked as special, such as DeepSeek's for the user's turn.
        source, tokens = self.tokenizer.get_chat_template(), {*self.tokenizer.all_special_tokens}
        for token in self.tokenizer.added_tokens_decoder.values():
            text = token.content
            is_markup = re.fullmatch(r"<.+>|\[.+\]", text) and text in source
            if token.special or (is_markup and not OPENING.match(text) and not CLOSING.match(text)):
                tokens.add(text)
        return re.compile("|".join(re.escape(text) for text in tokens if text.strip()) or "(?!)")

    def _template(self, messages: Messages, *, reply: bool = True) -> str:
        # Some templates print today's date, which would make each day's cube differ.
        dated = self.tokenizer.get_chat_template().replace("strftime_now(", "date_string.format(")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=dated,
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=False,
                date_string=_DATE,
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"the model's chat template refuses it ({error}). Change its messages to fit."
            ) from error

    @cached_property
    def _takes_system(self) -> bool:
        try:
            return _MARK in self._template(_with_system(_MARK, [{"role": "user", "content": "Hi"}]))
        except InputError:
            return False

    @cached_property
    def _reply_lead(self) -> str:
        """The white space that the template puts before a reply: Mistral's has a space."""
        lead = self._around_reply()[0]
        return lead if lead.isspace() else ""

    def end_of_turn(self) -> list[int]:
        """Return the special token, if any, with which the template closes a reply."""
        tail = self.tokenizer(self._around_reply()[1], add_special_tokens=False)["input_ids"]
        added = self.tokenizer.added_tokens_decoder
        return [token for token in tail if token in added and added[token].special][:1]

    def _around_reply(self) -> tuple[str, str]:
        asked = [{"role": "user", "content": "Hi"}]
        whole = self._template([*asked, {"role": "assistant", "content": _MARK}], reply=False)
        before, _, after = whole.removeprefix(self._template(asked)).partition(_MARK)
        return before, after

    def _continuation(self, tail: str, more: str) -> tuple[list[int], bool]:
        """Tokenise `more` as it follows `tail`, and say if the tail's tokens are unchanged."""
        before, after, alone = self.tokenizer(
            [tail, tail + more, more], add_special_tokens=False, verbose=False
        )["input_ids"]
        clean = after[: len(before)] == before
        return after[len(before) :] if clean else alone, clean

    def _letter(self, tail: str, letter: str) -> int:
        if (tail, letter) not in self._letters:
            tokens, clean = self._continuation(tail, letter)
            if len(tokens) != 1 or not clean:
                raise InputError(
                    f"after {tail[-12:]!r}, the option {letter!r} is not one token of its own. "
                    'Start the reply another way, such as "Answer:" with no space after it.'
                )
            self._letters[tail, letter] = tokens[0]
        return self._letters[tail, letter]


def _joined(lead: str, text: str) -> str:
    return text if text[0].isspace() else lead + text


def _with_system(system: str, messages: Messages) -> Messages:
    if messages[0]["role"] == "system":
        system, messages = f"{system}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "system", "content": system}, *messages]


def _fold(messages: Messages) -> Messages:
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
