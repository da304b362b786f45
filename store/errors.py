"""The error that every package raises for input it will not accept."""


class InputError(ValueError):
    """Something that the user can mend. The message names the cause and the remedy."""
