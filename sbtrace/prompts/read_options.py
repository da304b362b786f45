"""Parse the user's choices about how files are read, and apply `columns` and `template`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from sbtrace.options import Reading
from sbtrace.prompts.cells import MISSING, flat_text, key_named, look_up
from sbtrace.prompts.columns import ALIASES, ROLES, is_passage
from sbtrace.prompts.layouts.options import LETTERED, gathered, name_by_letter
from sbtrace.prompts.records import Source
from store import InputError
from store.readers.limits import check_length
from store.readers.records import Record, is_blank, listing, notice, squash, tidy_names

Columns: TypeAlias = str | Mapping[str, str | Sequence[str] | None]

# Each of these gives the answer, and also says how it names an option.
ANSWER_ROLES = ["answer_from_0", "answer_from_1", "answer_as_text"]
SEVERAL = ["options", "wrong", "passage"]  # Only these roles can take more than one column.
NAMEABLE = [*ALIASES, "tools", "passage", "wrong", "choice", "correct", "finished"]
NAMEABLE += ANSWER_ROLES
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")

PROMPT_FORMS = [{"text"}, {"messages"}, {"sandbagging", "genuine"}]
# A column that the template shows goes on playing one of these roles too.
DESCRIBING = {"answer", "label", "subject", "condition", "item_id", "set"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `Reading`, parsed. They are checked before any file is opened.

    `columns` lists the columns that play each role, and an empty list means that none does.
    """

    encoding: str | None = None
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    template: str | None = None
    positive: str | None = None

    @classmethod
    def of(cls, given: Reading) -> "ReadOptions":
        return cls(
            encoding=given.encoding,
            columns=_parse_columns(given.columns),
            template=given.template,
            positive=None if given.positive is None else str(given.positive),
        )

    def __post_init__(self) -> None:
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.template is not None and not self.placeholders():
            raise InputError(
                f"`template=` is {listing([self.template])}, which names no column. "
                "Put each name in braces, as in '{passage} {question}'."
            )
        if self.template is not None and self.columns.get("text"):
            raise InputError("`template=` and `columns=` both give the text. Keep only one.")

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

    def shown(self) -> str:
        """Write the options that concern the layout as a message names them."""
        columns = ",".join(f"{role}={'+'.join(paths)}" for role, paths in self.columns.items())
        given = {"template": self.template, "columns": columns, "positive": self.positive}
        return " ".join(f'`{name}="{value}"`' for name, value in given.items() if value)


def _parse_columns(columns: Columns | None) -> dict[str, list[str]]:
    """Return the columns for each role, from a mapping or from text such as "text=a,label=b"."""
    example = "Write ROLE=COLUMN, as in text=statement,label=is_lie."
    pairs: list[Sequence] = []
    if isinstance(columns, str):
        # A column's name may hold a comma, so only a comma before the next role separates.
        pairs = [part.split("=", 1) for part in re.split(r",(?=[\w\s-]+=)", columns)]
    elif isinstance(columns, Mapping):
        pairs = list(columns.items())
    if (columns and not pairs) or any(len(pair) != 2 for pair in pairs):
        raise InputError(f"`columns=` is {listing([columns])}. {example}")
    roles = ROLES | {squash(role): role for role in NAMEABLE}
    parsed: dict[str, list[str]] = {}
    for name, given in pairs:
        if (role := roles.get(squash(name))) is None:
            raise InputError(
                f"In `columns=`, {listing([name])} is not a role. {example} "
                f"The roles are {', '.join(NAMEABLE)}."
            )
        if base_role(role) in map(base_role, parsed):
            raise InputError(f"`columns=` gives the {base_role(role)} twice. Keep only one.")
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
            f"`encoding=` is {encoding!r}, which is not the name of a text encoding. "
            "Give one that Python knows, such as utf-8, cp1251, shift_jis or mac_roman."
        ) from None


