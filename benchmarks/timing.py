"""Timing rivals in turn within one run, so that only their ratios need to be trusted."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import psutil


def race(rivals, check=None, *, rounds):
    """Each rival's best seconds. `check` gets the first round's results, and may refuse them."""
    seconds = defaultdict(list)
    for round_ in range(rounds):
        results = {}
        for name, run in rivals.items():
            start = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - start)
        if check and round_ == 0:
            check(results)
    return {name: min(times) for name, times in seconds.items()}


def matmul_rate(dtype, device="cpu", size=2048):
    """Operations a second on large square matrices."""
    import torch

    repeats = 1 if device == "cpu" else 50
    square = torch.randn(size, size, device=device).to(dtype)

    def products():
        for _ in range(repeats):
            product = square @ square.T  # as a layer does; the other way can be far slower
        return product[0, 0].item()  # This waits for the device.

    return 2 * size**3 * repeats / race({"products": products}, rounds=8)["products"]


def show(title, seconds):
    ours = seconds["sbtrace"]
    ratios = ", ".join(
        f"{t / ours:.2f}× {name}" for name, t in seconds.items() if name != "sbtrace"
    )
    print(f"{title}: {ours:.2f} s, {ratios}", flush=True)


def watched(*words):
    """A command's JSON, with its `wall` seconds and its peak GB: its `own`, and all `resident`."""
    line = [sys.executable, "-m", "jobs", *map(str, words), "--json"]
    start, own, resident = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as printed, subprocess.Popen(line, stdout=printed) as process:
        watcher = psutil.Process(process.pid)
        while process.poll() is None:
            memory = watcher.memory_info()
            # Mapped files count as resident, but the system can drop them at any time.
            own, resident = max(own, memory.rss - memory.shared), max(resident, memory.rss)
            time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, line)
        printed.seek(0)
        measured = {"wall": time.perf_counter() - start, "own": own / 1e9}
        return json.load(printed) | measured | {"resident": resident / 1e9}
