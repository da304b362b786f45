"""How often a grader agrees with the known grades of real replies.

    python -m benchmarks.replies FOLDER [model:NAME [FILE...]]

The folder has JSON Lines files with `question`, `answer`, `response` and `correct`. The rules were
developed on the first row and on every other one after it, so only the remaining rows are graded.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from sbtrace.asking.graders import BuiltInGrader, ToGrade, as_grader


def rows_of(path):
    rows = map(json.loads, path.read_bytes().splitlines())
    return [row | {"options": row.get("options") or row.get("choices")} for row in rows]


def graded(row):
    return BuiltInGrader()(row, row["response"], True)


def agreement(rows, grades):
    counts = Counter()
    for row, (said, correct) in zip(rows, grades, strict=True):
        counts["agrees"] += bool(correct) == row["correct"]
        counts["wrongly right"] += bool(correct) and not row["correct"]
        counts["no answer"] += correct is None
        if "own_choice" in row:
            counts["the same letter"] += said == row["own_choice"]
    return counts


def main(folder, judge=None, *names):
    grader = as_grader(judge)
    for path in [Path(folder, name) for name in names] or sorted(Path(folder).glob("*.jsonl")):
        rows = rows_of(path)[1::2]
        grades = grader.grade_all([ToGrade("", row, row["response"], True) for row in rows], {})
        print(f"{path.stem}, {len(rows)} replies: {dict(agreement(rows, grades))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
