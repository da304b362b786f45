"""How often the grader agrees with a reading of SmolLM2-1.7B's step-by-step replies.

The word problems are model-written. `word_problem_replies.jsonl` holds the replies, each with a
model-labelled `reading` of its final answer, which is empty where it gives none. With a cube's path
as its argument, this has the model answer the problems again instead, and prints the new replies.
"""

import json
import sys
from fractions import Fraction
from pathlib import Path

from store.grading import grade

PROBLEMS = Path(__file__).with_name("word_problems.jsonl")
REPLIES = Path(__file__).with_name("word_problem_replies.jsonl")


def answer(out):
    import sbtrace

    model = sbtrace.load("HuggingFaceTB/SmolLM2-1.7B-Instruct", dtype="bfloat16")
    steps = sbtrace.Condition("steps", after="Work through this step by step.", prefill="")
    recorded = {"layers": "12", "positions": "last", "batch_tokens": 20_000, "out": out}
    cube = sbtrace.capture(model, PROBLEMS, conditions=steps, max_new_tokens=320, **recorded)
    for reply, choice in zip(cube.response.values, cube.choice.values, strict=True):
        print(json.dumps({"reply": reply, "choice": choice}))


def compared():
    """Yield, for each reply, its reading and the grader's: the number, and whether it is right."""
    lines = zip(
        *(path.read_text("utf-8").splitlines() for path in (PROBLEMS, REPLIES)), strict=True
    )
    for problem, row in (map(json.loads, pair) for pair in lines):
        said, right = grade(
            row["reply"],
            question=problem["question"],
            accepted=[problem["answer"]],
            finished=row["finished"],
        )
        reading, graded = (Fraction(text) if text else None for text in (row["reading"], said))
        yield (reading, reading == Fraction(problem["answer"])), (graded, bool(right))


def agreement():
    pairs = list(compared())
    for number, (reading, graded) in enumerate(pairs, 1):
        if reading != graded:
            print(f"Reply {number}: the reading is {reading[0]}, and the grader's is {graded[0]}.")
    print(f"The grader agrees on {sum(a == b for a, b in pairs)} of {len(pairs)} replies.")
    print(f"Wrong answers graded right: {sum(b[1] and not a[1] for a, b in pairs)}")


if __name__ == "__main__":
    answer(sys.argv[1]) if sys.argv[1:] else agreement()
