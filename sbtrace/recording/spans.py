"""Find the tokens that each position reads."""

from sbtrace.asking.render import Rendered
from store.axes import position_of


def span(position: str, prompt: Rendered, response: int) -> range:
    """Return the tokens that a position averages, in a prompt followed by `response` more."""
    length, meaning = len(prompt.ids), position_of(position)
    parts = {
        "prompt": range(length),
        "user": prompt.own,
        "response": range(length, length + response),
    }
    tokens = parts[meaning.part]
    return tokens if meaning.index is None else tokens[meaning.index :][:1]
