"""Say where in a transcript a probe's score comes from."""

import textwrap
from typing import Any

import numpy as np
import xarray as xr

from store import TokenProbe

_CONTEXT = 24  # tokens on each side of a passage


def passage_of(probe: TokenProbe, tokens: xr.Dataset) -> slice:
    """Choose the run of one transcript's tokens that does most to raise its score."""
    scores = tokens["score"].values.astype(float)
    size = min(probe.window, len(scores))
    if probe.pool == "last":
        start = len(scores) - size
    elif probe.pool in ("max", "softmax", "attention"):  # A single token can decide these.
        peak = (tokens["attention"].values if probe.pool == "attention" else scores).argmax()
        start = int(np.clip(peak - size // 2, 0, len(scores) - size))
    else:
        start = int(np.convolve(scores, np.ones(size), "valid").argmax())
    return slice(start, start + size)


def explained(probe: TokenProbe, tokens: xr.Dataset) -> tuple[str, dict[str, Any]]:
    """Return a paragraph that quotes the passage in its context, and the same facts as data."""
    at, pieces = passage_of(probe, tokens), _pieces(tokens)
    passage = tokens.isel(token=at)
    parts = list(dict.fromkeys(passage["part"].values.tolist()))
    turns = list(dict.fromkeys(passage["turn"].values.tolist()))
    text, score = "".join(pieces[at]), float(passage["score"].mean())
    before, after = pieces[max(0, at.start - _CONTEXT) : at.start], pieces[at.stop :][:_CONTEXT]
    kind = {"last": "last", "attention": "most attended"}.get(probe.pool, "highest-scoring")
    # The quotation is indented, so that a viewer shows the model's words and does not render them.
    quoted = textwrap.indent(f"{''.join(before)}«{text}»{''.join(after)}", "    ", lambda _: True)
    paragraph = (
        f"It pools {len(pieces):,} tokens ({probe.pool}). The {kind} passage, between « and », has "
        f"a mean score of {score:.3f} ({', '.join(parts)}; turn {', '.join(map(str, turns))}):"
        f"\n\n{quoted}"
    )
    facts = {"text": text, "score": score, "parts": parts, "turns": turns}
    return paragraph, {"tokens_read": len(pieces), "passage": facts}


def _pieces(tokens: xr.Dataset) -> list[str]:
    """Return each token's text, with an ellipsis wherever tokens follow that were not read."""
    skips = np.append(np.diff(tokens["index"].values) > 1, False)
    texts = tokens["text"].values.tolist()
    return [text + " … " * bool(skip) for text, skip in zip(texts, skips, strict=True)]
