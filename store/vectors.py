"""Save and load probes, directions and alignments, as safetensors files that name their model."""

import hashlib
import json
import logging
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy

from store.disk.folder import Address, write_whole
from store.errors import InputError
from store.formats import check_version, current_version
from store.outputs import check_output

log = logging.getLogger("sbtrace")


@dataclass(frozen=True, eq=False)
class _Saved:
    """A dataclass whose arrays are saved as tensors, and its other fields as JSON in the header."""

    kind: ClassVar[str]

    def save(self, path: Address, *, overwrite: bool = False) -> None:
        """Write this to a safetensors file.

        Args:
            path: A local file's name. Its folder is made if need be.
            overwrite: Whether to replace a file that holds anything but an object of this kind.

        Raises:
            InputError: No file can be written there, another file is in the way, or this object
                holds a number that is not finite.
        """
        check_output(path, self.kind, "it", overwrite=overwrite)
        self.check_finite(f"The {self.kind}")
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        arrays = {
            f.name: np.ascontiguousarray(values.pop(f.name))
            for f in fields(self)
            if f.type is np.ndarray
        }
        header = {
            "kind": self.kind,
            "format_version": str(current_version(self.kind)),
            "fields": json.dumps(values, default=lambda number: number.item()),
        }
        header["sha256"] = _checksum(header, arrays)
        write_whole(path, safetensors.numpy.save(arrays, header))

    @classmethod
    def load(cls, path: Address) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: A local file's name.

        Returns:
            The saved object.

        Raises:
            InputError: The file is missing, damaged, of another kind, or of a newer format.
        """
        header, arrays = read_safetensors(path)
        if header.get("kind") != cls.kind:
            raise InputError(f"{path} is not a saved {cls.kind}. Give a file that --save wrote.")
        version = header.get("format_version", "")
        if not version.isdecimal():
            raise _damaged(path, "it has no version")
        check_version(cls.kind, int(version), str(path))
        # Files of the first release have no checksum.
        if "sha256" in header and header["sha256"] != _checksum(header, arrays):
            raise _damaged(path, "its checksum does not match")
        try:
            loaded = cls(**arrays, **json.loads(header["fields"]))
            loaded.check_finite(str(path))
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise _damaged(path, error) from error
        return loaded

    def check_finite(self, name: str) -> None:
        """Refuse NaN and infinity, with which a probe would quietly flag nothing.

        Args:
            name: What to call this object in the message.

        Raises:
            InputError: It holds a number that is not finite.
        """
        for f in fields(self):
            if f.type in (np.ndarray, float) and not np.isfinite(getattr(self, f.name)).all():
                raise _damaged(name, f"its {f.name} is not finite")


def _damaged(name: object, reason: object) -> InputError:
    return InputError(f"{name} is damaged ({reason}). Copy it again, or make a new one.")


def _checksum(header: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.get("fields", "").encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def read_safetensors(path: Address) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    if not Path(path).expanduser().is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            return file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as float32 safetensors ({error}). Save or copy it again."
        ) from error


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(_Saved):
    """A linear probe of one layer at one position. A positive score means label 1.

    Args:
        direction: The (dim,) weights, which apply to raw activations: standardising is undone.
        bias: The intercept.
        layer: The block, counted from 0, whose output the probe reads.
        position: The position that it reads, such as "last".
        method: How it was fitted.
        label: The column that it was fitted to predict.
        classes: That column's values for 0 and for 1.
        source: The model and settings of the cube that it was fitted on.
        fitted_on: Digests of its training prompts, so that it is never scored on them unnoticed.
    """

    kind: ClassVar[str] = "probe"

    direction: np.ndarray
    bias: float
    layer: int
    position: str
    method: str = "logistic"
    label: str = "label"
    classes: list[Any] = field(default_factory=lambda: [0, 1])
    source: dict[str, Any] = field(default_factory=dict)
    fitted_on: list[str] = field(default_factory=list)

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """Score activations.

        Args:
            activations: An array of shape (..., dim).

        Returns:
            The logits, of shape (...).
        """
        return np.asarray(activations, np.float64) @ self.direction + self.bias


@dataclass(frozen=True, eq=False, kw_only=True)
class Direction(_Saved):
    """A vector in the residual stream, to edit a model along or to score prompts with.

    Args:
        direction: The (dim,) vector. Adding it at a strength of 1 adds its own length.
        layer: The block, counted from 0, at which it was found.
        source: The model and settings that it was found with.
        fitted_on: Digests of its training prompts, so that it is never scored on them unnoticed.
    """

    kind: ClassVar[str] = "direction"

    direction: np.ndarray
    layer: int | None = None
    source: dict[str, Any] = field(default_factory=dict)
    fitted_on: list[str] = field(default_factory=list)


def read_vector(given: Address | np.ndarray) -> Probe | Direction:
    """Read a saved probe or direction, or a bare vector from an array, .npy or safetensors."""
    if isinstance(given, np.ndarray):
        arrays, name = [given], "The array"
    elif str(given).lower().endswith(".npy"):
        try:
            arrays, name = [np.load(Path(given).expanduser(), allow_pickle=False)], str(given)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{given} is no .npy file of numbers ({error}). Check it.") from error
    else:
        header, tensors = read_safetensors(given)
        if header.get("kind") in ("probe", "direction"):
            return (Probe if header["kind"] == "probe" else Direction).load(given)
        if "fields" in header and header.keys() & {"kind", "format_version"}:
            raise InputError(f"{given} is not a probe or a direction, or is damaged. Give another.")
        arrays, name = list(tensors.values()), str(given)
    vector = np.squeeze(arrays[0]) if len(arrays) == 1 else np.zeros(())
    if vector.ndim != 1 or vector.dtype.kind not in "fiu" or not np.isfinite(vector).all():
        raise InputError(f"{name} must hold one vector of finite numbers, and nothing else.")
    return Direction(direction=vector.astype(np.float64))


def check_made_for(vector: Probe | Direction, model: dict[str, Any], width: int) -> None:
    vector.check_finite(f"The {vector.kind}")
    widths = len(vector.direction), width
    check_same_model(vector.kind, vector.source, model, widths, "Fit one on this model.")


def check_same_model(
    kind: str, source: dict[str, Any], model: dict[str, Any], widths: tuple[int, int], remedy: str
) -> None:
    """Refuse what was made for another model, and warn of lesser differences such as dtype."""
    differing = [key for key in source if key in model and source[key] != model[key]]
    # A folder can move: the same weights under another path are the same model.
    moved = "revision" in source.keys() & model.keys() and "revision" not in differing
    if widths[0] != widths[1] or ("model" in differing and not moved):
        raise InputError(
            f"The {kind} was made for {source.get('model', 'a model')} "
            f"({widths[0]} wide), and this is {model.get('model', 'another')} "
            f"({widths[1]} wide). {remedy}"
        )
    for key in differing:
        log.warning(
            "The %s was made with %s %s; here it is %s.", kind, key, source[key], model[key]
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment(_Saved):
    """A linear map from one layer of a target model to one layer of a source model.

    `analysis.transfer` fits it, so that a probe of the source can read the target.

    Args:
        source_mean: The (source dim,) mean of the source's activations on neutral prompts.
        source_axes: Their (source dim, k) principal axes.
        target_mean: The same mean in the target.
        target_axes: The same axes in the target.
        rotation: The (k, k) rotation from target to source, multiplied by one scale.
        source_layer: The source's layer.
        target_layer: The target's layer.
        position: The position at which both were read.
        source: The source model and its settings.
        target: The target model and its settings.
    """

    kind: ClassVar[str] = "alignment"

    source_mean: np.ndarray
    source_axes: np.ndarray
    target_mean: np.ndarray
    target_axes: np.ndarray
    rotation: np.ndarray
    source_layer: int
    target_layer: int
    position: str
    source: dict[str, Any]
    target: dict[str, Any]

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """Map the target's activations into the source's space.

        Args:
            activations: An array of shape (..., target dim).

        Returns:
            An array of shape (..., source dim), which varies only along the source's k axes.
        """
        reduced = (np.asarray(activations) - self.target_mean) @ self.target_axes
        return reduced @ self.rotation @ self.source_axes.T + self.source_mean

    def carry(self, probe: Probe) -> Probe:
        """Turn a probe of the source model into a probe of the target.

        Args:
            probe: A probe of the source, at this alignment's layer and position.

        Returns:
            The probe for the target. Set a new threshold for it, since only the order of its
            scores can be expected to carry over.

        Raises:
            InputError: The probe was made for another model, layer or position.
        """
        check_made_for(probe, self.source, len(self.source_mean))
        if (probe.layer, probe.position) != (self.source_layer, self.position):
            raise InputError(
                f"The probe reads layer {probe.layer} at {probe.position}, and the alignment is of "
                f"layer {self.source_layer} at {self.position}. Fit the probe there."
            )
        direction = self.target_axes @ (self.rotation @ (probe.direction @ self.source_axes))
        bias = float(probe(self.source_mean) - self.target_mean @ direction)
        return replace(
            probe, direction=direction, bias=bias, layer=self.target_layer, source=self.target
        )
