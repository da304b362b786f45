"""A fitted probe on prompts that it has never seen."""

import logging

import numpy as np
import xarray as xr

import store
from analysis import cubes
from store import InputError

log = logging.getLogger("sbtrace")


def logits_of(probe: store.Probe, cube: xr.Dataset) -> np.ndarray:
    check_model(probe.source, len(probe.direction), cube)
    position = cubes.position_in(cube, probe.position)
    return probe(cubes.features_of(cube, probe.layer, position)).round(9)


def check_model(source: dict[str, object], width: int, cube: xr.Dataset) -> None:
    """Refuse a vector that was made for another model, and mention lesser differences."""
    here = cubes.provenance(cube)
    differing = [key for key in source if key in here and source[key] != here[key]]
    # A folder can move: the same weights under another path are the same model.
    if width != cube.sizes["dim"] or {"model", "revision"} <= set(differing):
        raise InputError(
            f"The probe was made for {source.get('model', 'a model')} ({width} wide), and the cube "
            f"is from {here.get('model', 'a model')} ({cube.sizes['dim']} wide). "
            "Fit a probe on this model."
        )
    for key in differing:
        log.warning("The probe's %s was %s, and the cube's is %s.", key, source[key], here[key])


def refuse_overlap(fitted_on: list[str], cube: xr.Dataset) -> None:
    seen = np.isin(cubes.fingerprint_of(cube), fitted_on)
    if seen.any():
        raise InputError(
            f"{seen.sum()} of the prompts to be scored were also fitted on, such as prompt "
            f"{cube['prompt'].values[seen][0]}. Take them out of one set or the other."
        )
