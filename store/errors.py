"""The errors that every package raises for what the user can put right."""


class InputError(ValueError):
    """A problem that the user can put right. The message names the cause and the remedy."""


class DiskFull(InputError, OSError):
    """A file could not be written for lack of space. The message names it."""


class OtherSettings(InputError):
    """What is stored at a path was made with other settings, so this run cannot resume it."""
