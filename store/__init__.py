"""Every format that sbtrace stores."""

from store.errors import InputError
from store.reader import open_store as open
from store.vectors import Alignment, Direction, Probe

__all__ = ["Alignment", "Direction", "InputError", "Probe", "open"]
