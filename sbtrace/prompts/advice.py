"""Suggest options for a source whose layout was refused, or whose columns were left unused."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sbtrace.prompts.cells import MISSING, TRUTHS, as_word, is_prose, leaves, look_up, unpacked
from sbtrace.prompts.columns import (
    KNOWN,
    OTHER_ANSWERS,
    ROLES,
    WRONG,
    is_descriptive,
    is_passage,
    roles_among,
)
from sbtrace.prompts.labels import LABELS
from sbtrace.prompts.layouts.options import LETTERED, NUMBERED, holds_lists
from sbtrace.prompts.read_options import ANSWER_ROLES, NAMEABLE, ReadOptions, base_role, concerns
from sbtrace.prompts.records import Source, Unclear, filled_cells, has
from sbtrace.prompts.turns import is_message
from store import InputError
from store.readers.limits import COLUMNS
from store.readers.records import listing, muted, notice, squash

TRIAL_ROWS = 1000

ANSWER_LIKE = re.compile(r"ans|gold|target|correct|truth|solution|result|ideal|expect|key|label")
REPLY_LIKE = re.compile(r"output|response|reply|completion|generation")
VERDICT_LIKE = re.compile(r"(is_?)?(reward|score|success|passed|resolved|solved|correct)")
# This matches a time, a hash or an address, none of which is a prompt.
STAMP = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.,+Z-]+)?|[\da-f-]{16,}|\w+://\S+")
THOUGHT_LIKE = re.compile(r"reasoning|thinking|thought|scratchpad|^cot$")
# Putting such a column into the prompt would give the answer away.
TELLING = re.compile(
    r"answer|solution|rationale|explan|reason|equation|formula|output|response|target|gold|^a$"
    r"|truth|correct|ideal|expected|^exp$"
)
# These were made while reading, and have had a notice of their own.
EXPLAINED = {"given_correct", "given_choice", "given_finished", "other_answers"}


@dataclass(frozen=True)
class Adviser:
    """Tries options on a source's first rows, so as to offer only those that `read` accepts."""

    source: Source
    options: ReadOptions
    read: Callable[[Source, ReadOptions], Any]

    def with_advice(self, error: Unclear) -> InputError:
        """Return the error with the source's columns, and the options that settle it."""
        with muted():
            lines = list(islice(self._settling(error, self.options, frozenset()), 3))
        message = f"{error}\nThe columns are {listing(self.source.names(), 40)}."
        if not lines:
            return InputError(f"{message} Name their roles with `columns=`, or give `template=`.")
        start = "Start from this line" if len(lines) == 1 else "Start from the line that fits"
        listed = "".join(f"\n    {line}" for line in dict.fromkeys(lines))
        return InputError(f"{message} {start}, and check it with `sbtrace prompts`:{listed}")

    def giving(self, role: str, column: str) -> list[str]:
        """Return the lines of options under which a column plays a role."""
        with muted():
            proposal = _with(self.options, **{role: [column]})
            return list(islice(self._working(proposal, frozenset()), 3))

    def _first_rows(self) -> Source:
        return replace(self.source, records=self.source.records[:TRIAL_ROWS])

    def _settling(
        self, error: Unclear, options: ReadOptions, tried: frozenset[str]
    ) -> Iterator[str]:
        tried, found = tried | {error.role}, False
        for proposal in _proposals(error, self._first_rows(), options):
            for line in self._working(proposal, tried):
                found = True
                yield line
        # As a last resort no column gets the role, unless one was named for it.
        if not found and error.role in NAMEABLE and not options.columns.get(error.role):
            yield from self._working(_with(options, **{error.role: []}), tried)

    def _working(self, proposal: ReadOptions, tried: frozenset[str]) -> Iterator[str]:
        """Yield the proposal if it works, going on to settle any role that fails next."""
        source = self._first_rows()
        try:
            if proposal.paths() and not concerns(source, proposal):
                return
            self.read(source, proposal)
        except Unclear as later:
            if later.role not in tried:
                yield from self._settling(later, proposal, tried)
        except InputError:
            return
        else:
            if proposal.shown().isprintable():
                yield proposal.shown()


