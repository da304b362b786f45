"""Decide where a model's weights go and in what form, and check that they fit there."""

import gc
import logging
import math
import re
from typing import Any

import psutil
import torch
from accelerate.utils import convert_file_size_to_int, get_max_memory
from rich.filesize import decimal

from sbtrace import _compat
from sbtrace.loading.quantization import stored_quantization
from sbtrace.options import Loading
from store import InputError
from store.axes import split

log = logging.getLogger("sbtrace")

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_QUANTIZED_BYTES = {"int8": 1, "nf4": 0.5625}  # nf4 keeps one float32 scale for 64 weights
_SHARDED = ("auto", "balanced", "balanced_low_0", "sequential")
_LOCAL_ONLY = ("dtype", "quantize", "device_map", "max_memory", "compile")
_HEADROOM = 1.1  # for activations


class Placement(Loading):
    """The options of `sbtrace.load`, checked against each other, and where they put the model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _LOCAL_ONLY if self.remote else ():
            if getattr(self, name):
                raise InputError(f"The server decides that, and would ignore `{name}=`. Drop it.")
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?|" + "|".join(_SHARDED), self.device_map or "cpu"):
            raise InputError(
                f"`device_map=` cannot be {self.device_map!r}. "
                f"Give cpu, mps, cuda, cuda:N, or one of {', '.join(_SHARDED)}."
            )
        if self.max_memory and not self.sharded:
            raise InputError('`max_memory=` shares a model out. Give it with `device_map="auto"`.')
        memory_limits(self.max_memory)

    @property
    def sharded(self) -> bool:
        return self.device_map in _SHARDED or (not self.device_map and bool(self.max_memory))

    @property
    def device(self) -> str:
        """Where the model computes: the device named, or else this machine's best."""
        if self.remote:
            return "remote"
        if self.device_map and not self.sharded:
            return self.device_map
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"


def memory_limits(spec: str | None) -> dict[int | str, int] | None:
    """Parse "0=20GiB,cpu=40GiB" as bytes by device. A bare size is for each GPU, or the CPU."""
    if not spec:
        return None
    limits: dict[int | str, int] = {}
    for word in split(spec):
        match = re.fullmatch(
            r"(?:(cpu|mps|\d+)\s*[=:]\s*)?(\d+(?:\.\d+)?)\s*([KMG]i?B)", word, re.IGNORECASE
        )
        if not match:
            raise InputError(
                f"`max_memory=` cannot read {word!r}. Write it like 0=20GiB,cpu=40GiB."
            )
        size = convert_file_size_to_int(match[2] + match[3].upper())
        names = (
            [match[1].lower()]
            if match[1]
            else [*map(str, range(torch.cuda.device_count()))] or ["cpu"]
        )
        limits |= {int(name) if name.isdigit() else name: size for name in names}
    return limits


def with_the_rest(limits: dict[int | str, int] | None) -> dict[int | str, int] | None:
    """Let an unnamed CPU use the memory that it has free, and the GPUs too if none is named."""
    if limits is None:
        return None
    only_cpu = limits.keys() == {"cpu"}
    free = {name: size for name, size in get_max_memory().items() if only_cpu or name == "cpu"}
    return {name: int(size / _HEADROOM) for name, size in free.items()} | limits


def fitting_dtype(device: str, stored: Any, parameters: int) -> str:
    """Choose bfloat16 where it is fast or memory demands it. float16 would overflow on Gemma."""
    fast = has_bfloat16(device)
    if parameters > 3e9:
        return "bfloat16" if fast or not device.startswith("cuda") else "float32"
    return "bfloat16" if fast and stored == torch.bfloat16 else "float32"


def has_bfloat16(device: str) -> bool:
    """Tell whether a device has units for bfloat16. GPUs before Ampere, such as the T4, do not."""
    if not device.startswith("cuda"):
        return device == "mps" or _compat.cpu_has_bfloat16()
    # A GPU that is not here is refused at load, or is a worker's.
    return not gpu_bytes(device) or torch.cuda.get_device_capability(device) >= (8, 0)


def gpu_bytes(device: str) -> int:
    """Return the size of a GPU's memory, or 0 if this machine has no such GPU."""
    here = (torch.device(device).index or 0) < torch.cuda.device_count()
    return torch.cuda.get_device_properties(device).total_memory if here else 0


