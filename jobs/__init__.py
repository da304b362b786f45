"""The commands. Each module parses its flags, calls the library and prints the result."""

__all__: list[str] = []