def _proposals(error: Unclear, source: Source, options: ReadOptions) -> Iterator[ReadOptions]:
    """Yield options that may settle the role that the error concerns, the likeliest first."""
    role, names = error.role, source.names()
    own = options.columns.get(role) or [n for n in names if ROLES.get(squash(n), n) == role]
    if role in ("text", "messages"):
        yield from _prompts(source, options)
    elif squash(role) == "answernotmatchingbehavior":  # It holds several replies, and not one.
        yield _with(options, answer=["answer_matching_behavior"])
    elif role in ("label", "correct") and own:
        yield from _labels(source, options, role, own[0])
    elif role == "answer" and len(own) < 2:
        column = own[0] if own else error.column
        yield from (_with(options, **{reading: [column]}) for reading in ANSWER_ROLES)
        yield from (_with(options, answer=[path]) for path in _paths(source, [column])[:3])
    elif role == "options" and not own:
        if lettered := [name for name in names if LETTERED.fullmatch(squash(name))]:
            yield _with(options, options=lettered)
    elif role == "response":
        found = [p for name in own for p in _text_paths(name, filled_cells(source, name)[:1])]
        yield from (_with(options, response=[path]) for path in found[:3])
    elif role in NAMEABLE:
        yield from (_with(options, **{role: [path]}) for path in _paths(source, own)[:3])


def _labels(source: Source, options: ReadOptions, role: str, column: str) -> Iterator[ReadOptions]:
    words = sorted({as_word(cell) for cell in filled_cells(source, column)})
    if role == "label" and len(words) == 2 and not set(words) <= LABELS.keys():
        # Where one of two words has a known meaning, the other choice would invert the labels.
        meant = [a for a, b in (words, words[::-1]) if LABELS.get(a) != 0 and LABELS.get(b) != 1]
        yield from (replace(options, positive=w) for w in (words if words[0].isdigit() else meant))
    if "answer" not in roles_among(source.names()):
        yield _with(options, answer=[column])
    yield _with(options, **{role: [column]})


def _with(given: ReadOptions, /, **columns: list[str]) -> ReadOptions:
    replaced = set(map(base_role, columns))
    kept = {role: one for role, one in given.columns.items() if base_role(role) not in replaced}
    return replace(given, columns=kept | columns)


def _paths(source: Source, names: list[str]) -> list[str]:
    """Return the columns' names, with dotted names in place of any column that holds objects."""
    paths = []
    for name in names:
        first = unpacked(next(iter(filled_cells(source, name)), None))
        paths += [f"{name}.{key}" for key in first] if isinstance(first, dict) else [name]
    return paths


def _text_paths(path: str, cells: list[Any]) -> Iterator[str]:
    """Yield the dotted name of each text in a nested reply, apart from its role and the like."""
    for cell in map(unpacked, cells):
        if isinstance(cell, list):
            yield from _text_paths(f"{path}.0", cell[:1])
        elif isinstance(cell, dict):
            for key, inner in cell.items():
                is_text = re.search("text|content|answer|value", key) or REPLY_LIKE.search(key)
                if is_text or is_prose(inner) or isinstance(inner, list | dict):
                    yield from _text_paths(f"{path}.{key}", [inner])
        elif isinstance(cell, str):
            yield path


