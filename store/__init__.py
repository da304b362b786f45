"""Open and save what sbtrace stores: cubes, sweeps, probes, directions and alignments."""

from store.disk.reader import open_store as open
from store.errors import InputError
from store.vectors import Alignment, Direction, Probe

__all__ = ["Alignment", "Direction", "InputError", "Probe", "open"]
