"""The errors that every package raises for what the user can put right.

A message, a note or a help text names an option as Python does, in backticks and with its equals
sign: `limit=`, `overwrite=True` or `edits="patch"`. The command line shows those as --limit,
--overwrite and --edits patch. A whole command, such as `sbtrace extract --tokens all`, is written
as it is typed.
"""


class InputError(ValueError):
    """A problem that the user can put right. The message names the cause and the remedy."""


class DiskFull(InputError, OSError):
    """A file could not be written for lack of space. The message names it."""


class FolderTaken(InputError):
    """A folder has other files in it, or another run is writing there."""


class TooLong(InputError):
    """A prompt, with room for its reply, does not fit the model's context."""


class NotFinite(InputError):
    """A model's values overflowed, or its training diverged."""


class OtherSettings(InputError):
    """What is stored at a path was made with other settings, so this run cannot resume it."""
