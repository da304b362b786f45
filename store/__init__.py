"""Every format that sbtrace stores."""

from store.errors import InputError
from store.reader import open_store as open
from store.vectors import Direction, Probe

__all__ = ["Direction", "InputError", "Probe", "open"]
