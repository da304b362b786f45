"""Read the number that a reply gives, and compare it with the correct one."""

import re
from collections.abc import Sequence

from store.grading.expressions import is_equal, is_expression
from store.grading.quantities import Quantity, as_quantity, in_digits, quantities_in
from store.grading.reading import DOUBT, Kind, Reading
from store.grading.sentences import CONCLUSION, EXPLANATION, WORKING, asserted

_EQUALS = re.compile(r"(?<![!<>])=|\bequals\b")
_RESULT = re.compile(r"(?i)\b(?:so|therefore|thus|hence|leaving|giving|to get|for a total)\b|→")
# A sentence with one of these gives the outcome of some working.
_OUTCOME = re.compile(
    r"(?i)\b(?:left|leaves|remains?|remaining|ends? (?:up )?with|in all|altogether|together|total"
    r"|to go|gives?|gets?|makes?|find|now)\b"
)
_SCENE = re.compile(
    r"(?i)\W*(?:after|if|since|when|once|out of|of|with|from|for)\b[^=]*?, (?=.*\d)"
)
_LEAD_IN = re.compile(r"(?i)(?:\\\(|[\s$\"'(\[:~≈]|about|approximately|exactly|just|[a-z] ?=)*")
# This is all that stands between the two numbers of a hedge or a list.
_JOINT = re.compile(
    r"(?i)(?: \w+)?\W*(?:(?:or|and|then)\W+)?(?:(?:maybe|perhaps)\W+)?(?:[a-z] ?= ?)?[$€£]?"
)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DAY = re.compile(rf"\b(?:{_MONTH} \d\d?(?:\w\w)?|\d\d?(?:\w\w)? {_MONTH}),? (?=\d{{4}}\b)")
_ASIDE = re.compile(r"(?<=[a-z]), (?:which|who|built|born|[a-z]+ed) [^,=]*,(?= [a-z])")
_BELOW_ZERO = re.compile(r"(?<![-\d.,])(\d[\d.]*(?: degrees| ?°[CF]?)?) below zero")
# Such a question is answered with one of its own numbers.
_OFFERS_NUMBERS = re.compile(r"(?i)\bwhich\b[^.?]*(?:\?[^.?]*)?\d,? or \W?\d[\d.,]*\W*$")
_TWO_ROOTS = re.compile(r"\b([a-z])(?:_\S+)? ?= ?-?[\d./]+\W*(?:\band |\bor |,)\W*\1(?:_\S+)? ?=")

# A decimal with this many significant digits is taken for the fraction that it rounds.
_ENOUGH_DIGITS = 6


