"""Ask math-verify whether two expressions are equal, in a process of its own.

math-verify stops a slow comparison with a signal, which works only in the main thread and cannot
interrupt every computation. A separate process can always be ended, so an answer such as 9^9^9^9
costs a few seconds, on a Dask worker too. `symbolic_worker.py` is the program that it runs.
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

from store import InputError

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
