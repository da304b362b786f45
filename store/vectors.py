"""Save and load probes, directions and alignments, as safetensors files that name their model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from store.allowing import require
from store.disk.folder import Address
from store.errors import InputError
from store.saved import Saved, read_safetensors

# The settings that change activations by more than rounding, which the dtype does not.
_SETTINGS = ("revision", "adapter", "quantization", "template", "site")


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseProbe(Saved):
    """What every probe records beside its weights. `Probe` describes each field."""

    kind: ClassVar[str] = "probe"

    layer: int
    method: str = "logistic"
    label: str = "label"
    classes: list[Any] = field(default_factory=lambda: [0, 1])
    source: dict[str, Any] = field(default_factory=dict)
    fitted_on: list[str] = field(default_factory=list)
    site: str = "residual"


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(BaseProbe):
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
        site: "residual", or "attention" or "mlp" for what that part of the block adds.
    """

    version: ClassVar[int] = 1
    leading_fields = ("bias", "layer", "position")

    direction: np.ndarray
    bias: float
    position: str

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """Return the (...) logits of (..., dim) activations."""
        return np.asarray(activations, np.float64) @ self.direction + self.bias


@dataclass(frozen=True, eq=False, kw_only=True)
class Direction(Saved):
    """A vector in the residual stream, to edit a model along or to score prompts with.

    Args:
        direction: The (dim,) vector. Adding it at a strength of 1 adds its own length.
        layer: The block, counted from 0, at which it was found.
        source: The model and settings that it was found with.
        fitted_on: Digests of its training prompts, so that it is never scored on them unnoticed.
        site: "residual", or "attention" or "mlp" for what that part of the block adds.
    """

    kind: ClassVar[str] = "direction"

    direction: np.ndarray
    layer: int | None = None
    source: dict[str, Any] = field(default_factory=dict)
    fitted_on: list[str] = field(default_factory=list)
    site: str = "residual"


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
    """Refuse what was made for another model."""
    differing = [key for key in source if key in model and source[key] != model[key]]
    # A folder can move: the same weights under another path are the same model.
    moved = "revision" in source.keys() & model.keys() and "revision" not in differing
    if widths[0] != widths[1] or ("model" in differing and not moved):
        raise InputError(
            f"The {kind} was made for {source.get('model', 'a model')} "
            f"({widths[0]} wide), and this is {model.get('model', 'another')} "
            f"({widths[1]} wide). {remedy}"
        )


def check_settings(
    kind: str, source: dict[str, Any], here: dict[str, Any], *, allow: bool
) -> list[str]:
    """Refuse what was made under other settings of this model, or return what allowed it."""

    def differs(key: str) -> bool:
        if key == "adapter":  # It may have moved too. Its revision follows the last @.
            return str(source[key]).rpartition("@")[2] != str(here[key]).rpartition("@")[2]
        return bool(source[key] != here[key])

    differing = [key for key in _SETTINGS if key in source and key in here and differs(key)]
    if not differing:
        return []
    then, now = (" and ".join(f"{key} {one[key]}" for key in differing) for one in (source, here))
    problem = (
        f"The {kind} was made with {then}, and is used here with {now}. The activations differ, "
        "so use the same settings for both."
    )
    return require("allow_other_settings", allow, problem)


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment(Saved):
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
        site: The site at which both were read.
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
    site: str = "residual"

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """Map (..., target dim) activations onto the source's k axes, as (..., source dim)."""
        reduced = (np.asarray(activations) - self.target_mean) @ self.target_axes
        return reduced @ self.rotation @ self.source_axes.T + self.source_mean

    def carry(self, probe: BaseProbe, *, allow_other_settings: bool = False) -> Probe:
        """Turn a linear probe of the source, at this layer and position, into one of the target.

        Set a new threshold for it, since only the order of its scores is likely to carry over.
        """
        if not isinstance(probe, Probe):
            raise InputError(
                "Only a linear probe of one position can be moved to another model. Fit one with "
                '`method="logistic"` and no `pool=`.'
            )
        check_made_for(probe, self.source, len(self.source_mean))
        check_settings("probe", probe.source, self.source, allow=allow_other_settings)
        if (probe.layer, probe.position) != (self.source_layer, self.position):
            raise InputError(
                f"The probe reads layer {probe.layer} at {probe.position}, and the alignment is of "
                f"layer {self.source_layer} at {self.position}. Fit the probe there."
            )
        if probe.site != self.site:
            raise InputError(
                f"The probe reads the site {probe.site}, and the alignment is of {self.site}. Fit "
                "the probe there."
            )
        direction = self.target_axes @ (self.rotation @ (probe.direction @ self.source_axes))
        bias = float(probe(self.source_mean) - self.target_mean @ direction)
        moved = replace(probe, direction=direction, bias=bias, layer=self.target_layer)
        return replace(moved, source=self.target, method="transferred")
