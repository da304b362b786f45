"""Hold the user's choices about how files are read."""

from dataclasses import dataclass

from store import InputError


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """These options apply to every file of one call, and are checked before any file is opened.

    Attributes:
        encoding: The encoding of the text files, or None to detect it.
    """

    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is None:
            return
        try:
            "a".encode(self.encoding)  # Unlike codecs.lookup, this also refuses "hex" and the like.
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"--encoding is {self.encoding!r}, which is not the name of a text encoding. "
                "Give one that Python knows, such as utf-8, cp1251, shift_jis or mac_roman."
            ) from None
