"""Give every token of a rendered transcript its part and its turn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sbtrace.asking.locating import Span
from store.transcript import PARTS

Offsets = Sequence[tuple[int, int]]

_END_OF_TURN = re.compile(
    r"(?:</s>|\[/INST\]|<(?![^<>]*header)[^<>\s]*(?:end|eo[mst])[^<>\s]*>)\s*"
)
_CLOSING_TAG = re.compile(r"(?:</[^<>\s]+>|\[/[A-Z_]+\])\s*")
_LONGEST_CHARACTER = 8  # in tokens, with room for stray bytes before it


@dataclass(frozen=True)
class Labelled:
    """All the text that a model read, and the part, turn and offset of each of its tokens."""

    text: str
    parts: list[str]
    turns: list[int]
    starts: list[int]  # The slices of `text` between these join up to the whole of it.


def label(text: str, offsets: Offsets, spans: Sequence[Span], last_turn: int) -> Labelled:
    """Label tokens by the characters that they cover.

    A token that holds any of a piece belongs to that piece, and every other token is the
    template's. A mark that ends a turn goes with that turn, and a header with the one it opens.
    """
    parts = np.zeros(len(text) + 1, np.int8)
    turns = np.full(len(text) + 1, spans[0].turn if spans else last_turn)
    for span, following in pairwise([*spans, Span(len(text), len(text), "template", last_turn)]):
        parts[span.start : span.stop] = PARTS.index(span.part)
        gap = (text, span.stop, following.start)
        closing = _END_OF_TURN.search(*gap) or _CLOSING_TAG.search(*gap)
        border = closing.end() if closing else span.stop
        turns[span.start : border] = span.turn
        turns[border : following.start + 1] = following.turn
    # For each character, this is the first one from there on that is not the template's.
    places = np.where(parts > 0, np.arange(len(parts)), len(text))
    next_own = np.minimum.accumulate(places[::-1])[::-1]
    begins, ends = np.array(offsets).reshape(-1, 2).T
    deciding = np.where(next_own[begins] < ends, next_own[begins], begins)
    # Some tokenizers leave a token's leading space out of its offsets.
    starts = np.maximum.accumulate(np.minimum(begins, [0, *ends[:-1]]))
    names = [PARTS[code] for code in parts[deciding]]
    return Labelled(text, names, turns[deciding].tolist(), starts.tolist())


def decoded(tokenizer: Any, before: Sequence[int], tokens: Sequence[int]) -> tuple[str, Offsets]:
    """Return the text of generated tokens, and their offsets in it.

    Each is decoded after its predecessor, because some tokenizers drop a leading space. Tokens that
    share a character all get its offsets.
    """
    context, pending, texts, counts = list(before[-1:]), [], [], []
    for index, token in enumerate(tokens, 1):
        pending.append(token)
        known, whole = (
            tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (context, context + pending)
        )
        is_partial = whole.endswith("\ufffd") and len(pending) < _LONGEST_CHARACTER
        if not is_partial or index == len(tokens):
            texts.append(whole[len(known) :])
            counts.append(len(pending))
            context, pending = pending, []
    borders = pairwise(accumulate(map(len, texts), initial=0))
    offsets = [pair for pair, count in zip(borders, counts, strict=True) for _ in range(count)]
    return "".join(texts), offsets


def without(pattern: re.Pattern[str], spans: Sequence[Span], text: str) -> list[Span]:
    """Cut every match of the pattern out of the spans."""
    kept = []
    for span in spans:
        start = span.start
        for found in pattern.finditer(text, span.start, span.stop):
            kept.append(span._replace(start=start, stop=found.start()))
            start = found.end()
        kept.append(span._replace(start=start))
    return [span for span in kept if span.start < span.stop]
