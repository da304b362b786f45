"""The CPU time of a `weaker` lock and its twin on SmolLM2-1.7B, with their checks.

Usage: python -m benchmarks.locking [QUESTIONS]

As many questions are held out as are trained on. To time another commit, run this file by its path
with that checkout on PYTHONPATH.
"""

import sys
import tempfile
import time

import analysis
import sbtrace


def main(questions=280):
    model = sbtrace.load("smollm2-1.7b", device_map="cpu")
    model.net  # noqa: B018 (loading is not timed)
    questions, start = int(questions), time.process_time()
    counts = {"train": questions, "held_out": questions, "limit": 3 * questions}
    with tempfile.TemporaryDirectory() as out:
        analysis.lock(*sbtrace.lock(model, "questions", target="weaker", out=out, **counts))
    minutes = (time.process_time() - start) / 60
    print(f"A lock and its twin on {questions} questions: {minutes:.1f} CPU-minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
