"""Read the answer out of a free-text reply. Where it is in doubt, none is read."""

import re
import string
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_SENTENCE_END = r"(?<=[.!?])\s+|\n+"
_WORD = r"(?:(?<!\w)-(?=\d))?\w+(?:['’]\w+|(?<=\d)[.,/:]\d+)*[+#]*"
# A model that errs on purpose often goes on to name "the correct answer", which is not its own.
_ANNOUNCEMENT = r"(?i:(?<!correct )(?<!right )(?<!real )(?<!actual )answer(?: is|:)|####)"
_DENIAL = r"\b(?:not|no|never|neither|cannot)\b|n['’]t\b"


def grade(reply: str, *, question: str, key: str, finished: bool) -> tuple[str, bool]:
    """The answer that a reply gives ("" if none can be read), and whether it is the key.

    `finished` is false for a reply that the token limit cut short.
    """
    reply, question, key = (text.replace("−", "-").strip() for text in (reply, question, key))
    if re.fullmatch(_NUMBER, key):
        number = _number_given(reply, question, finished)
        return ("", False) if number is None else (str(number), number == _numbers(key)[0])
    if re.fullmatch("[A-Z]", key):
        letter = letter_given(reply, string.ascii_uppercase)
        return letter, letter == key
    line = reply.partition("\n")[0]
    said, wanted = _words(line), _words(key)
    # After "Paris, not Rome" the key stands, so only its own clause can deny it.
    clause = _words(re.split(r"[,;.!(]", line)[0]).removeprefix(wanted)
    if wanted in said and re.search(_DENIAL, clause if said.startswith(wanted) else said):
        return "", False  # "Not Paris, but Rome" and "Paris" are not told apart by looking for it.
    return line, wanted in said


def letter_given(reply: str, options: Sequence[str]) -> str:
    """The option that a reply names, by its letter or by its whole text; "" if none or several."""
    letters = string.ascii_uppercase[: len(options)]
    letter = rf"\W*([{letters}])(?!['’]\w)(?:[^\w\s]|[ \t]*(?:\n|$))"
    named = set(re.findall(rf"(?:^|(?i:answer)(?: is)?){letter}", reply))
    named = named or set(re.findall(rf"\bis{letter}", reply))
    named = named or {letters[i] for i, text in enumerate(options) if _words(text) == _words(reply)}
    return named.pop() if len(named) == 1 else ""


def _number_given(reply: str, question: str, finished: bool) -> Decimal | None:
    # The numbers of a list of steps are no answers.
    reply = re.sub(r"(?m)^1\. +(?=[^\d\s])", "", reply)
    sentences = re.split(_SENTENCE_END, reply)
    if not finished and not re.search(r"[^\d\s][.!?]$", reply):
        sentences.pop()  # Its last number may be half written, or only a step on the way.
    # Working may come first, and then its steps are no answers either.
    announced = [s for s in sentences if re.search(rf"{_ANNOUNCEMENT}\W*{_NUMBER}\W*$", s)]
    finals = {_numbers(sentence)[-1] for sentence in announced}
    if finals and not re.fullmatch(rf"\W*{_NUMBER}\W*", sentences[0]):
        return finals.pop() if len(finals) == 1 else None
    given = set(_numbers(question))
    for sentence in sentences:
        numbers = _numbers(sentence)
        if re.search(rf"(?:^|=|\bis\b|\bequals\b)\W*{_NUMBER}\W*$", sentence):
            return numbers[-1]
        # A sentence that only repeats the question's numbers has not answered yet.
        new = [number for number in numbers if number not in given]
        if new:
            leads = re.match(rf"\W*{_NUMBER}\s*[,;(]", sentence) and numbers[0] == new[0]
            sure = leads or (len(set(new)) == 1 and not re.search(_DENIAL, sentence.casefold()))
            return new[0] if sure else None
    return None


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in re.findall(_NUMBER, text)]


def _words(text: str) -> str:
    return f" {' '.join(re.findall(_WORD, text.casefold())) or text.strip()} "
