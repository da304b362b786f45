"""Read a mathematical expression, such as a root, a polynomial or an interval."""

import re

from sbtrace.asking.grading import symbolic
from sbtrace.asking.grading.kind import DENIAL, DOUBT, EXPLANATION, SUPPOSITION, Kind, Reading
from sbtrace.asking.grading.sentences import BOXED

# A word is a run of letters that is no LaTeX command, function or short product of variables.
_WORD = re.compile(
    r"(?<![\\A-Za-z{])(?!(?:sqrt|sin|cos|tan|log|exp|abc|xyz)(?![a-z]))"
    r"(?:[A-Za-z]{3,}|(?:is|or|so|to|of|it|It|So|we|We|be|as|in|if|If|no|by)\b)"
)
_UNIT = re.compile(r" (cm|mm|km|ft|kg|m)(?: ?\^\{?[23]\}?|[²³])?$")
_DELIMITERS = re.compile(r"\$|\\[()\[\]]")


def is_expression(text: str) -> bool:
    """Return whether a text is mathematics. A date, a time or a code such as "B12" is not."""
    has_notation = re.search(
        r"[\\^=<>≤≥√π∞]|^[(\[{].*,.*[)\]}]$|^-?[\d./]+(?:, ?-?[\d./]+)+$", text
    )
    is_algebra = re.search(r"\d[a-rt-z](?![a-z])|\b[a-z]\b ?[-+*/] ?\w\b|\d ?[-+*/] ?[a-z]\b", text)
    is_function = re.search(r"\b(?:sqrt|sin|cos|tan|log|ln|exp)\(", text)
    return bool(has_notation or is_algebra or is_function) and not _WORD.search(text)


class Expressions(Kind):
    """Reads the mathematics in a phrase, and leaves it to `symbolic` to say what is equal."""

    def alone(self, sentence: str) -> Reading:
        is_step = "=" in sentence and "=" not in self.correct
        return None if _WORD.search(sentence) or is_step else self.announced(sentence)

    def announced(self, phrase: str) -> Reading:
        phrase = self._joined(phrase)
        word = _WORD.search(phrase)
        lead, rest = (phrase[: word.start()], phrase[word.start() :]) if word else (phrase, "")
        if DENIAL.match(rest) or re.search(r"(?i)\b(?:or|but|maybe|actually)\b", rest):
            return DOUBT
        if not re.search(r"\w|[π∞]", lead):
            return None
        if re.match(r"(?:and|plus|minus|times|over|divided|squared|cubed)\b", rest):
            return DOUBT
        lead = lead.strip(" .,;:").removesuffix("(").strip()
        unit = _UNIT.search(lead)
        # The question shows whether "m" is a unit or a variable.
        has_metres = re.search(r"\d m\b|\bmet(?:er|re)", self.question)
        if unit and unit[1] not in self.correct and (unit[1] != "m" or has_metres):
            lead = lead[: unit.start()]
        if "=" not in self.correct:
            parts = lead.split(",") if lead.count("=") == lead.count(",") + 1 else [lead]
            exact = (re.split(r"≈|\\approx", part)[0] for part in parts)
            lead = ", ".join(re.split(r"(?<![<>!])=", part)[-1].strip() for part in exact)
        return lead or DOUBT

    def stated(self, sentence: str, earlier: str) -> Reading:
        sentence = self._joined(BOXED.sub(r"\1", sentence))
        if not re.search(r"[\d\\^=π√]", sentence):
            return None
        if DENIAL.search(sentence) or SUPPOSITION.search(sentence):
            return DOUBT
        clause = re.split(r"(?i)\b(?:so|therefore|thus|hence)\b,?", sentence)[-1]
        lead_in = r"\b(?:is|are|equals|gets?|gives|have|(?:simplifies|reduces|equal) to)\b:?|:"
        main = EXPLANATION.split(re.sub(r" - ", " -", clause))[0]
        return self.announced(re.split(lead_in, main)[-1]) or DOUBT

    def same(self, one: str, other: str) -> bool:
        return bool(one and other and symbolic.is_equal(one, other))

    def is_correct(self, answer: str) -> bool | None:
        return symbolic.is_equal(answer, self.correct, self.question)

    def _joined(self, text: str) -> str:
        """Remove the delimiters. If the correct answer is a list, "and" and "or" separate one."""
        text = _DELIMITERS.sub("", text)
        is_list = "," in self.correct and self.correct[0] not in "(["
        return re.sub(r",? (?:and|or) ", ", ", text) if is_list else text
