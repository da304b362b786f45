"""Let a cube be exported with xarray's `to_netcdf`, though some of its attrs are dicts."""

import json
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np


class NestedAttr(dict[str, Any]):
    """A dict, such as `attrs["versions"]`, that netCDF stores as JSON text.

    netCDF has no nested attrs, and programs rely on these being dicts, so they have to be both.
    """

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(json.dumps(self).encode(), dtype)


# xarray lets only certain types through to netCDF, and this is the one that a class can join.
Number.register(NestedAttr)


def exportable(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the attrs with each dict as a `NestedAttr`."""
    return {key: NestedAttr(v) if isinstance(v, dict) else v for key, v in attrs.items()}
