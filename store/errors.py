"""The error that every package raises for input it will not accept."""


class InputError(ValueError):
    """A problem that the user can put right. The message names the cause and the remedy."""
