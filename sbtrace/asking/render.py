"""Turn a row of the prompt table into the exact tokens that the model sees."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sbtrace.asking import thinking
from sbtrace.asking.again import options_to_rank
from sbtrace.asking.locating import (
    Labelled,
    Offsets,
    Span,
    Tag,
    decoded,
    label,
    locate,
    untagged,
    without,
)
from sbtrace.asking.template import MARK, ChatTemplate
from sbtrace.asking.writing import Writing, check_instructions, dropped_from
from store import InputError
from store.reasoning import opens_reasoning, split_reply, stretches_of
from store.transcript import Transcript, given_reply

Row = Mapping[str, Any]

_TAIL = 32  # the characters of a prompt that are enough to tokenise what follows it


@dataclass(frozen=True)
class Rendered:
    """One prompt as tokens."""

    text: str  # the prompt as the model sees it, special tokens included
    ids: list[int]
    own: range  # the tokens from the user's first word to their last
    options: list[int]  # for a question, the token that stands for each letter here
    response: list[int]  # the tokens of the given last turn, which follow `ids`
    folded: bool  # whether the system prompt had to move into the user's turn
    dropped: tuple[str, ...] = ()  # what the template left out, such as "earlier reasoning"
    adapted: tuple[str, ...] = ()  # what is written in a form that is not the model's own
    prefill: str = ""  # the start of the reply, with which `text` ends
    worked: bool = False  # whether the model was asked to work step by step
    ranked: tuple[list[int], ...] = ()  # the tokens of each option, if the likeliest is the reply

    def split(self, reply: str, finished: bool = True) -> tuple[str, str]:
        """Return the reasoning and the response in a reply that was generated for this prompt."""
        return split_reply(
            self.text, reply, prefill=self.prefill, worked=self.worked, finished=finished
        )


class Renderer:
    """Renders rows through a tokenizer's chat template, or as bare text if `raw`.

    With `think`, a row that gives no reply is rendered so that the model reasons before it answers.
    """

    def __init__(self, tokenizer: Any, *, raw: bool, think: bool = False) -> None:
        self.tokenizer, self.raw, self.think = tokenizer, raw, think
        self._template = ChatTemplate(tokenizer)
        self._letters: dict[tuple[str, str], int] = {}

    @property
    def thinks(self) -> bool:
        """Whether the model has a thinking mode."""
        return not self.raw and self._template.thinks

    def __call__(self, row: Row) -> Rendered:
        writing, prefill, worked = self._writing(row)
        text = writing.prompt()
        check_instructions(writing.transcript, text)
        start, stop = self._own(writing, text)
        dropped = dropped_from(writing, text)
        if prefill and (given := given_reply(row)) and given.reasoning:
            dropped += ("reasoning",)
        text += self._prefill(prefill)
        ids, offsets = self._encoded(text)
        bos = self.tokenizer.bos_token_id
        own = [
            i
            for i, (begin, end) in enumerate(offsets)
            if end > start and begin < stop and (i > 0 or ids[0] != bos)
        ]
        if not own:
            raise InputError("none of its text became a token. Write a prompt there.")

        if prefill or self.raw:
            lead = "" if text[-1].isspace() or text[-1] in "([{*\"'`" else " "
        else:
            lead = self._template.reply_lead
        letters = "" if self.think else string.ascii_uppercase[: len(row.get("options") or ())]
        response = self._reply(writing, prefill)
        return Rendered(
            text=self._added_bos(text, ids) + text,
            ids=ids,
            own=range(own[0], own[-1] + 1),
            options=[self._letter(text[-_TAIL:], lead + letter) for letter in letters],
            response=self._continuation(text[-_TAIL:], response)[0] if response else [],
            folded=len(writing.transcript.turns) > 1 if self.raw else writing.fold_into is not None,
            dropped=dropped,
            adapted=writing.adapted(),
            prefill=prefill,
            worked=worked,
            ranked=tuple(self._continuation(text[-_TAIL:], one)[0] for one in options_to_rank(row)),
        )

    def labelled(
        self, row: Row, prompt: Rendered, reply: Sequence[int], finished: bool = True
    ) -> Labelled:
        """Give a part and a turn to each of the prompt's tokens, and to each of the reply's.

        Args:
            row: The row that was rendered.
            prompt: What it was rendered as.
            reply: `prompt.response`, generated tokens, or nothing.
            finished: False if the token limit cut a generated reply short.
        """
        writing, prefill, _ = self._writing(row)
        turn, head = len(writing.transcript.turns), writing.prompt()
        text = head + self._prefill(prefill)
        is_given = bool(prompt.response) and list(reply) == prompt.response
        if is_given:
            more = self._reply(writing, prefill)
            following = self._continuation(text[-_TAIL:], more)[1]
        else:
            more, following = decoded(self.tokenizer, prompt.ids, reply)
        spans, whole = locate(writing.prompt, head)[0], text + more
        if is_given and writing.transcript.reply and not prefill:
            written = locate(lambda tag: self._reply(writing, "", tag), more)[0]
        else:
            opened = opens_reasoning(head)
            found = stretches_of(
                whole[len(head) :], opened=opened, worked=prompt.worked, finished=finished
            )
            written = [Span(*stretch, turn) for stretch in found]
            if not self.raw:
                written = without(self._template.special_tokens, written, whole[len(head) :])
        bos = len(prompt.text) - len(text)
        offsets = _moved(self._encoded(text)[1], bos) + _moved(following, len(prompt.text))
        if bos:
            offsets[0] = (0, bos)
        spans = _moved_spans(spans, bos) + _moved_spans(written, bos + len(head))
        return label(prompt.text + more, offsets, spans, turn)

    def _writing(self, row: Row) -> tuple[Writing, str, bool]:
        """Return how a row is written, its prefill, and whether it asks for working."""
        transcript, prefill, worked = Transcript.from_row(row), row.get("prefill", ""), False
        template = None if self.raw else self._template
        if self.think and transcript.reply is None and not thinking.has_verdict(row):
            prefill = thinking.prefill_for(prefill, self.thinks)
            worked = bool(row.get("options") or row.get("answer")) and not self.thinks
            if worked:
                transcript = transcript.with_request(thinking.request(bool(row.get("options"))))
        is_on = thinking.is_on(transcript, template, self.think, thinking.has_verdict(row))
        if prefill and transcript.reply:  # The answer has begun, so reasoning has no place.
            is_on = False
            transcript = replace(transcript, reply=replace(transcript.reply, reasoning=""))
        writing = Writing(transcript, template, is_on)
        first = transcript.turns[0]
        if template and first.role == "system":
            if not template.takes_system:
                writing = replace(writing, fold_into=0)
            elif transcript.turns[-1].role != "user" and not _keeps_system(writing):
                # Mistral writes the system prompt only into a user's turn that comes last.
                writing = replace(writing, fold_into=-1)
        return writing, prefill, worked

    def _own(self, writing: Writing, text: str) -> tuple[int, int]:
        """Return where the user's first turn starts and their last one stops."""
        transcript = writing.transcript
        if transcript.tools or transcript.uses_tools or transcript.turns[-1].role != "user":
            spans = locate(writing.prompt, text)[0]
            spans = [span for span in spans if span.part == "user"] or spans
            return (spans[0].start, spans[-1].stop) if spans else (0, 0)
        # With a mark in place of each turn, the white space at its edges is found as well.
        frame = writing.prompt(lambda piece: MARK if piece.part == "user" else piece.text)
        return frame.index(MARK), len(text) - (len(frame) - frame.rindex(MARK) - 1)

    def _prefill(self, prefill: str) -> str:
        return prefill and _joined("\n" if self.raw else self._template.reply_lead, prefill)

    def _reply(self, writing: Writing, prefill: str, tag: Tag = untagged) -> str:
        given, text = writing.transcript.reply, writing.reply()
        if not given or not text:
            return ""
        as_it_is = prefill or self.raw or text[0].isspace()
        if as_it_is or (given.calls and self._template.takes_calls):
            return writing.reply(tag)
        return self._template.reply_lead + writing.reply(tag)

    def _encoded(self, text: str) -> tuple[list[int], Offsets]:
        encoded = self.tokenizer(
            text, add_special_tokens=self.raw, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        doubled = ids[:2] == [self.tokenizer.bos_token_id] * 2
        return ids[doubled:], offsets[doubled:]

    def _added_bos(self, text: str, ids: list[int]) -> str:
        bos = self.tokenizer.bos_token
        return bos if ids[0] == self.tokenizer.bos_token_id and not text.startswith(bos) else ""

    def has_special_tokens(self, row: Row) -> bool:
        """Return whether any of a row's texts spells a token that the template gives a meaning."""
        if self.raw:
            return False
        transcript = Transcript.from_row(row)
        turns = [*transcript.turns, *filter(None, [transcript.reply])]
        texts = [row.get("prefill") or "", *(turn.words() for turn in turns)]
        return any(map(self._template.special_tokens.search, texts))

    def end_of_turn(self) -> list[int]:
        """Return the special token, if any, with which the template closes a reply."""
        closing = self._template.around_reply[1]
        tail = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        added = self.tokenizer.added_tokens_decoder
        return [token for token in tail if token in added and added[token].special][:1]

    def _continuation(self, tail: str, more: str) -> tuple[list[int], Offsets, bool]:
        """Return the tokens of `more` after `tail`, their offsets, and if the tail's are kept."""
        encoded = self.tokenizer(
            [tail, tail + more, more],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        (before, after, alone), offsets = encoded["input_ids"], encoded["offset_mapping"]
        if after[: len(before)] != before:
            return alone, offsets[2], False
        return after[len(before) :], _moved(offsets[1][len(before) :], -len(tail)), True

    def _letter(self, tail: str, letter: str) -> int:
        if (tail, letter) not in self._letters:
            tokens, _, clean = self._continuation(tail, letter)
            if len(tokens) != 1 or not clean:
                raise InputError(
                    f"after {tail[-12:]!r}, the option {letter!r} is not one token of its own. "
                    'Start the reply another way, such as "Answer:" with no space after it.'
                )
            self._letters[tail, letter] = tokens[0]
        return self._letters[tail, letter]


def _keeps_system(writing: Writing) -> bool:
    lost = locate(writing.prompt, writing.prompt())[1]
    return not any(piece.part == "system" and piece.turn == 0 for piece in lost)


def _joined(lead: str, text: str) -> str:
    return text if text[0].isspace() else lead + text


def _moved(offsets: Offsets, by: int) -> list[tuple[int, int]]:
    return [(start + by, stop + by) for start, stop in offsets]


def _moved_spans(spans: Sequence[Span], by: int) -> list[Span]:
    return [span._replace(start=span.start + by, stop=span.stop + by) for span in spans]
