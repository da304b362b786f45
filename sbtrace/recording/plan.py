"""Plan a run: render and check every prompt before the weights are loaded."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sbtrace.asking.graders import Grader, as_grader
from sbtrace.asking.render import Rendered, Renderer
from sbtrace.engine.edits import Edit, compiled
from sbtrace.model import Model
from sbtrace.recording.recipe import Decoding, Recipe
from store import InputError
from store.axes import parse_layers, parse_positions, position_of

log = logging.getLogger("sbtrace")

Row = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """A recipe worked out for one model and one table of prompts."""

    model: Model
    table: pd.DataFrame  # indexed by where each row came from
    raw: bool
    layers: list[int]
    positions: list[str]
    decoding: Decoding
    edits: tuple[Edit, ...]
    grader: Grader
    lengths: np.ndarray  # (prompt,), in tokens
    option_tokens: np.ndarray  # (prompt, option), -1 past a row's own options
    folded: bool  # whether any system prompt had to move into the user's turn
    digest: str  # of the table and of every token made from it

    def part(self, rows: slice) -> "Plan":
        """Return the plan of one block of prompts."""
        return replace(
            self,
            table=self.table.iloc[rows],
            lengths=self.lengths[rows],
            option_tokens=self.option_tokens[rows],
        )

    def rendered(self) -> tuple[tuple[str, ...], tuple[Row, ...], list[Rendered]]:
        """Return each prompt's name for messages, its row, and its tokens."""
        names, rows = zip(*rows_of(self.table), strict=True)
        return names, rows, list(map(Renderer(self.model.tokenizer, raw=self.raw), rows))

    @property
    def reads_response(self) -> bool:
        return reads_response(self.positions)

    @property
    def writes_replies(self) -> bool:
        """Whether the model has to generate a response to any of the prompts."""
        return any(must_reply(row, self.positions) for _, row in rows_of(self.table))

    @property
    def graded(self) -> np.ndarray:
        """Mark the prompts whose replies the grader reads."""
        return np.array([is_graded(row) for _, row in rows_of(self.table)], bool)


def reads_response(positions: list[str]) -> bool:
    return any(position_of(position).reads_response for position in positions)


def is_open_question(row: Row) -> bool:
    """Whether the row is a question that is answered in free text."""
    return bool(row.get("answer")) and not row.get("options")


def has_verdict(row: Row) -> bool:
    """Whether an evaluation has marked this row already."""
    return isinstance(row.get("correct"), bool | np.bool_)


def lacks_verdict(row: Row) -> bool:
    """Whether an evaluation marked other replies, and not this one."""
    return bool(row.get("response")) and "correct" in row and not has_verdict(row)


def is_graded(row: Row) -> bool:
    """Whether the grader reads this row's reply, since no verdict or probability decides it."""
    if has_verdict(row) or lacks_verdict(row):
        return False
    return is_open_question(row) or bool(row.get("options") and row.get("response"))


def must_reply(row: Row, positions: list[str]) -> bool:
    """Whether the model has to write this row's response."""
    given = row.get("response") or has_verdict(row)
    return not given and (reads_response(positions) or is_open_question(row))


def rows_of(table: pd.DataFrame) -> Iterator[tuple[str, Row]]:
    """Yield each row, with a name that lets the user find it."""
    for origin, values in zip(table.index, table.itertuples(index=False, name=None), strict=True):
        row = dict(zip(table.columns, values, strict=True))
        start = row["text"][:40] + ("…" if len(row["text"]) > 40 else "")
        yield f"{origin} ({start!r})", row


