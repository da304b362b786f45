"""Apply a saved probe or direction to new prompts."""

import numpy as np
import xarray as xr

import store
from analysis.inputs import cubes
from store import InputError
from store.disk.folder import Address
from store.table import provenance
from store.vectors import check_made_for, read_vector

Detector = store.Probe | store.Direction | np.ndarray | Address


def as_probe(detector: Detector, *, layer: int | None, position: str | None) -> store.Probe:
    """Turn a probe, a direction or a bare vector, or the file of one, into a `store.Probe`."""
    found = (
        detector if isinstance(detector, store.Probe | store.Direction) else read_vector(detector)
    )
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
    if layer not in (None, found.layer) or position not in (None, found.position):
        raise InputError(
            f"The probe reads layer {found.layer} at position {found.position}, and is used "
            "unchanged. Drop --layer and --position."
        )
    return found


def threshold_at(harmless: np.ndarray, rate: float) -> float:
    """Return the lowest logit that at most a share `rate` of the harmless prompts exceed."""
    return float(np.sort(harmless)[-1 - int(rate * len(harmless) + 1e-9)])


def logits_of(probe: store.Probe, cube: xr.Dataset) -> np.ndarray:
    """Score a cube's prompts, after checking that the probe was made for the cube's model."""
    check_made_for(probe, provenance(cube), cube.sizes["dim"])
    position = cubes.position_in(cube, probe.position)
    return probe(cubes.features_of(cube, probe.layer, position)).round(9)
