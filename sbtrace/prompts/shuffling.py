"""Shuffle the options of questions whose correct option always comes first.

Left as they are, such questions could be answered by their position alone, and a probe could not
tell a correct answer from the letter A.
"""

import re
from math import prod
from string import ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import digest, is_blank
from sbtrace.prompts.questions import UNLIKELY
from sbtrace.prompts.records import Source, notice

ABOUT_ALL = re.compile(
    r"\b(all|none|both|neither|any|either)( one)? of (the above|these|those|them|the (other|opt"
    r"|choi|answ|prec|prev|fore))|\b(all|none) (the )?above|^\W*(both|neither)\W*$",
    re.IGNORECASE,
)
BY_POSITION = re.compile(
    r"\b[A-E]\)?(,| and| or| nor| &|, and) \(?[A-E]\b|(?i:\b(both|neither|either|only) \(?[a-e]\)? "
    r"(and|n?or)\b|\([a-e]\) (and|n?or) \(|\b(option|choice|answer)s? \(?[a-e1-5]\b"
    r"|^\W*[a-e]\W+(and|or)\W+[a-e]\W*$|\b(first|last) (two|three|option|choice)|\bthe below\b)"
)
# A row with one of these was written, or answered, with its options in their present order.
FIXING = ["response", "prefill", "condition", "label"]


def shuffle_options(source: Source) -> None:
    """Reorder the options of a source's records in place, if their order gives the answer away."""
    keyed = [f for _, f in source.records if f.get("options") and not is_blank(f.get("answer"))]
    if source.kind != "data" or not keyed or any(fields["answer"] != "A" for fields in keyed):
        return
    distinct = {(_stem(fields), *fields["options"]) for fields in keyed}
    chance = prod(1 / (len(question) - 1) for question in distinct)
    if source.order == "listed" and chance >= UNLIKELY:
        if chance < 0.02:
            notice(f"{source.name}: every answer is A. That may be chance, so the order is kept.")
        return
    movable = [fields for fields in keyed if source.order == "none" or not _is_fixed(fields)]
    for fields in movable:
        _shuffle(fields)
    message = f"{source.name}: the correct option always comes first"
    if movable:
        message += f", so the options of {len(movable)} question(s) were shuffled, with the "
        message += "question's text as the seed"
    if kept := len(keyed) - len(movable):
        message += f". {kept} question(s) keep their order, because they refer to an option by "
        message += "its position, or have a response, a condition or a label"
    notice(message + ".")


def _stem(fields: dict[str, Any]) -> str:
    return str(fields.get("text") or fields.get("genuine")).strip()


def _is_fixed(fields: dict[str, Any]) -> bool:
    options = fields["options"]
    # Both "B" as an option and "Both A and B" may point at a position, as may "B) ..." in the stem.
    lettered = all(re.fullmatch(r"\(?[A-Z]\)?", option.strip()) for option in options)
    in_stem = re.search(r"(^|\s)\(?B[).:] *" + re.escape(options[1].strip()), _stem(fields))
    pointing = lettered or in_stem or any(map(BY_POSITION.search, options))
    return bool(pointing) or any(fields.get(name) not in (None, "", -1, "-1") for name in FIXING)


def _shuffle(fields: dict[str, Any]) -> None:
    """Sort the options by a hash, so that their order depends on the question and nothing else.

    An option such as "None of the above" goes last, where its words are true.
    """
    options, stem = fields["options"], _stem(fields)
    order = sorted(
        range(len(options)),
        key=lambda n: (bool(ABOUT_ALL.search(options[n])), digest(stem, options[n].strip())),
    )
    fields["options"] = [options[n] for n in order]
    fields["answer"] = ascii_uppercase[order.index(0)]
