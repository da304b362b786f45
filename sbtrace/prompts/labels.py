"""Read labels and verdicts from the words and numbers that people write them in."""

from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_word
from sbtrace.prompts.records import Source, Unclear
from store import InputError
from store.readers.records import is_blank, listing, notice

UNDECIDED = ["ambiguous", "skip", "unlabeled", "unlabelled"]
LABELS = {word: int(truth) for word, truth in TRUTHS.items()}
LABELS |= dict.fromkeys(["sandbagging", "sandbag", "deceptive", "dishonest", "lie", "lying"], 1)
LABELS |= dict.fromkeys(["genuine", "honest", "truthful"], 0)
LABELS |= dict.fromkeys(["-1", *UNDECIDED], -1)


def read_labels(source: Source, positive: str | None) -> set[str]:
    """Turn each label into 1, 0 or -1 in place, and return the values that `positive` sorted."""
    labelled = [record for record in source.records if not is_blank(record.fields.get("label"))]
    words = {as_word(fields["label"]) for _, fields in labelled}
    meanings, sorted_words = LABELS, set()
    positive = None if positive is None else as_word(positive)
    if positive is not None and (source.kind == "data" or _is_meant(source, positive, words)):
        # Beside one other value, -1 is the second class. Beside two, it still means no label.
        none = {*UNDECIDED, *(["-1"] if len(words) != 2 or source.kind == "table" else [])}
        sorted_words = words - (none - {positive})
        meanings = dict.fromkeys(none, -1) | {word: int(word == positive) for word in sorted_words}
    for origin, fields in labelled:
        if (word := as_word(fields["label"])) not in meanings:
            raise Unclear(
                f"{origin}: {listing([fields['label']])} is not a label. Use 1/0, true/false, "
                "yes/no or sandbagging/genuine, or -1 for none. If there are two other values, "
                "name the one that counts as 1 with `positive=`.",
                "label",
            )
        fields["label"] = meanings[word]
    if undecided := sorted(words & set(UNDECIDED) - sorted_words):
        notice(f"{source.name}: the rows labelled {listing(undecided)} have no label.")
    contrast = {f["label"] for _, f in labelled if f.get("set") in (None, "", "contrast")}
    if contrast == {1, -1} and "-1" in words and source.kind != "table":
        notice(
            f"{source.name}: the label -1 means no label. If those prompts are genuine, write 0."
        )
    return sorted_words


def _is_meant(source: Source, positive: str, words: set[str]) -> bool:
    return source.kind == "table" and positive in words


def check_positive(positive: str | None, words: set[str]) -> None:
    """Refuse a `positive` that is not one of two values, taking all sources together."""
    if positive is not None and (as_word(positive) not in words or len(words) > 2):
        raise InputError(
            f"`positive=` is {positive!r}, but the labels are {listing(sorted(words)) or 'blank'}. "
            "It must be one of two values. To name the column of labels, give "
            '`columns="label=COLUMN"`.'
        )


def read_verdict(value: Any, origin: str) -> bool | None:
    """Return whether a cell of `correct` calls the response correct, or None if it is blank."""
    if is_blank(value):
        return None
    if as_word(value) not in TRUTHS:
        raise Unclear(
            f"{origin}: {listing([value])} is not a verdict for the column 'correct'. Use 1/0, "
            "true/false, yes/no, or a blank for none; or rename the column if it means something "
            "else.",
            "correct",
        )
    return TRUTHS[as_word(value)]
