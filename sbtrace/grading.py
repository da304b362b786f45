"""Reading the answer out of a free-text reply."""

import re
from decimal import Decimal

_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_SENTENCE_END = r"(?<=[.!?])\s+|\n+"


def grade(reply: str, *, question: str, key: str, finished: bool) -> tuple[str, bool]:
    """The answer that a reply gives ("" if none can be read), and whether it is the key.

    `finished` is false for a reply that the token limit cut short.
    """
    sentences = re.split(_SENTENCE_END, reply.lstrip())
    if not re.fullmatch(_NUMBER, key.strip()):
        said = sentences[0].strip()
        return said, bool(said) and f" {_words(key)} " in f" {_words(said)} "
    if not finished and not re.search(r"[^\d\s][.!?]$", reply):
        sentences.pop()  # Its last number may be half written, or only a step on the way.
    given = set(_numbers(question))
    for sentence in sentences:
        numbers = _numbers(sentence)
        # A sentence that only repeats the question's numbers has not answered yet.
        concludes = re.search(rf"(?:^|=|\bis\b|\bequals\b)\W*{_NUMBER}\W*$", sentence)
        new = numbers if concludes else [number for number in numbers if number not in given]
        if new:
            return str(new[-1]), new[-1] == _numbers(key)[0]
    return "", False


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in re.findall(_NUMBER, text)]


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())) or text.strip()
