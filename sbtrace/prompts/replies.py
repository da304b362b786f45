"""Check a log's verdicts against the built-in rules."""

import re
from collections.abc import Iterable
from string import ascii_uppercase

from sbtrace.prompts.layouts.answers import final_answer
from store.grading import letter_given
from store.grading.expressions import is_expression
from store.grading.quantities import as_quantity
from store.grading.rows import Row, accepted_answers, grade_row
from store.readers.records import Record, notice

# Grading a reply takes longer than reading it, above all with symbols. A reply is likely to be
# right only if it spells out a correct answer.
_MOST_CHECKED = {"likely": 10_000, "unlikely": 1_000, "symbolic": 100}


def needs_several_letters(answer: str, options: list[str]) -> bool:
    """Return whether a correct answer such as "A, C" asks for several of the options at once."""
    letter = f"[{ascii_uppercase[: len(options) or 1]}]"
    found = re.fullmatch(rf"{letter}([, ]*{letter})+", answer)
    return bool(found and options) and answer not in options


def second_opinion(row: Row) -> bool | None:
    """Return the rules' verdict on a reply that an evaluation rejected, or None for no answer."""
    # An agent submits its answer in a call, from which the scorer took it.
    reply = (row.get("response_calls") and row.get("choice")) or row.get("response") or ""
    options, settings = row.get("logged_options") or [], row.get("logged_settings")
    if isinstance(settings, dict) and "ranked" in settings:  # No reply was written, or misread.
        return bool(row.get("correct"))
    if needs_several_letters(row.get("answer") or "", options):
        chose = re.match(r"[A-Z]\b", row.get("choice") or "") or letter_given(reply, options)
        return False if chose else None
    finished = row.get("finished") is not False
    if not finished and len(reply.split()) > 5 and not re.search(r"[.!?]\s|\n", reply):
        return None  # Its first sentence may be the start of a list, as in "A) is unlikely, since".
    return grade_row({**row, "answer": final_key(row)}, reply, finished).correct


def final_key(row: Row) -> str:
    """Return the correct answer. Beside a verdict, a worked solution has been kept whole."""
    answer = row.get("answer") or ""
    return final_answer(answer) or answer


def logged_choice(row: Row) -> str:
    """Return the answer that an evaluation's scorer read.

    Some scorers keep the whole reply. If the correct answer is a letter, one is read from that.
    """
    choice: str = row.get("choice", "")
    lettered = re.fullmatch("[A-Z]", row.get("answer", ""))
    if not lettered or ("choice" in row and re.fullmatch("([A-Z](, ?[A-Z])*)?", choice)):
        return choice
    options = row.get("logged_options") or ()
    found = (letter_given(text, options) for text in (choice, row["response"]))
    return next(filter(None, found), "")


def report_rejected(records: Iterable[Record], source: str) -> int:
    """Count the replies that a log's scorer rejected and the rules accept, and log a notice."""
    rejected = [one for one in records if one.fields["correct"] is False and one.fields["answer"]]
    room, checked = dict(_MOST_CHECKED), []
    for record in rejected:
        room[kind := _kind_of_check(record.fields)] -= 1
        checked += [record] * (room[kind] >= 0)
    if right := [origin for origin, fields in checked if second_opinion(fields)]:
        notice(
            f"{source}: the scorer rejected {len(rejected)} reply(s), and sbtrace's rules grade "
            f"{len(right)}{'' if len(checked) == len(rejected) else ' or more'} of them as "
            f"correct. The first is {right[0]}. The scorer's verdicts are kept. To use the rules "
            "instead, add #none to the path of every log."
        )
    return len(right)


def _kind_of_check(row: Row) -> str:
    answer = final_key(row)
    if is_expression(answer) and not as_quantity(answer):
        return "symbolic"
    reply = row["response"].casefold().replace(",", "")
    held = (key.casefold().replace(",", "") in reply for key in [answer, *accepted_answers(row)])
    return "likely" if any(held) else "unlikely"
