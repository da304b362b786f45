"""Open and save what sbtrace stores: cubes, sweeps, probes, directions and alignments."""

from store.detectors import MLPProbe, TokenProbe, read_detector
from store.disk.reader import open_store as open
from store.errors import InputError
from store.tokens import tokens_of, with_tokens
from store.vectors import Alignment, Direction, Probe

__all__ = [
    "Alignment",
    "Direction",
    "InputError",
    "MLPProbe",
    "Probe",
    "TokenProbe",
    "open",
    "read_detector",
    "tokens_of",
    "with_tokens",
]