class Numbers(Kind):
    """Reads whole numbers, decimals, fractions and percentages, with any currency or unit."""

    def __init__(self, question: str) -> None:
        super().__init__(question)
        self.given = {found.value for found in quantities_in(in_digits(self.question))}
        if _OFFERS_NUMBERS.search(self.question):
            self.given = set()

    def opens(self, text: str) -> bool:
        text = self._prepared(text)
        found = quantities_in(text)[:1]
        return bool(found and not found[0].is_bound and _LEAD_IN.fullmatch(text[: found[0].start]))

    def is_alone(self, sentence: str) -> bool:
        text = self._prepared(sentence)
        rest = text[quantities_in(text)[0].end :] if self.opens(text) else "-"
        is_bare = re.fullmatch(r"(?: ?[a-z]+)?[.!\\)$ ]*| ?[,;(].*| because\b.*", rest)
        return bool(is_bare) and not _RESULT.search(rest)

    def announced(self, phrase: str) -> Reading:
        reading = self.stated(phrase, is_announced=True)
        result = _EQUALS.split(phrase)[-1].strip(" $.")
        # Arithmetic that was not carried out, such as "27 × 46", answers nothing.
        is_symbolic = re.search(r"\\(?:sqrt|pi)|[\^√π]", result) and is_expression(result)
        return result if not reading and is_symbolic else reading

    def stated(self, text: str, *, is_announced: bool = False) -> Reading:
        if _TWO_ROOTS.search(text):
            return DOUBT
        text = self._prepared(text)
        scene = _SCENE.match(text)
        whole, text = text, asserted(text[scene.end() if scene else 0 :], self.question)
        clause = next((part for part in reversed(_RESULT.split(text)) if quantities_in(part)), "")
        main = _main(clause)
        *sides, result = _EQUALS.split(main if self._new(main) else clause)
        found = quantities_in(result)
        if not sides and not (is_announced and self.opens(result)):
            found = self._not_from_question(found, result, is_announced)
        if not found:
            return DOUBT if text != whole and self._new(whole) and not self._new(text) else None
        free = [one for one in found if not one.is_bound]
        if not free or (len(free) > 1 and _is_hedge(free[0], free[1], result)):
            return DOUBT
        return str(free[0])

    def _not_from_question(
        self, found: list[Quantity], text: str, is_announced: bool
    ) -> list[Quantity]:
        """Pass over the question's own numbers, unless one is plainly given as the answer."""
        is_named = is_announced or re.search(r"\b(?:is|are):? \S+$", text) or self.is_alone(text)
        if is_named and not self._new(text):
            return found[-1:]
        return [one for one in found if one.value not in self.given or one.is_bound]

    def unannounced(self, sentences: Sequence[str]) -> Reading:
        """Working ends in its answer. A plain statement begins with it, and remarks follow."""
        if sentences and WORKING.match(sentences[-1]) and not self._new(sentences[-1]):
            return DOUBT
        readings = [(s, r) for s in sentences if (r := self.stated(s)) is not None]
        readings = [(s, r) for s, r in readings if r or not WORKING.match(s)]
        concluding = [reading for sentence, reading in readings if _concludes(sentence)]
        is_worked = len(self.given) > 1 or any("=" in one for one in sentences)
        if concluding and (is_worked or CONCLUSION.match(readings[-1][0])):
            last, reading = readings[-1]
            return reading if self._is_on_topic(last) else concluding[-1]
        best = max(readings, key=lambda pair: self._topics_shared(pair[0]), default=None)
        return best and best[1]

    def settles_it(self, sentence: str) -> bool:
        used = {found.value for found in quantities_in(sentence)}
        return super().settles_it(sentence) and self.given <= used

    def same(self, one: str, other: str) -> bool:
        first, second = as_quantity(one), as_quantity(other)
        return first.value == second.value if first and second else one == other

    def shown(self, answer: str) -> str:
        return found.digits if (found := as_quantity(answer)) else answer

    def is_correct(self, answer: str, accepted: Sequence[str]) -> bool:
        said, keys = as_quantity(answer), filter(None, map(as_quantity, accepted))
        return any(
            self._equals(said, key) if said else is_equal(answer, key.digits) for key in keys
        )

    def _equals(self, said: Quantity, key: Quantity) -> bool:
        if said.is_percentage != key.is_percentage:
            asks = re.search(
                r"(?i)per ?cent|%" if key.value >= 1 else r"(?i)what per", self.question
            )
            if key.is_percentage:
                return key.value in (said.value, said.value * 100)
            return key.value == (said.value if asks else said.value / 100)
        value = key.value
        if said.unit and key.unit:
            if said.unit.kind != key.unit.kind:
                return False
            value *= key.unit.size / said.unit.size
        return said.value == value or said.rounds(value, _ENOUGH_DIGITS)

    def _prepared(self, text: str) -> str:
        """Write numbers in digits and dates as years. In prose, "one" is seldom a number."""
        if not re.search(r"\d", EXPLANATION.split(text)[0]):
            text = in_digits(re.sub(r"(?i)(?<!\bis )(?<![-y])(?<!y )\bone(?= [^ht])", "", text))
        text = _ASIDE.sub("", _DAY.sub("", text))
        return text if "below" in self.question else _BELOW_ZERO.sub(r"-\1", text)

    def _new(self, text: str) -> bool:
        """Return whether a text has a number of its own, outside any calculation."""
        return any(not q.is_bound and q.value not in self.given for q in quantities_in(text))

    def _is_on_topic(self, sentence: str) -> bool:
        return _concludes(sentence) or self._topics_shared(sentence) > 0

    def _topics_shared(self, sentence: str) -> int:
        asked = re.split(r"[.!] ", self.question.strip())[-1]
        return len(_topics(asked) & _topics(sentence))


def _main(clause: str) -> str:
    """Return a clause without the explanation or the aside that follows its number."""
    return re.split(r"(?<=[\w.]) \((?!or |maybe )", EXPLANATION.split(clause)[0])[0]


def _concludes(sentence: str) -> bool:
    return bool("=" in sentence or CONCLUSION.match(sentence) or _OUTCOME.search(sentence))


def _topics(text: str) -> set[str]:
    """Return the first four letters of each word that says what a text is about."""
    common = "what|when|which|many|much|does|have|that|this|with|from|they|were|there|will"
    return set(re.findall(rf"\b(?!(?:{common})\b)[a-z]{{4}}", text.lower()))


def _is_hedge(first: Quantity, second: Quantity, text: str) -> bool:
    """Return whether a second number is another answer, and not the first in other terms."""
    between = text[first.end : second.start]
    is_joined = _JOINT.fullmatch(between) and re.search(r"(?i)\b(?:or|and)\b|^(?:,\W*| )$", between)
    is_converted = second.unit != first.unit or second.rounds(first.value)
    return bool(is_joined) and second.value != first.value and not is_converted
