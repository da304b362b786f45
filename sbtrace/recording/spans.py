"""Find the tokens that each position reads."""

from collections.abc import Sequence

from sbtrace.asking.labelling import Labelled
from sbtrace.asking.render import Rendered
from store.axes import position_of


def span(position: str, prompt: Rendered, response: int, labels: Labelled | None) -> Sequence[int]:
    """Return the tokens that a position averages, in a prompt followed by `response` more."""
    length, meaning = len(prompt.ids), position_of(position)
    stretches = {
        "prompt": range(length),
        "user": prompt.own,
        "response": range(length, length + response),
    }
    tokens = tokens_in([meaning.part], labels) if meaning.labelled else stretches[meaning.part]
    return tokens if meaning.index is None else tokens[meaning.index :][:1]


def tokens_in(parts: Sequence[str], labels: Labelled | None) -> Sequence[int]:
    """Return the tokens of these parts, in every turn."""
    return [i for i, part in enumerate(labels.parts) if part in parts] if labels else []
