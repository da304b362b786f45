"""Every format that sbtrace stores."""

from store.errors import InputError

__all__ = ["InputError"]
