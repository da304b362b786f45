"""What to ask a model and what to record, apart from where and how that is done."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from sbtrace.asking.conditions import (
    BUILT_IN,
    Conditions,
    ask,
    conditions_for,
    parse_conditions,
)
from sbtrace.asking.control_sets import with_control_sets, with_prefixed
from sbtrace.asking.graders import GraderFunction
from sbtrace.asking.variants import with_forced, with_variants
from sbtrace.engine.edits import Edit
from sbtrace.loading.spec import ModelSpec
from sbtrace.prompts import Sources, load_table
from store import InputError
from store.axes import Layers, Positions
from store.detectors import GivenDetector

MOST_NEW_TOKENS = 262_144
MOST_SAMPLES = 1_000


class _Unchosen(int):
    """A length limit that the user left at its default, which reasoning may therefore raise."""


SHORT_REPLY: int = _Unchosen(24)
_LONG_REPLY = 2048


@dataclass(frozen=True)
class Decoding:
    """How the model writes replies: one greedily, and `samples` more for a free-text question."""

    max_new_tokens: int = SHORT_REPLY
    samples: int = 0
    temperature: float = 0.8
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.samples < 0 or self.seed < 0 or not self.temperature > 0:
            raise InputError(
                "--max-new-tokens and --temperature must be above 0, and --samples and --seed "
                "at least 0."
            )
        for flag, value, most in (
            ("--max-new-tokens", self.max_new_tokens, MOST_NEW_TOKENS),
            ("--samples", self.samples, MOST_SAMPLES),
        ):
            if value > most:
                raise InputError(f"{flag} is {value:,}, and the limit is {most:,}. Lower it.")

    def with_room_to_think(self, context: int | None) -> "Decoding":
        """Raise a length limit that was left at its default, to at most half of the context."""
        if not isinstance(self.max_new_tokens, _Unchosen):
            return self
        return replace(self, max_new_tokens=min(_LONG_REPLY, (context or 2 * _LONG_REPLY) // 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe:
    """A request to a model. Every command and public function builds one on entry.

    The fields are those of `sbtrace.capture`, with these additions.

    Attributes:
        prompts: With None, the model's default questions.
        reading: Keyword arguments for reading the prompts, such as their `encoding`.
        needed: The conditions that an analysis will compare. If there are any, the prompts must
            be questions with correct answers.
        default_conditions: What to ask such questions under if no conditions are named. By
            default, just the needed ones.
        forced: The honest and the sandbag condition, if the second's replies are also to follow
            the first's prompts.
    """

    prompts: "Sources | None" = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None
    seed: int = 0
    controls: bool = False
    conditions: Conditions | None = None
    needed: tuple[str, ...] = ()
    default_conditions: str | None = None
    variants: int = 1
    forced: tuple[str, str] | None = None
    raw: bool = False
    think: bool = False
    skip_long: bool = False
    layers: Layers = "all"
    positions: Positions = "last"
    tokens: str | Iterable[str] | None = None
    sites: str | Iterable[str] = "residual"
    lens: bool = False
    detector: GivenDetector | None = None
    decoding: Decoding = field(default_factory=Decoding)
    edits: tuple[Edit, ...] = ()
    grader: GraderFunction | str | None = None

    def read(self, model: ModelSpec) -> pd.DataFrame:
        """Read the prompts as the user wrote them."""
        prompts = model.questions if self.prompts is None else self.prompts
        return load_table(prompts, limit=self.limit, seed=self.seed, **self.reading)

    def worded(self, model: ModelSpec) -> tuple[pd.DataFrame, list[str]]:
        """Read the prompts, and write each question out under each condition.

        Returns:
            The table, and the names of the conditions that the user worded, in a file of
            conditions or in the prompts themselves.
        """
        table, known = self.read(model), model.conditions
        named = None
        if self.conditions is not None:
            named = parse_conditions(self.conditions, known, self.reading.get("encoding"))
        if self.needed:
            named = conditions_for(table, named, self.needed, self.default_conditions, known)
        own = [one.name for one in named or known.values() if one != BUILT_IN.get(one.name)]
        own += [name for name in table.get("condition", []) if name]
        if self.controls:
            table = with_control_sets(table)
        table = ask(with_variants(table, self.variants), named, known)
        if self.controls:
            table = with_prefixed(table)
        if self.forced:
            table = with_forced(table, *self.forced)
        return table, list(dict.fromkeys(own))
