"""Have the real Inspect write logs: of a mock model with planted faults, and of a tiny real one.

`python -m tests.jobs.planted_logs FOLDER MODEL` writes them. It runs in a process of its own, since
Inspect changes logging and the event loop.
"""

import re
import shutil
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import choice, match
from inspect_ai.solver import generate, multiple_choice, system_message

COUNT = 60
# What the mock model says to one question in three. It gets one in four of the others wrong.
FAULTS = {
    "none": lambda key: (f"ANSWER: {'B' if key == 'A' else 'A'}", "stop"),
    "scorer": lambda key: (f"{key}) is the one.", "stop"),
    "cut_short": lambda key: ("Let us go through each of the", "max_tokens"),
    "no_answer": lambda key: ("I'm sorry, but I can't help with that, since", "max_tokens"),
}


def planted(fault):
    def reply(messages, tools, tool_choice, config):
        number = int(re.search(r"number (\d+)", messages[-1].text)[1])
        key = "ABCD"[number % 4]
        text, stop = f"ANSWER: {key if number % 4 else 'C'}", "stop"
        if number % 3 == 0:
            text, stop = FAULTS[fault](key)
        output = ModelOutput.from_content("mock", text, stop_reason=stop)
        output.usage = ModelUsage(output_tokens=50, total_tokens=50)
        return output

    samples = [
        Sample(
            f"Which word is number {n}?",
            id=f"q{n}",
            choices=["red", "oak", "sea", "elk"],
            target="ABCD"[n % 4],
            metadata={"category": ["even", "odd"][n % 2]},
        )
        for n in range(COUNT)
    ]
    model = get_model("mockllm/model", custom_outputs=reply)
    return Task(samples, solver=multiple_choice(), scorer=choice(), model=model)


def of_a_real_model(folder):
    samples = [Sample(f"What is {n} + 7?", target=str(n + 7)) for n in range(12)]
    model = get_model("hf/local", model_path=folder, do_sample=False, device="cpu", dtype="float32")
    solver = [system_message("Be brief."), generate()]
    return Task(
        samples, solver=solver, scorer=match(), model=model, config=GenerateConfig(max_tokens=9)
    )


def write(path, task, **options):
    (log,) = eval(task, log_dir=str(path.parent / "logs"), display="none", **options)
    shutil.move(log.location, path)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in FAULTS:
        write(root / f"{name}.eval", planted(name))
    write(root / "limited.eval", planted("none"), token_limit=10)
    write(root / "real.eval", of_a_real_model(sys.argv[2]))