def shares(weights: int, options: Placement) -> dict[str, int]:
    """Predict how many bytes of these weights each GPU will hold, leaving out those with none."""
    if not gpu_bytes(options.device):
        return {}
    if not options.sharded:
        return {options.device: weights}
    sizes = {n: gpu_bytes(f"cuda:{n}") for n in range(torch.cuda.device_count())}
    named = memory_limits(options.max_memory) or {}
    limits = {n: min(size, named[n]) for n, size in sizes.items() if n in named} or sizes
    if options.device_map == "balanced_low_0" and 0 in limits:
        limits[0] = min(limits[0], max(0, weights - sum(limits.values()) + limits[0]))
    in_turn = options.device_map == "sequential"
    found: dict[int, int] = {}
    for n in limits if in_turn else sorted(limits, key=limits.__getitem__):
        found[n] = min(limits[n], weights // (1 if in_turn else len(limits) - len(found)))
        weights -= found[n]
    return {f"cuda:{n}": share for n, share in found.items() if share}


def weight_bytes(skeleton: Any, dtype: str, quantize: str | None) -> int:
    """Count the weights' bytes. Quantizing leaves the embeddings and the head in their dtype."""
    head = skeleton.get_output_embeddings()
    linear = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear) and m is not head]
    small = sum(module.weight.numel() for module in linear) if quantize else 0
    rest = skeleton.num_parameters() - small
    return int(rest * _BYTES[dtype] + small * _QUANTIZED_BYTES.get(quantize or "", 0))


def out_of_memory(error: BaseException) -> bool:
    """Tell whether memory ran out. Only CUDA has a class for it; the others say so in words."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def free_bytes(device: str, needed: float = math.inf) -> int:
    """Return a device's free memory, collecting garbage first unless `needed` bytes are free.

    A model that this process has let go of takes memory until then, but collecting is slow. A GPU
    is always cleared, since the size of its batches counts on all that the weights leave.
    """
    if device == "cpu" and (free := psutil.virtual_memory().available) >= needed:
        return free
    release_memory()
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(device)[0]
    if device.startswith("mps"):
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return psutil.virtual_memory().available


def check_devices(options: Placement) -> None:
    """Refuse a device that the options name and this machine lacks."""
    present = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    shares = memory_limits(options.max_memory) or {}
    named = {f"cuda:{name}" if isinstance(name, int) else name: "max_memory" for name in shares}
    if options.device_map and not options.sharded:
        named[options.device_map] = "device_map"
    for device, option in named.items():
        if ("cuda:0" if device == "cuda" else device) not in present:
            raise InputError(
                f"This machine has no {device}, only {', '.join(present)}. "
                f"Change `{option}=`, or use `remote=True`."
            )


def check_fit(source: str, skeleton: Any, dtype: str, options: Placement) -> None:
    """Say what the weights need, and refuse what cannot fit, before any is downloaded."""
    check_devices(options)
    if stored_quantization(skeleton.config):
        log.info("Loading %s, whose size depends on how it was quantized.", source)
        return
    need = weight_bytes(skeleton, dtype, options.quantize)
    free = free_bytes(options.device, need * _HEADROOM)
    facts = (
        f"{source} needs {decimal(need)} in {options.quantize or dtype}, "
        f"and {options.device} has {decimal(free)} free"
    )
    if options.sharded:
        log.info("%s. Loading it over the GPUs, then the CPU, then the disk.", facts)
        return
    if need * _HEADROOM <= free:
        log.info("%s, so it fits. Loading it.", facts)
        return
    old_gpu = options.device.startswith("cuda") and not has_bfloat16(options.device)
    half = "float16" if old_gpu else "bfloat16"
    rest = dtype if old_gpu else half  # the dtype of what quantizing leaves
    sizes = {f'`dtype="{half}"`': weight_bytes(skeleton, half, None)}
    sizes |= {f'`quantize="{how}"`': weight_bytes(skeleton, rest, how) for how in _QUANTIZED_BYTES}
    ways = [f"{way} ({decimal(size)})" for way, size in sizes.items() if size * _HEADROOM <= free]
    ways += ['`device_map="auto"` (other GPUs, the CPU and the disk)', "`remote=True`"]
    raise InputError(f"{facts}. It would run with {', or '.join(ways)}.")
