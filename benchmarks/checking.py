"""Time `sbtrace check`, as a command: on a large log alone, and with SmolLM2-135M."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inspect_ai.log import read_eval_log, write_eval_log

from benchmarks.stock import lettered, log_of

MODEL, QUESTIONS, SAMPLES = "smollm2-135m", 300, 10_000


def repeated(path, out):
    """Write a log of `SAMPLES` different questions, with the events and replies of a real one."""
    log = read_eval_log(path)
    samples = [log.samples[n % len(log.samples)].model_copy(deep=True) for n in range(SAMPLES)]
    for number, sample in enumerate(samples):
        sample.id, sample.uuid, sample.input = number, None, f"{number}. {sample.input}"
        sample.messages[0].text = f"{number}. {sample.messages[0].text}"
    write_eval_log(log.model_copy(update={"samples": samples, "results": None}), out)
    return out


def timed(title, *words):
    start = time.perf_counter()
    line = [sys.executable, "-m", "jobs", "check", *words, "--json"]
    found = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    print(f"{title}: {time.perf_counter() - start:.0f} s, and the finding is {found['finding']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        log = log_of(MODEL, lambda: lettered("questions", QUESTIONS), root / "log")
        page = ["--report", root / "check.html"]
        timed(f"{SAMPLES:,} samples, with no model", repeated(log, root / "large.eval"), *page)
        timed(
            f"{QUESTIONS} questions on {MODEL}", log, "--model", MODEL, "--out", root / "run", *page
        )
