"""Read a mathematical expression, such as a root or an interval, and compare it with another.

math-verify makes the comparison, in a process of its own. It stops a slow one with a signal, which
works only in the main thread and cannot interrupt every computation. A separate process can always
be ended, so an answer such as 9^9^9^9 costs a few seconds, on a Dask worker too.
`symbolic_worker.py` is the program that it runs.
"""

import atexit
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sbtrace.asking.grading.kind import (
    BOXED,
    DENIAL,
    DOUBT,
    EXPLANATION,
    SUPPOSITION,
    Kind,
    Reading,
)
from store import InputError

# A word is a run of letters that is no LaTeX command, function or short product of variables.
_WORD = re.compile(
    r"(?<![\\A-Za-z{])(?!(?:sqrt|sin|cos|tan|log|exp|abc|xyz)(?![a-z]))"
    r"(?:[A-Za-z]{3,}|(?:is|or|so|to|of|it|It|So|we|We|be|as|in|if|If|no|by)\b)"
)
_UNIT = re.compile(r" (cm|mm|km|ft|kg|m)(?: ?\^\{?[23]\}?|[²³])?$")
_DELIMITERS = re.compile(r"\$|\\[()\[\]]")

SECONDS = 5  # for one comparison
_LONGEST = 500  # characters in an expression
_AS_LATEX = [
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"(?:√|(?<!\\)sqrt) ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"∞", r"\\infty "),
    (r"[×·]", r"\\times "),
    (r"²", "^2"),
    (r"³", "^3"),
    (r"≤|<=", r"\\le "),
    (r"≥|>=", r"\\ge "),
    (r"\^(\d{2,})", r"^{\1}"),
]


def is_expression(text: str) -> bool:
    """Return whether a text is mathematics. A date, a time or a code such as "B12" is not."""
    has_notation = re.search(
        r"[\\^=<>≤≥√π∞]|^[(\[{].*,.*[)\]}]$|^-?[\d./]+(?:, ?-?[\d./]+)+$", text
    )
    is_algebra = re.search(r"\d[a-rt-z](?![a-z])|\b[a-z]\b ?[-+*/] ?\w\b|\d ?[-+*/] ?[a-z]\b", text)
    is_function = re.search(r"\b(?:sqrt|sin|cos|tan|log|ln|exp)\(", text)
    return bool(has_notation or is_algebra or is_function) and not _WORD.search(text)


class Expressions(Kind):
    """Reads the mathematics in a phrase, and leaves it to `is_equal` to say what is equal."""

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
        return bool(one and other and is_equal(one, other))

    def is_correct(self, answer: str) -> bool | None:
        return is_equal(answer, self.correct, self.question)

    def _joined(self, text: str) -> str:
        """Remove the delimiters. If the correct answer is a list, "and" and "or" separate one."""
        text = _DELIMITERS.sub("", text)
        is_list = "," in self.correct and self.correct[0] not in "(["
        return re.sub(r",? (?:and|or) ", ", ", text) if is_list else text


class _Worker:
    """Starts the process when it is first needed, and again after it has run out of time."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, answer: str, correct: str) -> bool | None:
        with self.lock:
            try:
                process = self.process or self._start()
                assert process.stdin and process.stdout
                print(json.dumps([answer, correct]), file=process.stdin, flush=True)
                line = process.stdout.readline()
            except BaseException:
                self.stop()  # A late reply must not be taken for that of the next comparison.
                raise
            if not line:
                self.stop()
            return json.loads(line or "null")

    def _start(self) -> subprocess.Popen[str]:
        program = Path(__file__).with_name("symbolic_worker.py")
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", str(program), str(SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        if not (process.stdout and process.stdout.readline()):
            raise InputError(
                "Mathematical answers are compared with math-verify, which did not start. "
                "Run: pip install math-verify"
            )
        return process

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


_worker = _Worker()


@lru_cache(maxsize=4096)
def is_equal(answer: str, correct: str, question: str = "") -> bool | None:
    """Return whether two expressions are equal, or None if that cannot be told.

    An answer that is copied from the question is not compared, since "(x+1)^2" equals the correct
    answer to "Expand (x+1)^2".
    """
    said, wanted, asked = ("".join(text.split()) for text in (answer, correct, question))
    if said == wanted:
        return True
    if max(len(answer), len(correct)) > _LONGEST:
        return None
    equal = _worker.ask(_as_latex(answer), _as_latex(correct))
    return None if equal and len(said) > 3 and said in asked else equal


def _as_latex(text: str) -> str:
    for pattern, replacement in _AS_LATEX:
        text = re.sub(pattern, replacement, text)
    return text
