"""Hold the user's choices about how files are read."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sbtrace.prompts.columns import ALIASES, ROLES, squash
from sbtrace.prompts.records import listing
from store import InputError

Columns: TypeAlias = str | Mapping[str, str | Sequence[str] | None]

# Each of these gives the answer, and also says how it names an option.
ANSWER_ROLES = ["answer_from_0", "answer_from_1", "answer_as_text"]
SEVERAL = ["options", "wrong", "passage"]  # Only these roles can take more than one column.
NAMEABLE = [*ALIASES, "tools", "passage", "wrong", "choice", "correct", *ANSWER_ROLES]
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """These options apply to every file of one call, and are checked before any file is opened.

    Attributes:
        encoding: The encoding of the text files, or None to detect it.
        columns: The columns that play each role. An empty list means that none does.
        template: The text of each prompt, with column names in braces.
        positive: The value of the label that counts as 1.
    """

    encoding: str | None = None
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    template: str | None = None
    positive: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.template is not None and not self.placeholders():
            raise InputError(
                f"--template is {listing([self.template])}, which names no column. "
                "Put each name in braces, as in '{passage} {question}'."
            )
        if self.template is not None and self.columns.get("text"):
            raise InputError("--template and --columns text=... both give the text. Keep only one.")

    def placeholders(self) -> list[str]:
        """Return the names that the template holds in braces."""
        return [name for name in PLACEHOLDER.findall(str(self.template or "")) if name]

    def paths(self) -> list[str]:
        """Return every column that the options name, as it was written."""
        return [path for paths in self.columns.values() for path in paths] + self.placeholders()

    def names(self) -> list[str]:
        """Return the names by which a header or a record shows that it has those columns."""
        parts = [part for path in self.paths() for part in (path, *path.split("+"))]
        return [name for part in parts for name in (part, part.partition(".")[0])]

    def flags(self) -> str:
        """Write the options that concern the layout as flags that can be pasted into a shell."""
        columns = ",".join(f"{role}={'+'.join(paths)}" for role, paths in self.columns.items())
        given = {"--template": self.template, "--columns": columns, "--positive": self.positive}
        return " ".join(
            f"{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
            for flag, value in given.items()
            if value
        )


def parse_columns(columns: Columns | None) -> dict[str, list[str]]:
    """Return the columns for each role, from a mapping or from text such as "text=a,label=b"."""
    example = "Write ROLE=COLUMN, as in text=statement,label=is_lie."
    pairs: list[Sequence] = []
    if isinstance(columns, str):
        # A column's name may hold a comma, so only a comma before the next role separates.
        pairs = [part.split("=", 1) for part in re.split(r",(?=[\w\s-]+=)", columns)]
    elif isinstance(columns, Mapping):
        pairs = list(columns.items())
    if (columns and not pairs) or any(len(pair) != 2 for pair in pairs):
        raise InputError(f"--columns is {listing([columns])}. {example}")
    roles = ROLES | {squash(role): role for role in NAMEABLE}
    parsed: dict[str, list[str]] = {}
    for name, given in pairs:
        if (role := roles.get(squash(name))) is None:
            raise InputError(
                f"--columns: {listing([name])} is not a role. {example} "
                f"The roles are {', '.join(NAMEABLE)}."
            )
        if base_role(role) in map(base_role, parsed):
            raise InputError(f"--columns gives the {base_role(role)} twice. Keep only one.")
        paths = given if isinstance(given, list | tuple) else [] if given is None else [given]
        parsed[role] = [path for one in paths if (path := str(one).strip())]
    return parsed


def base_role(role: str) -> str:
    """Return the column that a role fills, which is `answer` for `answer_from_0` and the like."""
    return "answer" if role in ANSWER_ROLES else role


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)  # Unlike codecs.lookup, this also refuses "hex" and the like.
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"--encoding is {encoding!r}, which is not the name of a text encoding. "
            "Give one that Python knows, such as utf-8, cp1251, shift_jis or mac_roman."
        ) from None
