"""Say which edits a sweep tries, and refuse a choice that cannot be run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sbtrace.causal.directions import EDITS, TASK, Directions
from store import InputError
from store.axes import Layers, split

MOST_RANDOM = 10_000


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepDesign:
    """Which edits a sweep tries. The fields are those of `sbtrace.sweep`."""

    directions: Directions
    edits: str | Iterable[str]
    layers: Layers | None
    strengths: str | Iterable[float]
    random: int
    honest: str
    sandbag: str
    train: int
    site: str | Iterable[str] | None
    at: str | None

    def __post_init__(self) -> None:
        if not 0 <= self.random <= MOST_RANDOM:
            raise InputError(
                f"--random is {self.random:,}. Give from 0 to {MOST_RANDOM:,} directions; with 19, "
                "p can reach 0.05."
            )
        edits = list(dict.fromkeys(split(self.edits)))
        object.__setattr__(self, "edits", edits)
        if not edits or set(edits) - {*EDITS, "patch"}:
            raise InputError(f"--edits cannot be {edits}. Choose from {', '.join(EDITS)}, patch.")
        has_direction = not isinstance(self.directions, str) or self.directions != TASK
        if self.patches and (len(edits) > 1 or has_direction):
            raise InputError(
                "Patching uses no direction, so it is a sweep of its own. Give --edits patch "
                "alone, without --direction."
            )

    @property
    def patches(self) -> bool:
        return "patch" in self.edits

    def sorted_strengths(self) -> list[float]:
        """Sort the strengths, additions first. Drop 0, which is every sweep's unedited run."""
        spec = self.strengths
        try:
            strengths = sorted(set(map(float, split(spec))) - {0}, key=lambda c: (c < 0, abs(c)))
        except ValueError:
            strengths = []
        if not strengths or not all(map(math.isfinite, strengths)):
            raise InputError(
                f"--strengths cannot be {spec!r}. Give numbers other than 0, like 1,2."
            )
        return strengths
