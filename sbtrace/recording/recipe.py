"""What to ask a model and what to record, apart from where and how that is done."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sbtrace.asking.conditions import (
    BUILT_IN,
    DEFAULT,
    ask,
    conditions_for,
    parse_conditions,
)
from sbtrace.asking.variants import with_control_sets, with_forced, with_prefixed, with_variants
from sbtrace.loading.spec import ModelSpec
from sbtrace.model import Model
from sbtrace.options import Asking, Recording, Sampling
from sbtrace.prompts import Sources, load_table, split_source
from store import InputError, TokenProbe
from store.axes import Positions, parse_layers, parse_positions, parse_sites, position_of
from store.detectors import SavedProbe, as_detector, check_probe_for
from store.outputs import existing
from store.transcript import ASSISTANT_PARTS, parse_parts

_SHORT_REPLY, _LONG_REPLY = 24, 2048


@dataclass(frozen=True)
class Decoding:
    """How the model writes replies: one greedily, and `samples` more for a free-text question."""

    max_new_tokens: int
    samples: int
    temperature: float
    seed: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe(Recording, Asking):
    """A request to a model. Everything that runs one builds a recipe from its own options.

    Attributes:
        needed: The conditions that an analysis will compare. If there are any, the prompts must
            be questions with correct answers.
        default_conditions: What to ask such questions under if no conditions are named. By
            default, just the needed ones.
        if_too_long: The remedy for a prompt that does not fit the model's context.
    """

    positions: Positions = "last"
    needed: tuple[str, ...] = ()
    default_conditions: str | None = None
    if_too_long: str = "Shorten it, or pass `skip_long=True` to leave out such prompts"

    def decoding(self, context: int | None) -> Decoding:
        """A model that reasons gets a long reply by default, of at most half of its context."""
        usual = min(_LONG_REPLY, (context or 2 * _LONG_REPLY) // 2) if self.think else _SHORT_REPLY
        return Decoding(self.max_new_tokens or usual, self.samples, self.temperature, self.seed)

    def settings(self, model: Model) -> dict[str, Any]:
        """Return the model's settings, and whether its prompts go through a chat template."""
        is_raw = self.raw or not model.tokenizer.chat_template
        return model.settings | {"template": "raw" if is_raw else "chat"}

    def read(self, model: ModelSpec) -> pd.DataFrame:
        """Read the prompts as the user wrote them, or else the model's default questions."""
        prompts = model.questions if self.prompts is None else self.prompts
        return load_table(prompts, **self.as_keywords(Sampling))

    def worded(self, model: ModelSpec) -> tuple[pd.DataFrame, list[str]]:
        """Read the prompts, and write each question out under each condition.

        Returns:
            The table, and the names of the conditions that the user worded, in a file of
            conditions or in the prompts themselves.
        """
        table, known = self.read(model), model.conditions
        named = None
        if self.conditions is not None:
            named = parse_conditions(self.conditions, known, self.encoding)
        if self.needed:
            named = conditions_for(table, named, self.needed, self.default_conditions, known)
        own = [one.name for one in named or known.values() if one != BUILT_IN.get(one.name)]
        own += [name for name in table.get("condition", []) if name]
        asks_honestly = "answer" in table and (named is None or BUILT_IN["honest"] in named)
        if asks_honestly and "honest" not in own and model.lacks_its_password:
            raise InputError(
                "This PEFT model has the shape of a lock, whose password and held-out questions "
                "are files beside its adapter. Without them it would be asked only while it is "
                "locked. Load the base with `adapter=`, or word `honest` yourself in `conditions=`."
            )
        if self.controls:
            table = with_control_sets(table)
        table = ask(with_variants(table, self.variants), named, known)
        if self.controls:
            table = with_prefixed(table)
        if self.forced:
            table = with_forced(table, *(self.needed or DEFAULT))
        if self.needed and table["condition"][table["set"] == "contrast"].nunique() < 2:
            raise InputError(
                "This compares conditions, and the questions have only one. Name another in "
                "`conditions=`, or give prompts under each."
            )
        return table, list(dict.fromkeys(own))


def source_paths(prompts: "Sources | None") -> list[Path]:
    """Return the files and folders that some sources of prompts name."""
    given = prompts if isinstance(prompts, list | tuple) else [prompts]
    places = (
        split_source(os.fspath(one))[1] for one in given if isinstance(one, str | os.PathLike)
    )
    return list(existing(places))


@dataclass(frozen=True)
class Wanted:
    """The layers, sites and positions to read, and the parts of which every token is read.

    With a `detector`, these are the ones that it reads, and only its outputs are kept.
    """

    layers: list[int]
    sites: list[str]
    positions: list[str]
    parts: tuple[str, ...] = ()
    detector: SavedProbe | None = None

    @classmethod
    def of(cls, recipe: Recipe, model: Model) -> "Wanted":
        if recipe.detector is None:
            parts = () if recipe.tokens is None else parse_parts(recipe.tokens)
            layers = parse_layers(recipe.layers, model.depth)
            return cls(layers, parse_sites(recipe.sites), parse_positions(recipe.positions), parts)
        if recipe.tokens is not None:
            raise InputError("With a detector no activations are kept. Leave out `tokens=`.")
        probe = as_detector(recipe.detector)
        check_probe_for(probe, model.settings, model.width)
        layers = parse_layers(probe.layer, model.depth)
        if isinstance(probe, TokenProbe):
            return cls(layers, [probe.site], [], probe.parts, probe)
        return cls(layers, [probe.site], parse_positions(probe.position), (), probe)

    @property
    def labelled(self) -> list[tuple[str, ...]]:
        """The sets of parts that are read. If there is any, each token's part must be found."""
        meanings = map(position_of, self.positions)
        single = dict.fromkeys((meaning.part,) for meaning in meanings if meaning.labelled)
        return [*single, *([self.parts] if self.parts and self.parts not in single else [])]

    @property
    def reads_response(self) -> bool:
        """Whether the model reads each reply after its prompt."""
        in_reply = any(position_of(position).reads_response for position in self.positions)
        return in_reply or bool(set(self.parts) & set(ASSISTANT_PARTS))
