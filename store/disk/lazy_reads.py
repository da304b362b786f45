"""Read one layer of chosen prompts from a Zarr store quickly."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing


class _Spans(BackendArray):
    """Given a list of prompts, Zarr looks up each value alone. So read the span that holds them."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        outer = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, outer, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        prompts, layer, position, _ = key
        one_layer = isinstance(layer, int) and isinstance(position, int)
        if not (one_layer and isinstance(prompts, np.ndarray) and prompts.size):
            return self.variable[key].to_numpy()
        span = slice(prompts.min(), prompts.max() + 1)
        return self.variable[(span, *key[1:])].to_numpy()[prompts - span.start]


def read_in_spans(activations: xr.Variable) -> xr.Variable:
    """Wrap (prompt, layer, position, dim) values, which are still read only when indexed."""
    lazy: Any = indexing.LazilyIndexedArray(_Spans(activations))
    writable = indexing.CopyOnWriteArray(lazy)
    return xr.Variable(activations.dims, writable, activations.attrs, activations.encoding)
