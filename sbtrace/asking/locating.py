"""Find where each piece of a transcript stands in the text that a chat template made of it.

Searching for a piece would go wrong where texts repeat, look like markup or get escaped. The
transcript is therefore rendered a second time, with a numbered tag on each side of every piece. The
tags' places count only if taking them out again gives exactly the first text.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

import numpy as np

from store import InputError
from store.transcript import PARTS


@dataclass(frozen=True)
class TextPiece:
    """Something that a transcript holds. For a call or a tool's definition, `text` is its name."""

    part: str
    turn: int
    text: str
    details: Any = None  # This holds a call's arguments, or the whole definition.


class Span(NamedTuple):
    """The characters of a rendered text, from `start` up to `stop`, that hold one piece."""

    start: int
    stop: int
    part: str
    turn: int


# A writer passes each piece through the function that it is given, and renders what comes back.
Tag = Callable[[TextPiece], str]
Writer = Callable[[Tag], str]

# A template may trim a text, or test how it starts, so the tags move inwards until they do no harm.
_EDGES = [re.compile(edge) for edge in ("", r"\s*", r"\s*(?:[<>][^<>\s]{1,30}[<>]\s*)?")]
_WRAPPER = re.compile(r"""\{\s*["']type["']: ?["']function["'],\s*["']function["']: ?\Z""")
_BRACE_OR_STRING = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[{}]""")


def untagged(piece: TextPiece) -> str:
    return piece.text


def shared_length(one: str, other: str) -> int:
    """Return how many characters two texts have in common at their start."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def locate(write: Writer, text: str) -> tuple[list[Span], list[TextPiece]]:
    """Return the spans of the pieces in `text`, in order, and the pieces that it lacks in any part.

    Raises:
        InputError: The template's output depends on the texts in a way that the tags disturb.
    """
    stem = next(stem for n in count() if (stem := f"zq{n}x") not in text)
    for edge in _EDGES:
        tagger = _Tagger(stem, edge)
        plain, found, lost = tagger.read(write(tagger))
        if plain == text:
            return list(_spans(found, text)), lost
    raise InputError(
        "the model's chat template rewrites its turns, so their tokens cannot be told apart. "
        "Take the model's own markup out of its texts."
    )


class _Tagger:
    """Puts tags around pieces, and reads them back. They are letters, which nothing escapes."""

    def __init__(self, stem: str, edge: re.Pattern[str]) -> None:
        self.stem, self.edge = stem, edge
        self.numbers: dict[object, int] = {}
        self.waiting: dict[int, deque[TextPiece]] = defaultdict(deque)
        # Mistral's template may write these several times.
        self.definitions: dict[int, TextPiece] = {}

    def __call__(self, piece: TextPiece) -> str:
        text = piece.text
        if not text.strip():
            return text
        # Equal turns of the user stay equal, because Mistral's template compares them.
        key = text if piece.part == "user" else object()
        number = self.numbers.setdefault(key, len(self.numbers))
        self.waiting[number].append(piece)
        if piece.turn < 0:
            self.definitions[number] = piece
        start, stop = self._inset(text), len(text) - self._inset(text[::-1])
        if start >= stop:
            start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        tag = f"{self.stem}{number}"
        return f"{text[:start]}{tag}a{text[start:stop]}{tag}b{text[stop:]}"

    def _inset(self, text: str) -> int:
        found = self.edge.match(text)
        return found.end() if found else 0

    def read(self, tagged: str) -> tuple[str, list[tuple[int, int, TextPiece]], list[TextPiece]]:
        """Return the text without tags, where the pieces stand in it, and those that it lacks."""
        first, *rest = re.split(rf"{self.stem}(\d+)([ab])", tagged)
        plain = "".join([first, *rest[2::3]])
        at, starts, found, cut = len(first), {}, [], []
        for number, side, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if side == "a":
                starts[number] = at
            elif waiting := self.waiting[int(number)]:
                piece = waiting.popleft()
                if number not in starts:  # The template kept only the end of this piece.
                    ends = [plain[:at].rstrip()[::-1], piece.text.rstrip()[::-1]]
                    starts[number] = at - shared_length(*ends)
                    cut.append(piece)
                found.append((starts.pop(number), at, piece))
            elif int(number) in self.definitions:
                found.append((starts.pop(number), at, self.definitions[int(number)]))
            at += len(following)
        return plain, found, cut + [piece for left in self.waiting.values() for piece in left]


def _spans(found: list[tuple[int, int, TextPiece]], text: str) -> Iterator[Span]:
    """Yield a span for each piece. That of a name grows to hold its whole call or definition."""
    limits = [start for start, _, _ in found[1:]] + [len(text)]
    turn = floor = 0
    for (start, stop, piece), limit in zip(found, limits, strict=False):
        # Definitions have no turn of their own, and go with the one that they follow.
        turn = turn if piece.turn < 0 else piece.turn
        if piece.details is not None:
            whole = _object_around(text, start, floor, limit)
            start, stop = whole or (start, _details_end(piece.details, text, stop, limit))
        yield Span(start, stop, piece.part, turn)
        floor = stop


def _object_around(text: str, place: int, floor: int, limit: int) -> tuple[int, int] | None:
    """Return the smallest object around a place, with OpenAI's wrapper if it has one."""
    start = place
    while (start := text.rfind("{", floor, start)) >= 0:
        if (stop := _object_end(text, start, limit) or 0) > place:
            wrapper = _WRAPPER.search(text, max(floor, start - 80), start)
            outer = wrapper and _object_end(text, wrapper.start(), limit)
            return (wrapper.start(), outer) if wrapper and outer else (start, stop)
    return None


def _object_end(text: str, start: int, limit: int) -> int | None:
    depth = 0
    for found in _BRACE_OR_STRING.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.end()
    return None


def _details_end(details: Any, text: str, at: int, limit: int) -> int:
    """Return where the last of the details ends, for a template that does not write one object."""
    for form in (json.dumps(details, ensure_ascii=False), str(details)):
        if (start := text.find(form, at, limit)) >= 0:
            return start + len(form)
    for inner in details.values() if isinstance(details, dict) else ():
        at = _details_end(inner, text, at, limit)
    return at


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
