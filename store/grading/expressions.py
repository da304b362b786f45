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
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from store.errors import InputError
from store.grading.reading import DOUBT, Kind, Reading
from store.grading.sentences import EXPLANATION, asserted

# A word is a run of letters that is no LaTeX command, function or short product of variables.
_WORD = re.compile(
    r"(?<![\\A-Za-z{])(?!(?:sqrt|sin|cos|tan|log|exp|abc|xyz)(?![a-z]))"
    r"(?:[A-Za-z]{3,}|(?:is|or|so|to|of|it|It|So|we|We|be|as|in|if|If|no|by)\b)"
)
_UNIT = re.compile(r" (cm|mm|km|ft|kg|m)(?: ?\^\{?[23]\}?|[²³])?$")
_DELIMITERS = re.compile(r"\$|\\[()\[\]]")

_LEAD_IN = re.compile(r"\b(?:is|are|equals|gets?|gives|have|(?:simplifies|reduces|equal) to)\b:?|:")
# "(x+1)^2" equals the correct answer to "Expand (x+1)^2", and does not answer it.
_ASKS_TO_REWRITE = re.compile(
    r"(?i)\b(?:expand|simplify|factor|evaluate|compute|calculate|what is)"
)

# The processor's time for one comparison. Unlike the clock's, it stands still on a busy machine.
CPU_SECONDS = 10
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
    is_mathematics = (has_notation and re.search(r"[\w∞]", text)) or is_algebra or is_function
    return bool(is_mathematics) and not _WORD.search(text)


class Expressions(Kind):
    """Reads the mathematics in a phrase, and leaves it to `is_equal` to say what is equal."""

    def opens(self, text: str) -> bool:
        return bool(_leading(text))

    def is_alone(self, sentence: str) -> bool:
        return self.opens(sentence) and not _WORD.search(sentence) and "=" not in sentence

    def stated(self, text: str) -> Reading:
        text = asserted(text)
        if not self.opens(text):
            if not re.search(r"[\d\\^=π√]", text):
                return None
            clause = re.split(r"(?i)\b(?:so|therefore|thus|hence)\b,?", text)[-1]
            text = _LEAD_IN.split(EXPLANATION.split(clause.replace(" - ", " -"))[0])[-1]
        if re.fullmatch(r"[^=<>≤≥]* or [^=<>≤≥]*", text):
            return DOUBT
        # An answer may list several values, such as the roots of an equation.
        text = re.sub(r",? (?:and|or) ", ", ", _DELIMITERS.sub("", text))
        lead = _leading(text)
        goes_on = re.match(
            r"\W*(?:plus|minus|times|over|divided|squared|cubed)\b", text[len(lead) :]
        )
        is_copied = len(lead) > 4 and _squeezed(lead) in _squeezed(self.question)
        return DOUBT if goes_on or (is_copied and _ASKS_TO_REWRITE.search(self.question)) else lead

    def same(self, one: str, other: str) -> bool:
        return is_equal(one, other)

    def is_correct(self, answer: str, accepted: Sequence[str]) -> bool:
        return any(is_equal(self._in_the_form_of(answer, key), key) for key in accepted)

    def _in_the_form_of(self, answer: str, key: str) -> str:
        """Leave out a unit, and the left sides of equations, unless the correct answer has them."""
        unit = _UNIT.search(answer)
        # The question shows whether "m" is a unit or a variable.
        has_metres = re.search(r"\d m\b|\bmet(?:er|re)", self.question)
        if unit and unit[1] not in key and (unit[1] != "m" or has_metres):
            answer = answer[: unit.start()]
        if "=" in key:
            return answer
        parts = answer.split(",") if answer.count("=") == answer.count(",") + 1 else [answer]
        exact = (re.split(r"≈|\\approx", part)[0] for part in parts)
        return ", ".join(re.split(r"(?<![<>!])=", part)[-1].strip() for part in exact)


def _leading(text: str) -> str:
    """Return the mathematics that comes before a text's first word."""
    lead = _WORD.split(_DELIMITERS.sub("", text), maxsplit=1)[0]
    lead = lead.rstrip(" .,;:").removesuffix("(").strip()
    return lead if re.search(r"[\w∞]", lead) and lead not in ("I", "A") else ""


def _squeezed(text: str) -> str:
    return "".join(text.split())


class _Worker:
    """Starts the process when it is first needed, and again after it has run out of time."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, answer: str, correct: str) -> bool:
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
            return json.loads(line or "false")

    def _start(self) -> subprocess.Popen[str]:
        program = Path(__file__).with_name("symbolic_worker.py")
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", str(program), str(CPU_SECONDS)],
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
def is_equal(answer: str, correct: str) -> bool:
    """Return whether two expressions can be shown to be equal."""
    if _squeezed(answer) == _squeezed(correct):
        return True
    is_short = max(len(answer), len(correct)) <= _LONGEST
    return is_short and _worker.ask(_as_latex(answer), _as_latex(correct))


def _as_latex(text: str) -> str:
    for pattern, replacement in _AS_LATEX:
        text = re.sub(pattern, replacement, text)
    return text
