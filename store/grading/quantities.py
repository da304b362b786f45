"""Find the numbers in a text, with their units."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple


class Unit(NamedTuple):
    symbol: str
    kind: int  # Units of one kind convert by their sizes.
    size: Fraction


# Each line has units of one kind: a size, and the names of the unit of that size.
_UNITS = """
    100 $ dollar usd buck, 1 ¢ cent
    1 € euro eur
    1 £ gbp
    1 ¥ yen
    1 ₹ rupee
    1 % percent
    1 ° degree deg
    1 mm millimetre millimeter, 10 cm centimetre centimeter, 1e3 m metre meter, \
        1e6 km kilometre kilometer
    1 inch inches, 12 ft foot feet, 36 yd yard, 63360 mi mile
    1 mg milligram, 1e3 g gram, 1e6 kg kilogram kilo
    1 oz ounce, 16 lb pound
    1 ml millilitre milliliter, 1e3 l litre liter
    1 sec second, 60 min minute, 3600 hr h hour, 86400 day, 604800 week
    1 month, 12 yr year
"""
_UNIT_OF = {
    name: Unit(names[0], kind, Fraction(size))
    for kind, line in enumerate(_UNITS.splitlines())
    for size, *names in map(str.split, filter(str.strip, line.split(",")))
    for name in names
}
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
    (?P<tail>\ ?(?P<symbol>[%°¢€£¥₹]|\$(?<=\ \$)$|per\ ?cent\b)|(?=\ ?(?P<word>[A-Za-z]+)))?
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
    r"|at (?:least|most)|up to|over|under) |^\W*\d+ to )$"
)
_BOUND_AFTER = re.compile(
    r" ?(?:[+×÷^±√π²³½¼¾⅓⅔]|[-–*x/] ?[$(]?\d|\\(?:times|cdot|div|pi|sqrt|pm)|\(\d+\)"
    r"|(?:times|to) \$?\d|(?:plus|minus|divided by|pi|squared|cubed|factorial)\b)|[:.,]\d|[MB]\b"
    rf"|[ -](?:and an? )?{_PART}"
)


@dataclass(frozen=True)
class Quantity:
    """A number as a text gives it."""

    digits: str  # such as "1242.0" or "5/12", with no separators and no unit
    value: Fraction
    unit: Unit | None
    start: int
    end: int
    is_bound: bool  # whether it is only part of an expression

    def __str__(self) -> str:
        return f"{self.digits} {self.unit.symbol}" if self.unit else self.digits

    @property
    def is_percentage(self) -> bool:
        return self.unit == _UNIT_OF["%"]

    def rounds(self, exact: Fraction, fewest_digits: int = 1) -> bool:
        """Return whether this is the rounding of a fraction whose own decimal never ends."""
        places = len(self.digits.partition(".")[2])
        if not places or "/" in self.digits or 10**60 % exact.denominator == 0:
            return False
        significant = len(self.digits.replace(".", "").lstrip("-0"))
        return significant >= fewest_digits and round(exact, places) == self.value


def quantities_in(text: str) -> list[Quantity]:
    """Return the numbers that a text writes in digits."""
    return [_quantity(found, text) for found in _QUANTITY.finditer(text) if len(found[0]) < 400]


def as_quantity(text: str) -> Quantity | None:
    """Return the number that is the whole of a text, with at most a unit after it."""
    found = quantities_in(text)
    if len(found) != 1 or found[0].start or found[0].is_bound:
        return None
    rest = text[found[0].end :]
    is_unit = re.fullmatch(r" ?[a-z]+\.?", rest) and (found[0].unit or len(rest) > 3)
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
    unit = _UNIT_OF.get(symbol) or known
    start, end = found.span()
    touches_word = bool(word) and not known and text[end] != " "
    before = _BOUND_BEFORE.search(text[max(0, start - 16) : start])
    is_bound = is_bound or touches_word or bool(before or _BOUND_AFTER.match(text, end))
    return Quantity(digits, value, unit, start, end, is_bound)
