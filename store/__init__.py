"""Every format that sbtrace stores."""

from store.errors import InputError
from store.reader import open_store as open
from store.vectors import Probe

__all__ = ["InputError", "Probe", "open"]
