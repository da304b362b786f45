"""Find what is wrong with a task without loading weights or writing anything."""

import re
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NoReturn

from jobs.files import possible_paths
from jobs.options import Running
from jobs.study.file import within
from jobs.study.inputs import Inputs, local_path, texts
from jobs.study.tasks import Task
from store import InputError

_FILE = re.compile(r".+\.(zarr|safetensors|npy|pt|csv|tsv|jsonl?|parquet|py:\w+)/?")


class _Planned(BaseException):
    """A command has got as far as opening its store. No command catches this."""


def check_inputs(task: Task, inputs: Inputs) -> None:
    """Refuse a task whose own files are missing, or whose prompts cannot be read."""
    for key, text in texts(task):
        is_path = key in task.command.positional or _FILE.fullmatch(text)
        if is_path and "://" not in text and not any(map(local_path, possible_paths(text))):
            raise InputError(
                f"{key}: There is nothing at {text}. Paths start from the current folder, and an "
                "earlier step is written @STEP."
            )
    if not task.refers_in("prompts", "sources"):
        with within("prompts"):
            inputs.prompts(task)


def can_rehearse(task: Task) -> bool:
    """Tell whether a task's command plans one store before it needs weights or a server."""
    # unlock makes its folder, and may look at the weights, before it plans its first trial.
    plans = "running" in task.keywords and task.command.name != "unlock"
    return plans and task.loads is not None and not task.loads[1].remote


def rehearse(task: Task) -> None:
    """Run a command up to where it would open its store, so that it makes all its own checks."""
    from sbtrace.recording.blocks import Runner

    class Stopping(Runner):
        def writer(self, *_arguments: Any) -> NoReturn:
            raise _Planned

    class Rehearsing(Running):
        def runner(self, default_out: str) -> Runner:
            # With `overwrite`, a store of earlier settings is no obstacle.
            return replace(Stopping(**vars(super().runner(default_out))), overwrite=True)

    with suppress(_Planned):
        task.call(running=Rehearsing(**asdict(task.keywords["running"])))
