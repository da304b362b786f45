"""Apply the user's `--columns` and `--template` to a source."""

import re
from dataclasses import replace
from typing import Any

from sbtrace.prompts.cells import is_blank
from sbtrace.prompts.columns import ROLES, is_passage, squash, tidy_names
from sbtrace.prompts.layouts.options import LETTERED, gathered, name_by_letter
from sbtrace.prompts.limits import check_length
from sbtrace.prompts.nested import MISSING, flat_text, key_named, look_up
from sbtrace.prompts.read_options import PLACEHOLDER, SEVERAL, ReadOptions, base_role
from sbtrace.prompts.records import Record, Source, listing, notice
from store import InputError

PROMPT_FORMS = [{"text"}, {"messages"}, {"sandbagging", "genuine"}]
# A column that the template shows goes on playing one of these roles too.
DESCRIBING = {"answer", "label", "subject", "condition", "item_id", "set"}


def concerns(source: Source, options: ReadOptions) -> bool:
    """Return whether the options are meant for this source, and refuse one that they half fit.

    A run may mix a file that needs the options with others that do not.
    """
    if source.kind in ("built-in", "log") or not (options.columns or options.template):
        return False
    paths = [part for path in options.paths() for part in _parts(source, path)]
    missing = [path for path in paths if not _exists(source, path)]
    if source.kind == "table":
        return bool(paths) and not missing
    if missing and missing != paths:
        raise InputError(
            f"{source.name} has no column {listing(missing)}, which {options.flags()} names. "
            f"Choose among {listing(source.names(), 40)}."
        )
    if missing:
        notice(f"{source.name} has no column {listing(missing)}, so it is read in the usual way.")
    return not missing


def apply_choices(source: Source, options: ReadOptions) -> Source:
    """Fill each role that the user named, and rename any other column that would claim it."""
    chosen = {
        base_role(role): [part for path in paths for part in _parts(source, path)]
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


def _parts(source: Source, path: str) -> list[str]:
    """Split "a+b" into two columns, unless one column has that very name."""
    return [path] if "+" not in path or _exists(source, path) else path.split("+")


def _cell(fields: dict[str, Any], path: str) -> Any:
    return None if (value := look_up(fields, path)) is MISSING else value


def _values(source: Source, role: str, paths: list[str]) -> list[Any]:
    if len(paths) > 1 and role not in SEVERAL:
        raise InputError(
            f"--columns gives the {role} more than one column. Name one, or build the text from "
            "several with --template."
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