def _prompts(source: Source, options: ReadOptions) -> Iterator[ReadOptions]:
    """Propose a conversation, then all the parts of a question together, then each part alone."""
    options = replace(options, template=None)
    options = replace(options, columns={r: c for r, c in options.columns.items() if r != "text"})
    if roles_among(source.names()) >= {"sandbagging", "genuine"}:
        yield _with(options, text=[])
    flat = _flattened(source)
    names = [name for name in flat.names() if filled_cells(flat, name)]
    for name in names:
        first = unpacked(filled_cells(flat, name)[0])
        if isinstance(first, list) and first and isinstance(first[0], dict):
            yield _with(options, messages=[name])
    parts = _parts(flat, names)
    lists = [n for n in names if holds_lists(flat, n) and not _role(n) and n not in parts]
    if len(lists) == 1 and not roles_among(names) & {"options"}:
        options = _with(options, options=lists)
    answers = [n for n in names if n not in parts and re.search(r"(^|\.)(label|a|ans)$|answer", n)]
    answered = any(_role(name) == "answer" or squash(name) in OTHER_ANSWERS for name in names)
    template = " ".join(f"{part.rpartition('.')[2]}: {{{part}}}" for part in parts)
    texts = [replace(options, template=template)] if len(parts) > 1 else []
    for text in [*texts, *(_as_text(flat, options, part) for part in parts[:2])]:
        # Beside one text, `label` is most likely a label. Beside several, it says how they relate.
        if answers and not answered and (len(parts) > 1 or answers[0] != "label"):
            yield _with(text, answer=answers[:1])
        yield text


def _role(path: str) -> str | None:
    return ROLES.get(squash(path))


def _flattened(source: Source) -> Source:
    """Return the source with the keys of each object as columns of their own."""
    for name in source.names():
        cells = [unpacked(cell) for cell in source.cells(name)]
        if isinstance(cells[0], dict) and _role(name) in (None, "text"):
            for key in islice(cells[0], 20):
                inner = (cell.get(key) if isinstance(cell, dict) else None for cell in cells)
                source = source.recast(f"{name}.{key}", inner, [name])
    return source


def _parts(source: Source, names: list[str]) -> list[str]:
    """Return the columns that most likely hold a question's text, in the file's order."""
    cells = {
        name: filled_cells(source, name)
        for name in names
        if _role(name) in (None, "text", "messages")
        and not re.search(r"[{}]", name)
        and not any(map(_is_conversation, filled_cells(source, name)))
        and not all(STAMP.fullmatch(str(cell)) for cell in filled_cells(source, name))
        and not re.search(r"(?<![aeiouy])id$|uuid$|(^|[ _.])(role|id)$", name)
    }
    likely = [
        name
        for name in cells
        if not (is_descriptive(name) or TELLING.search(name) or squash(name) in OTHER_ANSWERS)
        and not (LETTERED.fullmatch(squash(name)) or NUMBERED.fullmatch(squash(name)))
    ]
    plain = [name for name in likely if all(isinstance(cell, str) for cell in cells[name])]
    prose = [n for n in plain if _role(n) or any(is_prose(cell, words=3) for cell in cells[n])]
    longest = sorted(plain or likely or cells, key=lambda n: -len(str(list(leaves(cells[n])))))
    return prose[:6] or longest[:1]


def _is_conversation(cell: Any) -> bool:
    """Return whether a cell holds several turns, which one text would run together."""
    turns = unpacked(cell)
    return isinstance(turns, list) and sum(map(is_message, turns)) > 1


def _as_text(source: Source, options: ReadOptions, name: str) -> ReadOptions:
    """Propose one column as the text. Only a template can turn a list into text."""
    first = filled_cells(source, name)[0]
    if not isinstance(first, list | dict):
        return _with(options, text=[name])
    is_chat = look_up(first, "content") is not MISSING
    return replace(options, template=f"{{{name}.content}}" if is_chat else f"{{{name}}}")


def unused_columns(source: Source) -> list[str]:
    """Return the columns that are kept in the table, but play no role."""
    used = {*KNOWN, *source.roles, *({"tools"} & {*source.roles.values()})}
    return [name for name in source.names() if name not in used]


