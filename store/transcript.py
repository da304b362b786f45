"""Names the parts of a transcript that a token can belong to."""

from collections.abc import Iterable

from store.errors import InputError

PARTS = ("template", "system", "user", "reasoning", "answer", "tool_call", "tool_result")
ASSISTANT_PARTS = ("reasoning", "answer", "tool_call")
_GROUPS = {"assistant": ASSISTANT_PARTS, "all": PARTS}


def parse_parts(spec: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the parts that `spec` names, each once and in the order of `PARTS`.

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
