"""How layers and positions are named along a cube's axes, and how a user asks for them."""

import re
from collections.abc import Iterable

from store.errors import InputError

Layers = str | int | Iterable[int | str]
Positions = str | int | Iterable[int | str]

NAMED_POSITIONS = ("last", "first", "mean", "response_mean", "response_last")


def split(spec: str | int | Iterable[object]) -> list[str]:
    """The words of "a, b", of ["a", "b"] or of ["a,b"]."""
    parts = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    return [word.strip() for part in parts for word in str(part).split(",") if word.strip()]


def spread(depth: int) -> list[int]:
    """Study 1's seven layers: two early, three in the middle and two late."""
    middle = depth // 2
    layers = {2, 4, middle - 2, middle, middle + 2, depth - 4, depth - 2}
    return sorted(layer for layer in layers if 0 <= layer < depth)


def parse_layers(spec: Layers, depth: int) -> list[int]:
    """The layers, in order, that "all", "spread" or "2,4,10-12" names among `depth` blocks."""
    remedy = f"Give --layers all, spread, or numbers and ranges from 0 to {depth - 1}, like 0,2-3."
    layers: set[int] = set()
    for word in split(spec):
        if word.lower() in ("all", "spread"):
            layers.update(range(depth) if word.lower() == "all" else spread(depth))
            continue
        match = re.fullmatch(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?", word)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < depth:
            raise InputError(f"The model has no layer {word!r}. {remedy}")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not layers:
        raise InputError(f"No layer was named. {remedy}")
    return sorted(layers)


def parse_positions(spec: Positions) -> list[str]:
    """Position names, in the order given and without repeats. "all" is left to be expanded."""
    remedy = f"Give --positions {', '.join(NAMED_POSITIONS)}, all, or a token's index, like -2."
    positions = []
    for word in split(spec):
        if re.fullmatch(r"-?[0-9]{1,9}", word):
            positions.append(str(int(word)))
        elif word.lower() in (*NAMED_POSITIONS, "all"):
            positions.append(word.lower())
        else:
            raise InputError(f"There is no position {word!r}. {remedy}")
    if not positions:
        raise InputError(f"No position was named. {remedy}")
    return list(dict.fromkeys(positions))
