"""Parse the layers, sites and positions that a user asks for, and say what each position means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from store.errors import InputError
from store.transcript import ASSISTANT_PARTS

Layers = str | int | Iterable[int | str]
Positions = str | int | Iterable[int | str]

# A block's output, and what its attention and its MLP add to the stream, with the variable of a
# cube that holds each.
SITES = {"residual": "activations", "attention": "attention", "mlp": "mlp"}


@dataclass(frozen=True)
class Position:
    """What a label on the `position` axis means. Use `position_of` to get one.

    Attributes:
        part: The tokens to read from: the whole rendered prompt, the user's own text inside it,
            the response, or one part of the assistant's words in all of its turns.
        index: Which of those tokens to read, counted from the end if negative. None means that
            they are averaged.
        numbered: Whether the label is a token's number from the start of the prompt, as those
            of "all" are. Shorter prompts have no value there.
    """

    part: Literal["prompt", "user", "response", "reasoning", "answer", "tool_call"]
    index: int | None
    numbered: bool = False

    @property
    def reads_response(self) -> bool:
        return self.part == "response" or self.labelled

    @property
    def labelled(self) -> bool:
        """Whether it reads the tokens that have one part, of which a prompt may have none."""
        return self.part in ASSISTANT_PARTS


NAMED_POSITIONS = {
    "last": Position("prompt", -1),
    "first": Position("user", 0),
    "mean": Position("user", None),
    "response_mean": Position("response", None),
    "response_last": Position("response", -1),
    "reasoning_mean": Position("reasoning", None),
    "reasoning_last": Position("reasoning", -1),
    "answer_mean": Position("answer", None),
    "answer_last": Position("answer", -1),
    "tool_call_mean": Position("tool_call", None),
    "tool_call_last": Position("tool_call", -1),
}
_INDEX = re.compile(r"-?[0-9]{1,9}")


def position_of(label: str) -> Position:
    """Return the meaning of a position's label. This is the only place that reads its spelling."""
    if label in NAMED_POSITIONS:
        return NAMED_POSITIONS[label]
    if _INDEX.fullmatch(label):
        return Position("prompt", int(label), numbered=not label.startswith("-"))
    # A cube from another tool may have labels of its own, of which only the part can be told.
    return Position("response" if label.startswith("response") else "prompt", None)


def split(spec: str | int | Iterable[object]) -> list[str]:
    """Split an option's value into words. It may be given as "a, b", ["a", "b"] or ["a,b"]."""
    parts = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    return [word.strip() for part in parts for word in str(part).split(",") if word.strip()]


def spread_layers(depth: int) -> list[int]:
    """Return the layers that "spread" names: two early, three middle and two late ones."""
    middle = depth // 2
    layers = {2, 4, middle - 2, middle, middle + 2, depth - 4, depth - 2}
    return sorted(layer for layer in layers if 0 <= layer < depth)


def upper_layers(depth: int) -> list[int]:
    """Return up to 20 layers in which to look for the correct option.

    It may show for only two or three layers after it is worked out, which `spread` would miss.
    """
    first = int(0.4 * depth)
    count = min(20, depth - first)
    return [first + round(n * (depth - 1 - first) / max(count - 1, 1)) for n in range(count)]


def parse_layers(spec: Layers, depth: int) -> list[int]:
    """Return the sorted layers that "all", "spread" or "2,4,10-12" names in `depth` blocks."""
    remedy = f"Give `layers=` all, spread, or numbers and ranges from 0 to {depth - 1}, like 0,2-3."
    layers: set[int] = set()
    for word in split(spec):
        if word.lower() in ("all", "spread"):
            layers.update(range(depth) if word.lower() == "all" else spread_layers(depth))
            continue
        match = re.fullmatch(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?", word)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < depth:
            raise InputError(f"The model has no layer {word!r}. {remedy}")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not layers:
        raise InputError(f"No layer was named. {remedy}")
    return sorted(layers)


def parse_sites(spec: str | Iterable[str]) -> list[str]:
    """Return the sites that "all" or "residual,mlp" names, in the order of `SITES`."""
    words = {word.lower() for word in split(spec)}
    if not words or words - {*SITES, "all"}:
        raise InputError(f"There is no site {spec!r}. Choose from {', '.join(SITES)}.")
    return [site for site in SITES if words & {site, "all"}]


def parse_site(spec: str | Iterable[str]) -> str:
    """Return the single site that `spec` names."""
    site, *more = parse_sites(spec)
    if more:
        raise InputError(f"This takes one site at a time. Choose one of {', '.join(SITES)}.")
    return site


def parse_positions(spec: Positions) -> list[str]:
    """Return position labels in the order given, without repeats. "all" is not yet expanded."""
    remedy = f"Give `positions=` {', '.join(NAMED_POSITIONS)}, all, or a token's index, like -2."
    positions = []
    for word in split(spec):
        if _INDEX.fullmatch(word):
            positions.append(str(int(word)))
        elif word.lower() in (*NAMED_POSITIONS, "all"):
            positions.append(word.lower())
        else:
            raise InputError(f"There is no position {word!r}. {remedy}")
    if not positions:
        raise InputError(f"No position was named. {remedy}")
    return list(dict.fromkeys(positions))
