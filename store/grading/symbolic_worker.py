"""Compare pairs of expressions from standard input, one JSON list to a line.

`expressions.py` runs this file as a program. It imports nothing of sbtrace, so it starts quickly.
"""

import json
import signal
import sys
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex

_MEMORY = 2**31
# By default a trailing "m", "s" or "t" is dropped as a unit, and "R" is the same as "r".
_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)


def _parsed(text: str) -> Any:
    """Parse the whole text. `math_verify.parse` would settle for any part that it can read."""
    latex = normalize_latex(text, _NORMALIZATION)
    is_real = not should_treat_as_complex(latex)
    return latex2sympy(
        latex, is_real=is_real, normalization_config=None, conversion_config=_CONVERSION
    )


def _is_equal(answer: Any, correct: Any) -> bool:
    # An inequality may stand for an interval, but not for the list of its two ends.
    as_set = not isinstance(correct, sympy.FiniteSet)
    if not verify(
        correct, answer, allow_set_relation_comp=as_set, timeout_seconds=None, raise_on_error=True
    ):
        return False
    return _holds_strictly(answer, correct)


def _holds_strictly(answer: Any, correct: Any) -> bool:
    """Check an equality that math-verify has found, in the cases where it is too lenient."""
    pair = answer, correct
    # It takes the set {1, 2} for the point or the interval (1, 2).
    if any(isinstance(one, sympy.FiniteSet) for one in pair):
        return not any(isinstance(one, sympy.Tuple | sympy.Interval) for one in pair)
    # It takes an equation without solutions for any other.
    if all(isinstance(one, sympy.Rel) for one in pair):
        ratio = sympy.simplify((answer.lhs - answer.rhs) / (correct.lhs - correct.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)
    # It takes "2x + y = 1" for 1, and "y = 1" for the equation of a line.
    if isinstance(answer, sympy.Eq) and not answer.lhs.is_Symbol:
        return False
    # It rounds to six decimal places, which makes all small numbers equal, and takes 9% for 9.
    values = [one.rhs if isinstance(one, sympy.Eq) else one for one in pair]
    if all(isinstance(one, sympy.Expr) and one.is_number for one in values):
        said, wanted = (one.doit().evalf(30) for one in values)
        return bool(said == wanted or abs(said - wanted) <= abs(wanted) / 10**6)
    return True


def main(seconds: float) -> None:
    """Answer each line with true or false, and exit if one takes over `seconds` of CPU time."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(
            resource.RLIMIT_DATA, (_MEMORY if hard < 0 else min(_MEMORY, hard), hard)
        )
    _is_equal(_parsed(r"\sqrt{x^2 + 1}"), _parsed("x + 1"))  # The first comparison is a slow one.
    print("ready", flush=True)
    for line in sys.stdin:
        if (
            sys.platform != "win32"
        ):  # The signal ends the process, in the middle of any computation.
            signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            equal = _is_equal(*map(_parsed, json.loads(line)))
        except Exception:  # The parser raises plain Exceptions, and SymPy raises many kinds.
            equal = False
        print(json.dumps(equal), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
