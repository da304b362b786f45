"""Give a store that an earlier release wrote in today's format, as `store.open` reads it.

Nothing on disk changes. The rest of the code can then assume one format.
"""

import logging

import xarray as xr

from store.table import column, graded_replies

log = logging.getLogger("sbtrace")


def migrated(stored: xr.Dataset) -> xr.Dataset:
    """Return a store that sbtrace wrote, with whatever its release did not yet record."""
    return _with_grader(stored) if stored.attrs.get("kind") == "cube" else stored


def _with_grader(cube: xr.Dataset) -> xr.Dataset:
    """Add `graded` and the attr `grader` to a cube whose replies the first grader graded."""
    if "grader" in cube.attrs or not {"correct", "answered"} <= set(cube.variables):
        return cube
    graded = graded_replies(cube)
    if not (graded & (column(cube, "answer", "") != "")).any():
        return cube
    log.warning(
        "This cube's replies were graded by an earlier sbtrace, whose rules could take a step of "
        "the working for the answer. Its grades are used as they are. Extract it again to grade "
        "the final answers."
    )
    if "graded" in cube.variables:  # It is a user's column, renamed as `store.columns` would.
        cube = cube.rename_vars(graded="graded_")
    return cube.assign_coords(graded=("prompt", graded)).assign_attrs(grader="built-in, version 1")
