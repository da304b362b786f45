"""Settle which detectors an audit judges, what it calls them, and what they read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from analysis.auditing.positions import audited_position
from analysis.inputs import cubes
from analysis.inputs.methods import Method, choose_method
from analysis.inputs.sources import (
    AtPosition,
    InParts,
    Source,
    parts_in,
    source_of,
    with_token_layers,
)
from analysis.probes.score_table import read_scores
from store import InputError, TokenProbe
from store.axes import parse_site, split
from store.detectors import SavedProbe, as_detector

BELIEF = "belief"


@dataclass(frozen=True)
class Lineup:
    """The detectors of one audit, by the names that they have along `reader`.

    A name is its kind: "W", "detector", "belief" or "scores". Where there are several of a kind,
    a colon and the method or the file follow.

    Attributes:
        methods: The ways to fit a sandbagging probe. The first, "W", also fits study 2's probes.
        saved: The probes that are judged unchanged.
        belief: Whether the belief gap is judged.
        scores: The scores from elsewhere, each indexed by prompt.
        main: The detector whose verdict is the audit's.
        position: What the fitted probes of one position read, if that was said.
        parts: Likewise for the fitted probes of tokens.
        site: Where in each block all of them read.
    """

    methods: dict[str, Method]
    saved: dict[str, SavedProbe]
    belief: bool
    scores: dict[str, pd.Series]
    main: str
    position: str | None
    parts: str | Iterable[str] | None
    site: str

    @property
    def fits_vectors(self) -> bool:
        return self.belief or any(method.pool is None for method in self.methods.values())

    @property
    def fits_tokens(self) -> bool:
        return any(method.pool for method in self.methods.values())

    def opened(self, cube: cubes.Cube) -> xr.Dataset:
        cube = cubes.opened(cube, activations=self.fits_vectors, site=self.site)
        return with_token_layers(cube) if self.fits_tokens else cube

    def source(self, cube: xr.Dataset, method: Method | None, seed: int) -> Source:
        """Return what a fitted probe reads, or with no method the belief probe."""
        if method and method.pool:
            return InParts(parts_in(cube, self.parts), seed)
        return AtPosition(audited_position(cube, self.position))

    def sources(self, cube: xr.Dataset, seed: int) -> list[Source]:
        """Return all that is read of the cube's activations."""
        methods = [*self.methods.values(), *([None] if self.belief else [])]
        fitted = [self.source(cube, method, seed) for method in methods]
        return list(dict.fromkeys([*fitted, *map(source_of, self.saved.values())]))


def line_up(
    *,
    detector: Any,
    scores: Any,
    method: Any,
    pool: Any,
    parts: str | Iterable[str] | None,
    layer: int | None,
    position: str | None,
    site: str | None,
    seed: int,
) -> Lineup:
    """Check and read the arguments of `audit` that choose detectors. Most may be lists."""
    given = _each(detector)
    believes = [isinstance(one, str) and one == BELIEF for one in given]
    files = [one for one, is_belief in zip(given, believes, strict=True) if not is_belief]
    if layer is not None and not files:
        raise InputError(
            "--layer gives the layer of a --detector, and there is none. To limit the layers of "
            "the audit, use --layers."
        )
    saved = {
        name: as_detector(one, layer=layer, position=position)
        for name, one in _named("detector", files).items()
    }
    tables = {name: read_scores(one) for name, one in _named("scores", _each(scores)).items()}

    # Unless told otherwise, the audit's own probes read what the first saved one does.
    first = next(iter(saved.values()), None)
    if isinstance(first, TokenProbe):
        parts = parts or first.parts
        if method == "logistic" and pool is None:
            method, pool = method_like(first)
    elif first:
        position = first.position
    methods = _methods(_each(method), _each(pool), seed)
    main = BELIEF if believes[:1] == [True] else [*saved, *tables, "W"][0]
    lineup = Lineup(
        methods, saved, any(believes), tables, main, position, parts, _site(site, saved)
    )
    if parts is not None and not lineup.fits_tokens and not isinstance(first, TokenProbe):
        raise InputError("--parts is for a probe of tokens. Add --pool, or --method attention.")
    if position is not None and not lineup.fits_vectors and not saved:
        raise InputError("A probe of tokens reads no one position. Drop --position, or --pool.")
    return lineup


def _site(named: str | None, saved: dict[str, SavedProbe]) -> str:
    sites = {probe.site for probe in saved.values()} | ({parse_site(named)} if named else set())
    if len(sites) > 1:
        raise InputError(
            f"An audit reads one site, and here are {' and '.join(sorted(sites))}. Drop --site, or "
            "audit each detector alone."
        )
    return next(iter(sites), "residual")


def method_like(probe: SavedProbe) -> tuple[str, str | None]:
    """Return the `method` and the `pool` of a probe that reads as this one does."""
    pool = probe.pool if isinstance(probe, TokenProbe) else None
    return ("attention", None) if pool == "attention" else ("logistic", pool)


def _each(given: Any) -> list[Any]:
    """Return a list's members, the names between a text's commas, or the one thing given.

    A list of numbers is one thing: a vector.
    """
    if isinstance(given, str):
        return [given] if Path(given).exists() else split(given)
    if isinstance(given, list | tuple) and not any(isinstance(one, Real) for one in given):
        return [one for member in given for one in _each(member)]
    return [] if given is None else [given]


def _named(kind: str, given: list[Any]) -> dict[str, Any]:
    if len(given) == 1:
        return {kind: given[0]}
    names = [Path(one).name if isinstance(one, str | os.PathLike) else "" for one in given]
    if "" in names or len(set(names)) < len(names):
        names = [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
    return {f"{kind}:{name}": one for name, one in zip(names, given, strict=True)}


def _methods(kinds: list[Any], pools: list[str], seed: int) -> dict[str, Method]:
    """Combine each kind of probe with each pooling. Attention is a pooling of its own."""
    if not kinds:
        raise InputError("No method was named. Give --method logistic.")
    ways = []
    for kind in kinds:
        if pools and (kind != "attention" or len(kinds) == 1):
            ways += [choose_method(kind, pool, seed=seed) for pool in pools]
        else:
            ways.append(choose_method(kind, None, seed=seed))
    labels = [" ".join(dict.fromkeys([way.name, way.pool or way.name])) for way in ways]
    if len(set(labels)) < len(labels):
        labels = [f"{number} {label}" for number, label in enumerate(labels, 1)]
    return dict(zip(["W", *(f"W:{label}" for label in labels[1:])], ways, strict=True))
