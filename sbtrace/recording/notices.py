"""Count what the user should know about how their prompts were rendered, and say it."""

import logging
from collections import Counter
from typing import Any

from sbtrace.asking.locating import Labelled
from sbtrace.asking.render import Rendered, Renderer
from sbtrace.recording.recipe import Wanted
from store import InputError
from store.axes import position_of

log = logging.getLogger("sbtrace")

_NAMED = 5  # prompts in one warning
_WARNINGS = {
    "folded": "There is no system role here, so %d system prompts now open the user's message.",
    "alike": (
        "%d prompts read the same as under another condition. A `condition` column only names "
        "a framing; to have sbtrace word it, drop that column and pass `conditions=`."
    ),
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
        self.adapted: Counter[str] = Counter()
        self.left_out: list[str] = []
        # For each item's text, the first condition and label that it came with.
        self._firsts: dict[int, tuple[str, int]] = {}

    def add(self, row: dict[str, Any], prompt: Rendered, labels: Labelled | None) -> None:
        """Take note of one prompt that will be run, and of its tokens' parts if all are known."""
        self.prompts += 1
        if labels:
            present = set(labels.parts)
            self.lacking.update(one for one in self.wanted.labelled if present.isdisjoint(one))
        own = row.get("condition", ""), row["label"]
        condition, label = self._firsts.setdefault(hash((row["item_id"], prompt.text)), own)
        if not prompt.response:
            self.counts["alike"] += bool(condition and own[0]) and condition != own[0]
        elif not self.wanted.reads_response:
            self.counts["unread"] += label != own[1]
        self.counts.update(folded=prompt.folded, special=self.render.has_special_tokens(row))
        self.dropped.update(prompt.dropped)
        self.adapted.update(prompt.adapted)

    def report(self) -> None:
        """Give the warnings, or refuse a run in which no prompt has anything to read."""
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
