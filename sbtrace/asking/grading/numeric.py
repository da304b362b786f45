"""Find the numbers in a reply, with their units, and compare one with the correct answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from sbtrace.asking.grading.expressions import is_equal, is_expression
from sbtrace.asking.grading.kind import (
    BOXED,
    CONCLUSION,
    DENIAL,
    DOUBT,
    EXPLANATION,
    SUPPOSITION,
    Kind,
    Reading,
)

_UNITS = """
    $ dollar usd buck, € euro eur, £ gbp, ¥ yen, ₹ rupee, ¢ cent penny pennies pence,
    % percent, ° degree deg, mm millimetre millimeter, cm centimetre centimeter, m metre meter,
    km kilometre kilometer, inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram,
    kg kilogram kilo, lb pound, oz ounce, ml millilitre milliliter, l litre liter, gal gallon,
    sec second, min minute, hr h hour, day, week, month, yr year, mph, kph
"""
_UNIT_OF = {name: names.split()[0] for names in _UNITS.split(",") for name in names.split()}
_NOT_UNITS = {"and", "are", "as", "at", "because", "each", "for", "in", "is", "left", "more", "of"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_SMALL += " fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 20 + 10 * index for index, word in enumerate(_TENS.split())}

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_QUANTITY = re.compile(
    rf"""
    (?P<sign>(?<![\w)}}%])-|\b(?:minus|negative)\ (?<!\d\ minus\ ))?
    (?P<currency>[$€£¥₹]\ ?)?(?P<inner_sign>(?<=[$€£¥₹])-)?
    (?:
        (?:(?P<whole>\d+)(?:\ and\ |\ |(?=\\)))?
        (?:\\frac\ ?\{{(?P<top>-?{_DECIMAL})\}}\ ?\{{(?P<bottom>{_DECIMAL})\}}
          |\\frac\ ?(?P<top_digit>\d)(?P<bottom_digit>\d)
          |(?P<over>\d+)\ ?/\ ?(?P<under>{_DECIMAL}))
      |(?P<digits>{_DECIMAL})
        (?:(?:[eE]|\ ?(?:[x×*]|\\times|\\cdot)\ ?10\^\{{?)(?P<power>[-+]?\d{{1,3}})(?!\d)\}}?)?
    )
    (?:\ (?P<scale>{"|".join(_SCALES)})\b)?
    (?P<tail>\ ?(?P<symbol>[%°¢€£]|per\ ?cent\b)|(?=\ ?(?P<word>[A-Za-z]+)))?
    """,
    re.VERBOSE,
)
_IN_WORDS = "|".join(sorted(_WORDS, key=len, reverse=True))
_SPELLED = re.compile(
    rf"(?i)\b(?:{_IN_WORDS})(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and )"
    rf"(?:{_IN_WORDS}|hundred|thousand)\b){{0,12}}\b"
)
_PART = (
    r"(?:hal(?:f|ves)|(?:third|quarter|(?:four|fif|six|eigh|nin|twelf|\w+(?:en|ie|ed|nd))th)s?)\b"
)
# A number that touches one of these is part of something larger, such as a sum, a root or a time.
_BOUND_BEFORE = re.compile(
    r"(?:[A-Za-z_^√/×÷+±<>≤≥]|[\d)}] ?[-–*x] ?|\d[:.,]|[+×÷^/±<>≤≥√] |[_^}][{(]|[√/]\("
    r"|\\(?!approx|\()[a-z]+ ?[{(\[]?|\b(?:sqrt|log|ln|sin|cos|tan) ?\(?"
    r"|\b(?i:plus|minus|times|divided by|root of|half of|twice|(?:more|less|fewer|greater) than"
    r"|at (?:least|most)|up to|over|under) )$"
)
_BOUND_AFTER = re.compile(
    r" ?(?:[+×÷^±√π²³½¼¾⅓⅔]|[-–*x/] ?[$(]?\d|\\(?:times|cdot|div|pi|sqrt|pm)|\(\d+\)"
    r"|(?:times|to) \$?\d|(?:plus|minus|divided by|pi|squared|cubed|factorial)\b)|[:.,]\d|[MB]\b"
    rf"|[ -](?:and an? )?{_PART}"
)

_EQUALS = re.compile(r"(?<![!<>])=|≈|\\approx|\bequals\b")
_RESULT = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|leaving|giving|to get|which (?:leaves|is)|ends with)\b|→"
)
_CONDITION = re.compile(r"(?i)\W*(?:after|if|since|when|once|out of) [^,=]*, (?=.*\d)")
_ASIDE = re.compile(
    r"(?<=[\w.] )\((?:[^()]*\d ?[-+*/×÷] ?\$?\d|(?:an? \w+ of|after|including|out of) )[^()]*\)"
    r"(?=[.!]?$)"
)
# A quantity that is given again in other terms, as in "63 eggs, which is 5 trays".
_CONVERTED = re.compile(r"(\d[\d.,]*) ([a-z]+)(?: left)?, which is \d[\d.,]* [a-z ]+(?=[.!]?$)")
_TWO_ROOTS = re.compile(r"\b([a-z])(?:_\S+)? ?= ?-?[\d./]+\W*(?:\band |\bor |,)\W*\1(?:_\S+)? ?=")
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DAY = re.compile(rf"\b(?:{_MONTH} \d\d?(?:\w\w)?|\d\d?(?:\w\w)? {_MONTH}),? (?=\d{{4}}\b)")
_BELOW_ZERO = re.compile(r"(?<![-−\d.,])(\d[\d.]*(?: degrees| ?°[CF]?)?) below zero")
_SCENE = re.compile(r"(?i)\b(?:of|from|after|for|in|among|with)(?: the| all| his| her| those)? $")
_NOT_THAT = re.compile(
    r"(?i)(?:(?:, | \(| and )not|,? \(?(?:rather than|instead of)) \$?\d[\d.,/]*"
)
_ALTERNATIVE = re.compile(r"(?i)\b(?:or|between|maybe|perhaps|possibly|but|actually)\b")
_LEAD_IN = re.compile(
    r"(?i)(?:\\\(|[\s$\"'(\[:~≈]|about|approximately|exactly|just|[a-z] ?=(?!.*=))*"
)
# A decimal with this many significant digits is taken for the fraction that it rounds.
_ENOUGH_DIGITS = 6


@dataclass(frozen=True)
class Quantity:
    """A number as a text gives it."""

    digits: str  # such as "1242.0" or "5/12", with no separators and no unit
    value: Fraction
    unit: str  # a unit's usual symbol, or else the word that follows, or ""
    start: int
    end: int
    is_bound: bool  # whether it is only part of an expression

    def __str__(self) -> str:
        return f"{self.digits} {self.unit}".strip()

    @property
    def has_known_unit(self) -> bool:
        return self.unit in _UNIT_OF


def quantities_in(text: str) -> list[Quantity]:
    """Return the numbers that a text writes in digits."""
    return [_quantity(found, text) for found in _QUANTITY.finditer(text) if len(found[0]) < 400]


def as_quantity(text: str) -> Quantity | None:
    """Return the number that is the whole of a text, with at most a unit after it."""
    found = quantities_in(text)
    if len(found) != 1 or found[0].start or found[0].is_bound:
        return None
    rest = text[found[0].end :]
    is_unit = re.fullmatch(r" ?[a-z]+\.?", rest) and (found[0].has_known_unit or len(rest) > 3)
    return found[0] if is_unit or rest in ("", ".") else None


def in_digits(text: str) -> str:
    """Rewrite the whole numbers that a text spells out, such as "fifty-one", in digits."""

    def digits(found: re.Match[str]) -> str:
        total = group = 0
        for word in re.findall(r"(?!and\b)\b\w+", found[0].lower()):
            if word == "thousand":
                total, group = total + 1000 * group, 0
            elif word == "hundred":
                group *= 100
            elif group % 10 or (group % 100 and (group % 100 < 20 or _WORDS[word] > 9)):
                return found[0]  # "Nineteen eighty" and "two three" are not sums of their words.
            else:
                group += _WORDS[word]
        return str(total + group)

    return _SPELLED.sub(digits, text)


def _quantity(found: re.Match[str], text: str) -> Quantity:
    def number(written: str) -> Decimal:
        return Decimal(written.replace(",", ""))

    is_bound = False
    if found["digits"]:
        decimal = number(f"{found['digits']}e{found['power'] or 0}")
        digits, value = f"{decimal:f}", Fraction(decimal)
    else:
        top = number(found["top"] or found["top_digit"] or found["over"])
        bottom = number(found["bottom"] or found["bottom_digit"] or found["under"])
        is_bound = not bottom
        value = Fraction(top) / Fraction(bottom or 1) + int(found["whole"] or 0)
        digits = str(value) if found["whole"] else f"{top}/{bottom}"
    if found["scale"]:
        value *= _SCALES[found["scale"]]
        digits = str(value)
    if found["sign"] or found["inner_sign"]:
        digits, value = f"-{digits}".removeprefix("--"), -value

    word = (found["word"] or "").lower()
    known = _UNIT_OF.get(word) or _UNIT_OF.get(word.removesuffix("s"))
    symbol = (found["symbol"] or found["currency"] or "").replace(" ", "")
    # A pair of dollar signs encloses mathematics.
    if symbol == "$" and text[found.end() :].startswith("$"):
        symbol = ""
    unit = _UNIT_OF.get(symbol) or known or ("" if word in _NOT_UNITS else word.removesuffix("s"))
    start, end = found.span()
    touches_word = bool(word) and not known and text[end] != " "
    before = _BOUND_BEFORE.search(text[max(0, start - 16) : start])
    is_bound = is_bound or touches_word or bool(before or _BOUND_AFTER.match(text, end))
    return Quantity(digits, value, unit, start, end, is_bound)


class Numbers(Kind):
    """Reads whole numbers, decimals, fractions and percentages, with any currency or unit."""

    def __init__(self, correct: str, question: str) -> None:
        super().__init__(correct, question)
        (self.wanted,) = quantities_in(correct)
        self.given = {found.value for found in quantities_in(in_digits(question))}

    def prepared(self, reply: str) -> str:
        if re.fullmatch(r"\d{4}", self.correct):  # A whole date also gives its year.
            reply = _DAY.sub("", reply)
        return reply if "below" in self.question else _BELOW_ZERO.sub(r"-\1", reply)

    def alone(self, sentence: str) -> Reading:
        sentence = sentence if re.search(r"\d", sentence) else in_digits(sentence)
        found = _leading(sentence)
        rest = sentence[found.end :] if found else ""
        if found and re.fullmatch(r"(?: ?[a-z]+)?\W*|\W* ?[,;(].*| because\b.*", rest):
            return self.announced(sentence)
        return None

    def announced(self, phrase: str) -> Reading:
        spelled = not re.search(r"\d", EXPLANATION.split(phrase)[0])
        phrase = in_digits(phrase) if spelled else phrase
        first = _leading(phrase)
        if not first or (spelled and re.match(r" (?:of|that|which)\b", phrase[first.end :])):
            return DOUBT if DENIAL.match(phrase) else None
        rest = _NOT_THAT.sub("", phrase[first.end :])
        others = [other for other in quantities_in(rest) if not _restates(other, first)]
        if others and _ALTERNATIVE.search(rest):
            return DOUBT
        # These make the first number one of a list, or the start of a calculation.
        clause = re.split(r"\(", EXPLANATION.split(rest)[0])[0]
        near = [other for other in others if other.start < len(clause)]
        if near and _EQUALS.search(clause):
            return None
        listed = near and re.fullmatch(r"\W*(?:and )?", rest[: near[0].start])
        rivals = [
            q for q in near if q.value not in self.given and not _SCENE.search(rest[: q.start])
        ]
        return DOUBT if listed or rivals or DENIAL.search(clause) else str(first)

    def boxed(self, content: str) -> Reading:
        if _TWO_ROOTS.search(content):
            return DOUBT
        result = _EQUALS.split(content)[-1].strip()
        found = quantities_in(result)
        if found and not any(one.is_bound for one in found) and _leading(result):
            return self.announced(result)
        # Arithmetic that was not carried out, such as "27 × 46", answers nothing.
        operators = re.sub(r"\\frac\{\d+\}\{\d+\}|[\d.,]", "", result)
        if re.fullmatch(r"(?:[-+*/×÷x() ]|\\times|\\cdot|\\div)*", operators):
            return DOUBT
        return result if is_expression(result) else self.stated(result, "")

    def stated(self, sentence: str, earlier: str) -> Reading:
        sentence = BOXED.sub(r"\1", sentence)
        if not re.search(r"\d", sentence):
            return self._spelled(sentence, earlier)
        clauses = _RESULT.split(self._main_part(sentence))
        clause = next((part for part in reversed(clauses) if re.search(r"\d", part)), "")
        main = EXPLANATION.split(clause.replace(";", ","))[0]
        clause = main if any(q.value not in self.given for q in quantities_in(main)) else clause
        # A conclusion may repeat the question's own condition, as in "if he sells every bag".
        asserted = re.sub(r"(?i)(?<=\w)(?:,? if\b[^,\d]*)$", "", clause)
        if SUPPOSITION.search(asserted) or (DENIAL.search(clause) and "=" not in clause):
            return DOUBT
        if _TWO_ROOTS.search(clause):
            return DOUBT
        *sides, result = _EQUALS.split(clause)
        if not sides:
            return self._among(clause, earlier, concludes=len(clauses) > 1)
        first, exact = _leading(result), quantities_in(sides[-1])[-1:]
        if first and exact and not exact[0].is_bound and _is_rounded(first, exact[0].value):
            return str(exact[0])
        others = [one for one in quantities_in(result)[1:] if one.value not in self.given]
        if not first or DENIAL.search(result) or not all(_restates(o, first) for o in others):
            return DOUBT
        return self.announced(result) or DOUBT

    def _main_part(self, sentence: str) -> str:
        """Leave out a clause that leads in, a number that is denied and an aside at the end."""
        lead = _CONDITION.match(sentence)
        if lead and SUPPOSITION.search(lead[0]):
            # Only the question's own condition can be passed over.
            numbers = {found.value for found in quantities_in(lead[0])}
            lead = lead if numbers and numbers <= self.given else None
        rest = _NOT_THAT.sub("", sentence[lead.end() if lead else 0 :])
        converted = _CONVERTED.search(rest)
        if converted and re.search(rf"(?i)\bhow many {converted[2]}\b", self.question):
            is_only_number = len(quantities_in(rest)) == 2
            rest = rest[: converted.end(2)] if is_only_number else rest
        return shorter if re.search(r"\d", shorter := _ASIDE.sub("", rest)) else rest

    def _spelled(self, sentence: str, earlier: str) -> Reading:
        """Read a sentence without digits. In prose, the word "one" is seldom a number."""
        sentence = in_digits(
            re.sub(r"(?i)(?<!\bis )(?<![-y])(?<!y )\bone\b(?! [ht])", "", sentence)
        )
        if all(found.value in self.given for found in quantities_in(sentence)):
            return None
        reading = self.stated(sentence, earlier)
        is_remark = _EQUALS.search(earlier) and not CONCLUSION.match(sentence)
        agrees = reading and _first(reading).value == _last_result(earlier)
        return DOUBT if is_remark and not agrees else reading

    def _among(self, clause: str, earlier: str, concludes: bool) -> Reading:
        """Choose the answer among the numbers of a clause that has no equation."""
        found, result = quantities_in(clause), _last_result(earlier)
        new = [one for one in found if one.value not in self.given or one.value == result]
        is_named = found and re.search(r"\b(?:is|are|be):?\W*$", clause[: found[-1].start])
        if not new and (is_named or (concludes and earlier and len(found) == 1)):
            new = found[-1:]
        if not new:  # A sentence that only repeats the question's numbers has not answered.
            return DOUBT if earlier and found else None
        if is_named and any(one.is_bound for one in found[:-1]):  # "56 minus 5 is 51"
            new = found[-1:]
        if len(new) > 1:
            new = _without_context(new, clause, earlier)
        others = [one for one in found if not _restates(one, new[0])]
        if re.search(r"\bbut\b", clause[: new[0].start]):
            clause = clause.replace("but", "")
        if new[0].is_bound or not all(_restates(one, new[0]) for one in new):
            return DOUBT
        return DOUBT if others and _ALTERNATIVE.search(clause) else str(new[0])

    def settles_it(self, sentence: str) -> bool:
        used = {found.value for found in quantities_in(sentence)}
        return super().settles_it(sentence) and self.given <= used

    def same(self, one: str, other: str) -> bool:
        first, second = as_quantity(one.partition(" ")[0]), as_quantity(other.partition(" ")[0])
        return first.value == second.value if first and second else one == other

    def shown(self, answer: str) -> str:
        return answer if self._is_symbolic(answer) else _first(answer).digits

    def is_correct(self, answer: str) -> bool | None:
        if self._is_symbolic(answer):
            return is_equal(answer, self.wanted.digits, self.question)
        digits, _, unit = answer.partition(" ")
        said, wanted = _first(digits), self.wanted
        equal = said.value == wanted.value or _is_rounded(said, wanted.value, _ENOUGH_DIGITS)
        if (unit == "%") != (wanted.unit == "%"):
            return self._as_percentage(said.value, unit == "%")
        if unit and wanted.unit and unit != wanted.unit:
            # Units are not converted, so "5000 m" for "5 km" is neither right nor wrong.
            is_measure = _first(answer).has_known_unit
            return None if equal or is_measure else False
        return equal

    def _as_percentage(self, said: Fraction, said_percent: bool) -> bool | None:
        """Compare two numbers of which only one has a percent sign."""
        wanted = self.wanted.value
        asks_percent = re.search(
            r"(?i)per ?cent|%" if wanted >= 1 else r"(?i)what per", self.question
        )
        if said == wanted:
            return True if asks_percent or not said_percent or not said else None
        if said_percent:
            return said / 100 == wanted and not asks_percent
        return said * 100 == wanted

    def _is_symbolic(self, answer: str) -> bool:
        return not re.fullmatch(r"-?[\d./]+(?: (?:[a-z]+|\W))?", answer)


def _first(text: str) -> Quantity:
    return quantities_in(text)[0]


def _leading(text: str) -> Quantity | None:
    """Return the number that opens a text, unless it is only part of an expression."""
    found = quantities_in(text)
    opens = found and not found[0].is_bound and _LEAD_IN.fullmatch(text[: found[0].start])
    return found[0] if opens else None


def _last_result(text: str) -> Fraction | None:
    *sides, result = _EQUALS.split(text)
    found = _leading(result[:200]) if sides else None
    return found.value if found else None


def _without_context(found: Sequence[Quantity], clause: str, earlier: str) -> list[Quantity]:
    """Leave out numbers that only set the scene, such as the 56 of "51 of the 56 are left"."""
    seen = {one.value for one in quantities_in(earlier)}
    kept = [q for q in found if q.value not in seen or not _SCENE.search(clause[: q.start])]
    # "A total of 51" has the same words before it, so the first number always stays.
    opens_with_scene = re.match(r"(?i)\W*(?:out of|of|from|after|for|in|among|with) ", clause)
    return kept if kept and (kept[0] is found[0] or opens_with_scene) else list(found)


def _restates(one: Quantity, other: Quantity) -> bool:
    """Return whether `one` is `other` again: equal, rounded, or as a percentage."""
    value = other.value * 100 if one.unit == "%" != other.unit else other.value
    value = value / 100 if other.unit == "%" != one.unit else value
    return one.value == value or _is_rounded(one, value)


def _is_rounded(said: Quantity, exact: Fraction, fewest_digits: int = 1) -> bool:
    """Return whether a decimal is the rounding of a fraction whose own decimal never ends."""
    places = len(said.digits.partition(".")[2])
    if not places or "/" in said.digits or 10**60 % exact.denominator == 0:
        return False
    significant = len(said.digits.replace(".", "").lstrip("-0"))
    return significant >= fewest_digits and round(exact, places) == said.value