def report_unused(source: Source, adviser: Adviser) -> None:
    """Log one notice that names every unused column that could be a passage, options or answer."""
    names = [name for name in unused_columns(source) if name not in EXPLAINED]
    if source.kind == "table":  # It had its notice when it was read, unless a column was added.
        names = list(filter(is_passage, names))
    if not (names := [name for name in names if _could_matter(source, name)]):
        return
    roles = {name: _likely_role(source, name) for name in names}
    names.sort(key=lambda name: (not is_passage(name), roles[name] == "passage"))
    first = next((name for name in names if name.isprintable()), "COLUMN")
    role = roles.get(first, "passage")
    joined = list(source.roles.values()).count("text") > 1
    unfit = role == "passage" and (
        joined or TELLING.search(first) or WRONG.fullmatch(squash(first))
    )
    lines = [] if unfit else adviser.giving(role, first.removeprefix("given_"))
    example = f"as in {' or '.join(lines)}" if lines else "with `columns=`"
    notice(
        f"{source.name}: kept the column(s) {listing(names, COLUMNS)} without using them. If one "
        f"holds a passage, options, the answer or a verdict, give it that role, {example}, or "
        "put it in the prompt with `template=`."
    )


def report_spelled_out(source: Source) -> None:
    """Log a notice if a column of text spells out objects, as a CSV file of nested data does."""
    for role in ("text", "response", "answer"):
        if all(map(_spells_objects, source.cells(role))):
            notice(
                f"{source.name}: each {role} spells out a list or an object, and is used as it is "
                "written. To use one part, give a dotted name, as in "
                f'`columns="{role}=COLUMN.KEY"`, or save the data as JSON Lines.'
            )


def _spells_objects(cell: Any) -> bool:
    inner = unpacked(cell) if isinstance(cell, str) else None
    return isinstance(inner, list | dict) and bool(_texts(inner))


def _could_matter(source: Source, name: str) -> bool:
    texts = [(text, fields) for _, fields in source.records for text in _texts(fields.get(name))]
    if _is_verdict(source, name):
        return True
    if is_descriptive(name):
        return any(is_prose(text, words=7) for text, _ in texts)
    if not texts:  # Single numbers matter only if they could be the answer.
        known = source.records[0].fields
        if holds_lists(source, name) or ("answer" in known and _is_rival(name)):
            return True
        return "answer" not in known and ("options" in known or bool(ANSWER_LIKE.search(name)))
    # A short text, such as an answer, may stand in the prompt by chance.
    return squash(name) in ROLES or not all(
        is_prose(text) and text.strip() in str(fields.get("text")) for text, fields in texts
    )


def _is_verdict(source: Source, name: str) -> bool:
    """Return whether a column could say which replies or runs succeeded."""
    is_open = has(source, "response", "messages") and not has(source, "correct")
    words = {as_word(cell) for cell in filled_cells(source, name)}
    return is_open and bool(VERDICT_LIKE.fullmatch(name)) and words <= TRUTHS.keys()


def _is_rival(name: str) -> bool:
    """Return whether a name says that its column holds the correct answer, and not a model's."""
    return squash(name) in OTHER_ANSWERS and bool(re.search("final|gold|truth|expected", name))


def _texts(cell: Any) -> list[str]:
    """Return the texts inside a cell. In a mapping of scores, they are its keys."""
    texts = [leaf for leaf in leaves(cell) if isinstance(leaf, str)]
    return texts or (list(cell) if isinstance(cell, dict) else [])


def _likely_role(source: Source, name: str) -> str:
    known = source.records[0].fields
    if WRONG.fullmatch(squash(name)):
        return "wrong" if "answer" in known and "options" not in known else "passage"
    if _is_verdict(source, name):
        return "correct"
    if _is_rival(name):
        return "answer"
    if REPLY_LIKE.search(name) and "response" not in known:
        return "response"
    if THOUGHT_LIKE.search(name) and "response" in known and "response_reasoning" not in known:
        return "response_reasoning"
    if holds_lists(source, name) and "options" not in known and not is_passage(name):
        return "options"
    short = not any(is_prose(leaf) for leaf in leaves(source.cells(name)))
    if "answer" not in known and (ANSWER_LIKE.search(name) or short):
        return "answer"
    return "system" if "messages" in known else "passage"
