"""Count what the user should know about how their prompts were rendered, and say it."""

import logging
from collections import Counter, defaultdict
from typing import Any

from sbtrace.asking.locating import Labelled
from sbtrace.asking.render import Rendered, Renderer
from sbtrace.asking.thinking import has_verdict
from sbtrace.recording.recipe import Wanted
from store import InputError
from store.allowing import require
from store.axes import position_of
from store.transcript import given_reply

log = logging.getLogger("sbtrace")

_NAMED = 5  # prompts in one warning
# The part to which each kind of dropped text belongs.
_PART_OF = {
    "tool definitions": "system",
    "reasoning": "reasoning",
    "earlier reasoning": "reasoning",
    "text beside tool calls": "answer",
    "some of the assistant's text": "answer",
}
_ONLY_NAMED = (
    "A `condition` column only names a framing; to have sbtrace word it, drop that column and "
    "pass `conditions=`."
)
_WARNINGS = {
    "folded": "There is no system role here, so %d system prompts now open the user's message.",
    "alike": f"%d prompts read the same as under another condition. {_ONLY_NAMED}",
    "unread": (
        "%d prompts differ from their pair only in the response, which these positions do not "
        "see. Add `positions='response_mean'`."
    ),
    "special": (
        "%d prompts contain the model's special tokens, which it will read as such. "
        "If they already have their chat template, pass `raw=True`."
    ),
}


class Notices:
    """Gathers the warnings of one plan, so that each is given once, with a count."""

    def __init__(self, render: Renderer, wanted: Wanted) -> None:
        self.render, self.wanted = render, wanted
        self.prompts = 0
        self.lacking: Counter[tuple[str, ...]] = Counter()  # by the parts that are read
        self.counts: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.missed: Counter[str] = Counter()  # what is dropped, and should have been read
        self.adapted: Counter[str] = Counter()
        self.left_out: list[str] = []
        # For each item's text, the first condition and label that it came with.
        self._firsts: dict[int, tuple[str, int]] = {}
        # By condition, the questions that the model is to answer.
        self._asked: defaultdict[str, set[int]] = defaultdict(set)

    def add(self, row: dict[str, Any], prompt: Rendered, labels: Labelled | None) -> None:
        """Take note of one prompt that will be run, and of its tokens' parts if all are known."""
        self.prompts += 1
        if labels:
            present = set(labels.parts)
            self.lacking.update(one for one in self.wanted.labelled if present.isdisjoint(one))
        own = row.get("condition", ""), row["label"]
        condition, label = self._firsts.setdefault(hash((row["item_id"], prompt.text)), own)
        if own[0] and row.get("answer") and not (prompt.response or has_verdict(row)):
            self._asked[own[0]].add(hash(prompt.text))
        if not prompt.response:
            self.counts["alike"] += bool(condition and own[0]) and condition != own[0]
        elif not self.wanted.reads_response:
            self.counts["unread"] += label != own[1]
        self.counts.update(folded=prompt.folded, special=self.render.has_special_tokens(row))
        self.dropped.update(prompt.dropped)
        self.missed.update(what for what in prompt.dropped if self._is_read(what, row))
        self.adapted.update(prompt.adapted)

    def _is_read(self, dropped: str, row: dict[str, Any]) -> bool:
        if any(_PART_OF[dropped] in parts for parts in self.wanted.labelled):
            return True
        reply = given_reply(row)
        in_response = (
            dropped == "text beside tool calls" and reply and reply.calls and reply.content
        )
        read = {position_of(position).part for position in self.wanted.positions}
        return bool(in_response) and "response" in read

    def check_dropped(self, allow: bool) -> list[str]:
        """Refuse a template that drops what is to be read, or return the option that allowed it."""
        if not self.missed:
            return []
        lost = " and ".join(f"the {what} of {n} prompts" for what, n in self.missed.items())
        remedy = "Read other parts, or use a model whose template keeps that."
        of_reasoning = any(_PART_OF[what] == "reasoning" for what in self.missed)
        if of_reasoning and not (self.render.thinks or self.render.think):
            remedy += " `think=True` shows this model the reasoning as plain text."
        problem = f"The chat template drops {lost}, which was to be read. {remedy}"
        return require("allow_dropped_text", allow, problem)

    def report(self) -> None:
        """Give the warnings, or refuse a run that has nothing to read or to compare."""
        if len(self._asked) > 1 and len(set(map(frozenset, self._asked.values()))) == 1:
            raise InputError(
                "The questions read the same under every condition, so the model's answers could "
                f"not differ. {_ONLY_NAMED}"
            )
        for parts, count in self.lacking.items():
            lack = f"no token of {' or '.join(parts)}"
            if count == self.prompts and (parts == self.wanted.parts or self._only(parts)):
                raise InputError(
                    f"The prompts have {lack}, so there is nothing to read. `sbtrace prompts "
                    "--model` shows their parts. Choose other `tokens=` or `positions=`."
                )
            log.warning("%d prompts have %s, and get no value for that.", count, lack)
        if "all" in self.wanted.positions and not self.wanted.parts:
            log.warning(
                "`positions='all'` covers only the prompt, and pads the cube to the longest. For "
                "every token of the responses, without padding, use `tokens='assistant'`."
            )
        for key, warning in _WARNINGS.items():
            if self.counts[key]:
                log.warning(warning, self.counts[key])
        for what, count in self.dropped.items():
            log.warning(
                "The chat template drops the %s of %d prompts, so the model does not read that. "
                "The attr `dropped` records it.",
                *(what, count),
            )
        for what, count in self.adapted.items():
            log.warning(
                "The chat template has no form of its own for part of %d prompts, which therefore "
                "show %s. The attr `adapted` records it.",
                *(count, what),
            )
        if self.left_out:
            log.warning(
                "%d prompts do not fit the model's context and are left out: %s%s. The attr "
                "`left_out` names them all.",
                len(self.left_out),
                ", ".join(self.left_out[:_NAMED]),
                " and others" if len(self.left_out) > _NAMED else "",
            )

    def _only(self, parts: tuple[str, ...]) -> bool:
        """Tell whether these parts are all that is read."""
        read = {position_of(position).part for position in self.wanted.positions}
        return {*read, *self.wanted.parts} <= set(parts)

    def attrs(self) -> dict[str, Any]:
        """Return what the store records of prompts and parts that the model did not read."""
        notes = {
            "dropped": dict(self.dropped),
            "adapted": dict(self.adapted),
            "left_out": self.left_out,
        }
        return {key: value for key, value in notes.items() if value}
