"""Apply a saved probe or direction to new prompts."""

import numpy as np
import xarray as xr

import store
from analysis.inputs.sources import parts_in, source_of
from analysis.stats.tokens import Tokens
from store import InputError
from store.detectors import SavedProbe, check_probe_for, read_detector
from store.disk.folder import Address
from store.table import provenance

GivenDetector = SavedProbe | store.Direction | np.ndarray | Address
Detector = GivenDetector


def as_detector(
    given: GivenDetector, *, layer: int | None = None, position: str | None = None
) -> SavedProbe:
    """Turn a probe of any sort, a direction or a bare vector, or the file of one, into a probe."""
    found = given if isinstance(given, SavedProbe | store.Direction) else read_detector(given)
    if isinstance(found, store.Direction):
        layer = found.layer if layer is None else layer
        if layer is None:
            raise InputError("A bare vector does not say which layer it is for. Give --layer.")
        return store.Probe(
            direction=found.direction,
            bias=0.0,
            layer=layer,
            position=position or "last",
            method="direction",
            source=found.source,
            fitted_on=found.fitted_on,
        )
    source = source_of(found)
    if layer not in (None, found.layer) or position not in (None, source.name):
        raise InputError(
            f"The probe reads layer {found.layer} at position {source.name}, and is used "
            "unchanged. Drop --layer and --position."
        )
    return found


def as_probe(
    given: GivenDetector, *, layer: int | None, position: str | None
) -> store.Probe | store.MLPProbe:
    """Do as `as_detector` does, where the probe must read one vector of each prompt."""
    found = as_detector(given, layer=layer, position=position)
    if isinstance(found, store.TokenProbe):
        raise InputError(
            "This probe reads tokens, and only a probe of one position can be used here. Give one "
            "that was fitted without --pool, or use `sbtrace score`."
        )
    return found


def threshold_at(harmless: np.ndarray, rate: float) -> float:
    """Return the lowest logit that at most a share `rate` of the harmless prompts exceed."""
    return float(np.sort(harmless)[-1 - int(rate * len(harmless) + 1e-9)])


def logits_of(probe: SavedProbe, cube: xr.Dataset) -> np.ndarray:
    """Score a cube's prompts, after checking that the probe was made for the cube's model.

    A prompt gets NaN if it has no token of the probe's parts, or no value at its position.
    """
    source, logits = source_of(probe), np.full(cube.sizes["prompt"], np.nan)
    check_probe_for(probe, provenance(cube), source.width(cube))
    if isinstance(probe, store.TokenProbe):
        parts_in(cube, probe.parts)
    rows = source.has(cube)
    if not rows.any():
        return logits
    features = source.features(cube.isel(prompt=rows), probe.layer)
    if isinstance(features, Tokens):
        logits[rows] = [probe(own) for b in features.batches() for own in b.split(b.values)]
    else:
        logits[rows] = probe(features)
    return logits.round(9)
