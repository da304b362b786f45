"""Settle what a recipe wants recorded of each prompt."""

from dataclasses import dataclass

from sbtrace.model import Model
from sbtrace.recording.recipe import Recipe
from store import InputError, TokenProbe
from store.axes import parse_layers, parse_positions, parse_sites, position_of
from store.detectors import SavedProbe, as_detector, check_probe_for
from store.transcript import ASSISTANT_PARTS, parse_parts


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
    def of(cls, recipe: Recipe, model: Model, *, raw: bool) -> "Wanted":
        if recipe.detector is None:
            parts = () if recipe.tokens is None else parse_parts(recipe.tokens)
            layers = parse_layers(recipe.layers, model.depth)
            return cls(layers, parse_sites(recipe.sites), parse_positions(recipe.positions), parts)
        if recipe.tokens is not None:
            raise InputError("With a detector no activations are kept. Leave out `tokens`.")
        probe = as_detector(recipe.detector)
        check_probe_for(probe, model.settings | {"template": "raw" if raw else "chat"}, model.width)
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