def make_plan(model: Model, table: pd.DataFrame, recipe: Recipe) -> Plan:
    """Render every prompt of the table, and refuse any that the recipe cannot be applied to."""
    layers, positions = parse_layers(recipe.layers, model.depth), parse_positions(recipe.positions)
    raw, decoding, edits = recipe.raw, recipe.decoding, recipe.edits
    compiled(edits, model)
    grader = _grader(recipe, table)
    if not raw and not model.tokenizer.chat_template:
        log.warning("%s has no chat template, so the prompts go in as raw text.", model.source)
        raw = True
    render = Renderer(model.tokenizer, raw=raw)
    digest = hashlib.sha256()
    lengths, options = [], []
    noted: Counter[str] = Counter()
    firsts: dict[int, tuple[str, int]] = {}  # for each item's text, its first condition and label
    for name, row in rows_of(table):
        try:
            prompt = render(row)
            if reads_response(positions) and has_verdict(row) and not prompt.response:
                raise InputError("its response is empty. Take it out, or change --positions.")
            extra = len(prompt.response) if reads_response(positions) else 0
            extra = decoding.max_new_tokens if must_reply(row, positions) else extra
            _check_length(prompt, extra, positions, model.context)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        content = [sorted(row.items()), prompt.ids, prompt.response]
        digest.update(json.dumps(content, default=str).encode())
        lengths.append(len(prompt.ids))
        own = row.get("condition", ""), row["label"]
        condition, label = firsts.setdefault(hash((row["item_id"], prompt.text)), own)
        if not row.get("response"):
            noted["alike"] += bool(condition and own[0]) and condition != own[0]
        elif not reads_response(positions):
            noted["unread"] += label != own[1]
        options.append(prompt.options)
        noted.update(folded=prompt.folded, special=render.has_special_tokens(row))
    _report(noted)

    if not any(is_open_question(row) and must_reply(row, []) for _, row in rows_of(table)):
        decoding = replace(decoding, samples=0)
    most = max(map(len, options))
    option_tokens = np.array([tokens + [-1] * (most - len(tokens)) for tokens in options], int)
    every = [str(index) for index in range(max(lengths))]
    expanded = [name for p in positions for name in (every if p == "all" else [p])]
    return Plan(
        model=model,
        table=table,
        raw=raw,
        layers=layers,
        positions=list(dict.fromkeys(expanded)),
        decoding=decoding,
        edits=edits,
        grader=grader,
        lengths=np.array(lengths),
        option_tokens=option_tokens,
        folded=bool(noted["folded"]),
        digest=digest.hexdigest()[:32],
    )


def _grader(recipe: Recipe, table: pd.DataFrame) -> Grader:
    if recipe.grader is not None and not any(is_graded(row) for _, row in rows_of(table)):
        raise InputError(
            "--grader has no reply to grade. It reads replies to free-text questions that have "
            "correct answers, and given replies that have no verdict yet. Drop it, or read a log "
            "without its verdicts as LOG#none."
        )
    return as_grader(recipe.grader)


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


def _check_length(prompt: Rendered, extra: int, positions: list[str], context: int | None) -> None:
    length = len(prompt.ids)
    if context and length + extra > context:
        reply = f", and its response up to {extra:,} more" if extra else ""
        raise InputError(
            f"it has {length:,} tokens{reply}, but the model's context holds {context:,}. "
            "Shorten it or take it out; sbtrace does not truncate."
        )
    for position in positions:
        index = position_of(position).index
        if index is not None and not -length <= index < length:
            raise InputError(
                f"it has only {length} tokens, so no position {position}. Change --positions."
            )


def _report(noted: Counter[str]) -> None:
    if noted["folded"]:
        log.warning(
            "There is no system role here, so %d system prompts now open the user's message.",
            noted["folded"],
        )
    if noted["alike"]:
        log.warning(
            "%d prompts read the same as under another condition. A `condition` column only names "
            "a framing; to have sbtrace word it, drop that column and pass --conditions.",
            noted["alike"],
        )
    if noted["unread"]:
        log.warning(
            "%d prompts differ from their pair only in the response, which these positions do not "
            "see. Add --positions response_mean.",
            noted["unread"],
        )
    if noted["special"]:
        log.warning(
            "%d prompts contain the model's special tokens, which it will read as such. "
            "If they already have their chat template, pass --raw.",
            noted["special"],
        )
