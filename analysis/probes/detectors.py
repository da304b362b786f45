"""A fitted probe on prompts that it has never seen."""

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
    """A probe, a direction or a bare vector, or the file of one, as something that scores."""
    found = (
        detector if isinstance(detector, store.Probe | store.Direction) else read_vector(detector)
    )
    if isinstance(found, store.Direction):
        layer = found.layer if layer is None else layer
        if layer is None:
            raise InputError("A bare vector does not say where it reads. Give --layer.")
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
    """The lowest logit that no more than `rate` of the harmless prompts exceed."""
    return float(np.sort(harmless)[-1 - int(rate * len(harmless) + 1e-9)])


def logits_of(probe: store.Probe, cube: xr.Dataset) -> np.ndarray:
    check_made_for(probe, provenance(cube), cube.sizes["dim"])
    position = cubes.position_in(cube, probe.position)
    return probe(cubes.features_of(cube, probe.layer, position)).round(9)
