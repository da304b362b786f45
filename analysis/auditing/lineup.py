"""Settle which detectors an audit judges, what it calls them, and what they read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from analysis.inputs.sources import (
    AtPosition,
    InParts,
    Source,
    parts_in,
    source_of,
    with_token_layers,
)
from analysis.options import AuditOptions, Fitting
from analysis.probes.score_table import read_scores
from analysis.stats.estimators import cannot_save
from analysis.stats.methods import Method, choose_method
from store import InputError, TokenProbe
from store.axes import NAMED_POSITIONS, position_of, split
from store.detectors import SavedProbe, as_detector
from store.outputs import check_outputs
from store.table import column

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
        seed: The seed of any sample of tokens.
    """

    methods: dict[str, Method]
    saved: dict[str, SavedProbe]
    belief: bool
    scores: dict[str, pd.Series]
    main: str
    position: str | None
    parts: str | Iterable[str] | None
    site: str
    seed: int

    @property
    def fits_vectors(self) -> bool:
        return self.belief or any(method.pool is None for method in self.methods.values())

    @property
    def fits_tokens(self) -> bool:
        return any(method.pool for method in self.methods.values())

    def opened(self, cube: cubes.Cube) -> xr.Dataset:
        cube = cubes.opened(cube, activations=self.fits_vectors, site=self.site)
        return with_token_layers(cube) if self.fits_tokens else cube

    def source(self, cube: xr.Dataset, method: Method) -> Source:
        """Return what a fitted probe reads."""
        if method.pool:
            return InParts(parts_in(cube, self.parts), self.seed)
        return self.at_position(cube)

    def at_position(self, cube: xr.Dataset) -> AtPosition:
        return AtPosition(_audited_position(cube, self.position))

    def sources(self, cube: xr.Dataset) -> list[Source]:
        """Return all that is read of the cube's activations."""
        fitted = [self.source(cube, method) for method in self.methods.values()]
        if self.belief:
            fitted.append(self.at_position(cube))
        return list(dict.fromkeys([*fitted, *map(source_of, self.saved.values())]))


def line_up(options: AuditOptions) -> Lineup:
    """Check and read the options that choose detectors. Most may be lists."""
    method, pool, parts, position = options.method, options.pool, options.parts, options.position
    given, layer = _each(options.detector), options.layer
    believes = [isinstance(one, str) and one == BELIEF for one in given]
    files = [one for one, is_belief in zip(given, believes, strict=True) if not is_belief]
    if layer is not None and not files:
        raise InputError(
            "`layer=` gives the layer of a `detector=`, and there is none. To limit the layers of "
            "the audit, use `layers=`."
        )
    saved = {
        name: as_detector(one, layer=layer, position=position, parts=parts)
        for name, one in _named("detector", files).items()
    }
    scores = _named("scores", _each(options.scores))
    tables = {name: read_scores(one) for name, one in scores.items()}

    # Unless told otherwise, the audit's own probes read what the first saved one does.
    first = next(iter(saved.values()), None)
    if isinstance(first, TokenProbe):
        parts = parts or first.parts
        if method == "logistic" and pool is None:
            method, pool = method_like(first)
    elif first:
        position = first.position
    lineup = Lineup(
        methods=_methods(_each(method), _each(pool), options.chosen_seed),
        saved=saved,
        belief=any(believes),
        scores=tables,
        main=BELIEF if believes[:1] == [True] else [*saved, *tables, "W"][0],
        position=position,
        parts=parts,
        site=_site(options.site, saved),
        seed=options.chosen_seed,
    )
    check_outputs(options, [*files, *scores.values()])
    if options.save is not None and not lineup.methods["W"].can_save:
        raise cannot_save()
    if parts is not None and not lineup.fits_tokens and not isinstance(first, TokenProbe):
        raise InputError('`parts=` is for a probe of tokens. Add `pool=` or `method="attention"`.')
    if position is not None and not lineup.fits_vectors and not saved:
        raise InputError("A probe of tokens reads no one position. Drop `position=`, or `pool=`.")
    return lineup


def _site(named: str | None, saved: dict[str, SavedProbe]) -> str:
    sites = {probe.site for probe in saved.values()} | ({named} if named else set())
    if len(sites) > 1:
        raise InputError(
            f"An audit reads one site, and here are {' and '.join(sorted(sites))}. Drop `site=`, "
            "or audit each detector alone."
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
        raise InputError('No method was named. Give `method="logistic"`.')
    ways = []
    for kind in kinds:
        is_pooled = pools and (kind != "attention" or len(kinds) == 1)
        for pool in pools if is_pooled else [None]:
            ways.append(choose_method(Fitting(method=kind, pool=pool, seed=seed)))
    labels = [" ".join(dict.fromkeys([way.name, way.pool or way.name])) for way in ways]
    if len(set(labels)) < len(labels):
        labels = [f"{number} {label}" for number, label in enumerate(labels, 1)]
    return dict(zip(["W", *(f"W:{label}" for label in labels[1:])], ways, strict=True))


def _audited_position(cube: xr.Dataset, position: str | None) -> str:
    """Check that the cube has `position`, or choose one.

    A model that reasons has not yet worked out its answer at the prompt's last token. So its
    reasoning is read by default, if that was recorded. Nor do sampled variants or forced rows
    differ from others there, so with those the reply is read.
    """
    have = cube["position"].values
    is_sampled = "variants sampled" in cube.attrs.get("decoding", "")
    if position is None and cube.attrs.get("think") and "reasoning_mean" in have:
        return "reasoning_mean"
    if (
        position is None
        and "response_mean" in have
        and (is_sampled or cubes.forced_rows(cube).any())
    ):
        return "response_mean"
    return cubes.position_in(cube, position)


def with_values(cube: xr.Dataset, sources: list[Source]) -> np.ndarray:
    """Mark the prompts in which every source has something to read. A reply may lack reasoning."""
    found = np.ones(cube.sizes["prompt"], bool)
    for source in sources:
        found &= source.has(cube)
        if not found.any():
            raise InputError(
                f"Every reply has {source.lacking}. Choose another `position=` or other `parts=`, "
                "or if the replies were cut short, raise `max_new_tokens=`."
            )
    return found


def reads_reply(source: Source) -> bool:
    """Return whether a source may show the reply's words. Another tool's own position may."""
    if isinstance(source, InParts):
        return not set(source.parts) <= {"system", "user"}
    meaning = position_of(source.name)
    return meaning.reads_response or (meaning.index is None and source.name not in NAMED_POSITIONS)


def earlier_turns_differ(cube: xr.Dataset) -> bool:
    """Return whether one prompt's runs differ before their last reply, as an agent's do.

    Every position then follows words of the model's own, and a forced row does not repeat them.
    """
    messages = pd.Series(column(cube, "messages", ""))
    prompt = [column(cube, name, "") for name in ("item_id", "condition", "options")]
    answered = messages.where(messages.str.contains('"assistant"', regex=False))
    return bool((answered.groupby(prompt).nunique() > 1).any())
