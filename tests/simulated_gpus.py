"""Pretend that this machine has GPUs. The values are real, and the CPU computes them.

    from tests.simulated_gpus import gpus

    with gpus(2, gibibytes=80) as seen:
        sbtrace.capture(sbtrace.load(folder), limit=8)  # It chooses "cuda" by itself.
    print(seen.waits.most_common(), seen.calls, seen.peak)

A tensor is on a GPU if its storage carries that GPU's name, so views, parameters and `.data` need
no care. A torch function mode reads and writes those names, and refuses what CUDA refuses: tensors
of two devices in one call, `.numpy()`, another device's generator, and more bytes than a GPU has.
A graph repeats the operations that were captured, on the same tensors. There are no CUDA kernels,
streams or torch.compile, and nothing sees into a backward pass.
"""

import itertools
import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils import is_torch_cuda_available

from sbtrace import _compat

CPU = torch.device("cpu")
_TORCH = str(Path(torch.__file__).parent)
# These need a value on the host, so they wait for the GPU.
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_READS |= {"equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "bincount"}
# These take only a shape or a type from their second tensor.
_FIRST_ONLY = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.kind = _named(device).type


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _place(tensor):
    return getattr(tensor.untyped_storage(), "gpu", tensor.device)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Number(int):
    """Stands for a tensor in a graph."""


class _Graph(TorchFunctionMode):
    """Like a CUDA graph, it runs none of the model's Python again and keeps no tensor alive."""

    def __init__(self):
        self.calls, self.numbers = [], WeakIdKeyDictionary()
        self.fresh = map(_Number, itertools.count())

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if _tensors(result) or function is torch.Tensor.__setitem__:
            inputs = tree_map_only(torch.Tensor, self._number, (args, kwargs or {}))
            self.calls.append((function, inputs, [*map(self._number, _tensors(result))]))
        return result

    def _number(self, tensor):
        return self.numbers.setdefault(tensor, next(self.fresh))

    def replay(self):
        """A `KeyError` means that the graph reads a tensor that has been freed."""
        alive = {number: tensor for tensor, number in self.numbers.items()}
        values = dict(alive)
        for function, inputs, outputs in self.calls:
            args, kwargs = tree_map_only(_Number, values.__getitem__, inputs)
            values.update(zip(outputs, _tensors(function(*args, **kwargs)), strict=True))
        for number, tensor in alive.items():
            if tensor.data_ptr() != values[number].data_ptr():
                tensor.copy_(values[number])


class Seen(TorchFunctionMode):
    """What the GPUs have seen.

    Attributes:
        waits: How often the host would have waited for a GPU, by reason and line of code.
        calls: How many calls made a new tensor on a GPU. Each starts at least one kernel.
        held: The bytes on each GPU.
        peak: The most that each has held.
    """

    def __init__(self, count, size):
        self.count, self.size, self.calls = count, size, 0
        self.on_waiting = "default"
        self.waits, self.held, self.peak = Counter(), Counter(), Counter()

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function.__self__.__name__, args[0], function(*args))
        if function is torch.device or name == "_parse_to":
            numbered = args and isinstance(args[0], int)
            return function(*((_named(args[0]), *args[1:]) if numbered else args), **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name == "backward":  # Checkpointed blocks run again in there.
            with self:
                return torch.overrides.redispatch_function(function, _types, args, kwargs)
        if name in ("__set__", "__repr__", "__format__"):
            return function(*args, **kwargs)
        if name.startswith("_foreach_"):  # torch groups these by their true device.
            results = function(*args, **kwargs)
            return results and [*map(self._put, results, map(_place, args[0]))]
        return self._computed(function, name, args, kwargs)

    def _computed(self, function, name, args, kwargs):
        if kwargs.get("device") is not None:
            place = _named(kwargs["device"])
            if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
                return self._moved("to", function(*args, **{**kwargs, "device": None}), place)
            kwargs["device"] = CPU if place.type == "cuda" else place
        else:
            place = self._common_place(name, args, kwargs)
        generator = kwargs.get("generator")
        if generator and (kind := getattr(generator, "kind", "cpu")) != place.type != "meta":
            raise RuntimeError(f"Expected a '{place.type}' generator but found '{kind}'")
        if place.type == "cuda" and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {place} device type tensor to numpy")
        if place.type == "cuda" and name in _READS:
            self._wait(name)
        return self._put(function(*args, **kwargs), place)

    def _attribute(self, name, tensor, value):
        place = _place(tensor)
        if name == "grad":
            return self._put(value, place)
        known = {"device": place, "is_cuda": place.type == "cuda", "is_cpu": place == CPU}
        return known.get(name, value)

    def _common_place(self, name, args, kwargs):
        tensors = _tensors((args[:1] if name in _FIRST_ONLY else args, kwargs))
        if name == "copy_":
            self._copying(_place(args[1]), _place(args[0]), kwargs.get("non_blocking"))
            return _place(args[0])
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(*args)
        # A single number may stay on the CPU.
        places = {_place(one) for one in tensors if one.ndim or _place(one) != CPU}
        if len(places) > 1 and any(place.type == "cuda" for place in places):
            found = " and ".join(sorted(map(str, places)))
            raise RuntimeError(f"Expected all tensors to be on the same device: {found} in {name}")
        return places.pop() if places else CPU

    def _indexed(self, tensor, index, value=None):
        place, parts = _place(tensor), index if isinstance(index, tuple) else (index,)
        indices = [torch.as_tensor(one) for one in parts if hasattr(one, "__len__")]
        for one in indices:
            if one.ndim and _place(one) not in (CPU, place):
                raise RuntimeError("indices should be either on cpu or on the same device")
            if _place(one) != CPU and (not one.ndim or one.dtype == torch.bool):
                self._wait("index by value")
            elif one.ndim:
                self._copying(_place(one), place)
        if isinstance(value, torch.Tensor):
            if value.ndim and _place(value) != place and any(one.ndim for one in indices):
                raise RuntimeError("Expected all tensors to be on the same device in index_put_")
            self._copying(_place(value), place)
        return place

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args = (args[0] if args and args[0] is not None else name,)
        if args and isinstance(args[0], torch.Tensor):
            args = _place(args[0]), args[0].dtype, *args[1:]
        if args and isinstance(args[0], int):
            args = _named(args[0]), *args[1:]
        if kwargs.get("device") is not None:
            kwargs["device"] = _named(kwargs["device"])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = _place(tensor)
        target = source if device is None else _named(device)
        self._copying(source, target, non_blocking)
        real = CPU if target.type == "cuda" else target
        moved = torch.Tensor.to(tensor, real, dtype, copy=copy or source != target)
        return self._put(moved, target)

    def _copying(self, source, target, non_blocking=False):
        if {source.type, target.type} == {"cpu", "cuda"} and not non_blocking:
            self._wait(f"copy to {target.type}")

    def _put(self, result, place):
        if place.type != "cuda":
            return result
        if place.index >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if not hasattr(storage, "gpu"):
                if self.held[place.index] + (size := storage.nbytes()) > self.size:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} B")
                storage.gpu, self.calls = place, self.calls + 1
                self.held[place.index] += size
                self.peak[place.index] = max(self.peak[place.index], self.held[place.index])
                weakref.finalize(storage, self.held.subtract, {place.index: size})
        return result

    def _wait(self, reason):
        if self.on_waiting == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((_TORCH, __file__)):
            frame = frame.f_back
        self.waits[reason, f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


@contextmanager
def gpus(count=1, gibibytes=80.0, capability=(9, 0)):
    """Give this thread, and those that it starts, some GPUs. Yield what they see."""
    _compat.import_bitsandbytes()  # It would look for CUDA's own functions.
    seen = Seen(count, int(gibibytes * 2**30))
    start = threading.Thread._bootstrap_inner

    def in_thread(thread):
        with seen:
            start(thread)

    def held(device=0):
        return seen.held[_named(device).index]

    def takes_flash(call):
        return call.attn_mask is None and call.query.element_size() == 2 and capability >= (8, 0)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: 0,
        "device": lambda _: nullcontext(),
        "get_device_capability": lambda device=0: capability,
        "get_device_properties": lambda device=0: SimpleNamespace(total_memory=seen.size),
        "mem_get_info": lambda device=0: (seen.size - held(device), seen.size),
        "memory_allocated": held,
        "memory_reserved": held,
        "max_memory_allocated": lambda device=0: seen.peak[_named(device).index],
        "reset_peak_memory_stats": seen.peak.clear,
        "get_device_name": lambda device=0: "A simulated GPU",
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=0: seen._wait("synchronize"),
        "get_sync_debug_mode": lambda: seen.on_waiting,
        "set_sync_debug_mode": lambda mode: setattr(seen, "on_waiting", mode),
        "Stream": lambda device: None,
        "CUDAGraph": _Graph,
        "graph": lambda graph, *_: graph,
    }
    with ExitStack() as stack:
        stack.callback(is_torch_cuda_available.cache_clear)  # transformers remembers the answer.
        for change in (
            patch.multiple(torch.cuda, **answers),
            patch("torch.accelerator.current_accelerator", lambda **_: torch.device("cuda")),
            patch("torch.accelerator.current_stream", lambda: SimpleNamespace(is_capturing=bool)),
            patch("torch.backends.cuda.can_use_flash_attention", takes_flash),
            patch("torch.Generator", _Generator),
            # Checkpointing would compare a tensor's true device with its pretended one.
            patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: x.shape),
            patch("threading.Thread._bootstrap_inner", in_thread),
            seen,
        ):
            stack.enter_context(change)
        yield seen