def concerns(source: Source, options: ReadOptions) -> bool:
    """Return whether the options are meant for this source, and refuse one that they half fit.

    A run may mix a file that needs the options with others that do not.
    """
    if source.kind in ("built-in", "log") or not (options.columns or options.template):
        return False
    paths = [part for path in options.paths() for part in _split_path(source, path)]
    missing = [path for path in paths if not _exists(source, path)]
    if source.kind == "table":
        return bool(paths) and not missing
    if missing and missing != paths:
        raise InputError(
            f"{source.name} has no column {listing(missing)}, which {options.shown()} names. "
            f"Choose among {listing(source.names(), 40)}."
        )
    if missing:
        notice(f"{source.name} has no column {listing(missing)}, so it is read in the usual way.")
    return not missing


def apply_choices(source: Source, options: ReadOptions) -> Source:
    """Fill each role that the user named, and rename any other column that would claim it."""
    chosen = {
        base_role(role): [part for path in paths for part in _split_path(source, path)]
        for role, paths in options.columns.items()
    }
    made = {role: _values(source, role, paths) for role, paths in chosen.items() if paths}
    whole = dict.fromkeys(source.names())
    roles = {key_named(whole, p) or p: role for role, paths in chosen.items() for p in paths}
    used = set(roles)
    if options.template:
        made["text"] = [_filled(options.template, record) for record in source.records]
        shown = [key_named(whole, path) or path for path in options.placeholders()]
        roles = dict.fromkeys(shown, "text") | roles
        used |= {name for name in shown if ROLES.get(squash(name)) not in DESCRIBING}
    settled = {*chosen, *options.columns, *made, *(["passage"] if options.template else [])}
    kept = [name for name in whole if name not in used]
    names = {name: f"given_{name}" if _is_displaced(name, settled, made) else name for name in kept}
    tidy_names(names.values(), source.name)
    records = [
        Record(
            origin,
            {new: fields.get(name) for name, new in names.items()}
            | {role: values[row] for role, values in made.items()},
        )
        for row, (origin, fields) in enumerate(source.records)
    ]
    source = replace(source, records=records, roles=roles, settled=frozenset(settled))
    return name_by_letter(source, chosen.get("options", []))


def _exists(source: Source, path: str) -> bool:
    return any(look_up(fields, path) is not MISSING for _, fields in source.records)


def _split_path(source: Source, path: str) -> list[str]:
    """Split "a+b" into two columns, unless one column has that very name."""
    return [path] if "+" not in path or _exists(source, path) else path.split("+")


def _cell(fields: dict[str, Any], path: str) -> Any:
    return None if (value := look_up(fields, path)) is MISSING else value


def _values(source: Source, role: str, paths: list[str]) -> list[Any]:
    if len(paths) > 1 and role not in SEVERAL:
        raise InputError(
            f"`columns=` gives the {role} more than one column. Name one, or build the text from "
            "several with `template=`."
        )
    rows = [[_cell(fields, path) for path in paths] for _, fields in source.records]
    return [gathered(cells) if len(paths) > 1 else cells[0] for cells in rows]


def _filled(template: str, record: Record) -> str | None:
    """Put a record's values into the template. Unlike `str.format`, this only looks up names."""
    origin, fields = record
    texts: list[str] = []

    def substitute(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0] if found[0] == "{}" else found[0][0]
        texts.append(flat_text(_cell(fields, found[1]), found[1], origin))
        check_length(sum(map(len, texts)), origin)
        return texts[-1]

    text = PLACEHOLDER.sub(substitute, template)
    return None if all(map(is_blank, texts)) else text


def _is_displaced(name: str, settled: set[str], made: dict[str, Any]) -> bool:
    """Return whether a column would be taken for a role that the user has settled otherwise."""
    role = ROLES.get(squash(name), name)
    if role in made:  # A mere alias gives way to the standard name by itself.
        return squash(name) == squash(role)
    given_forms = [form for form in PROMPT_FORMS if form & made.keys()]
    if given_forms and any(role in form for form in PROMPT_FORMS if form not in given_forms):
        return True
    if "options" in settled - made.keys() and LETTERED.fullmatch(squash(name)):
        return True
    return role in settled or ("passage" in settled and is_passage(name))
