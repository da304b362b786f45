"""Note in a task's folder what it read and wrote. It is finished while both are unchanged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any

from jobs.study.inputs import path_digest
from jobs.study.tasks import Task
from sbtrace.recording.blocks import twin_path
from store.disk import ledger
from store.disk.folder import Folder, write_whole
from store.disk.runs import claimed
from store.formats import check_version, current_version

RECEIPT = "step.json"
RESULT = "result.json"


@dataclass(frozen=True)
class Receipt:
    """What is known of a task's last run, if that finished.

    Attributes:
        inputs: The digest of everything that the task read.
        outputs: The digest of each file and store that it wrote, by name.
        headline: The finding with which its report opens.
        warning: Anything that weakens the finding.
    """

    inputs: str = ""
    outputs: dict[str, str] = field(default_factory=dict)
    headline: str = ""
    warning: str = ""

    def holds(self, folder: Path, inputs: str) -> bool:
        """Tell whether the task had these inputs, and its outputs are as it left them."""
        return self.inputs == inputs and all(
            path_digest(folder / name) == digest for name, digest in self.outputs.items()
        )


def read_receipt(folder: Path) -> Receipt:
    content = ledger.read_json(Folder(folder), RECEIPT)
    if content.get("kind") != "step":
        return Receipt()
    check_version("step", content.get("format_version"), str(folder / RECEIPT))
    return Receipt(**{f.name: content[f.name] for f in fields(Receipt) if f.name in content})


@contextmanager
def redoing(task: Task) -> Iterator[None]:
    """Take a task's folder, and withdraw its last results. Its stores stay, to be resumed."""
    earlier = read_receipt(task.folder).outputs
    with claimed(task.folder, "step", {}, result=[RECEIPT, RESULT]) as folder:
        folder.begin()
        folder.reserve(RECEIPT, RESULT)
        for path in task.folder.glob("*"):
            if path.is_file() and earlier.get(path.name) == path_digest(path):
                path.unlink()
        yield


def finish(task: Task, inputs: str, result: Any) -> Receipt:
    """Keep what a command returned, and mark its task as finished."""
    summary, shown = task.command.summary(result), task.command.shown(result)
    write_whole(task.folder / RESULT, json.dumps(summary, allow_nan=False).encode())
    names = [RESULT, *task.outputs.values()]
    if "twin" in task.flags and task.loads:
        names.append(str(twin_path(task.outputs["out"])))
    outputs = {name: path_digest(task.folder / name) for name in names}
    said = ("", "") if isinstance(shown, str) else (shown.headline, shown.warning)
    receipt = Receipt(inputs, outputs, *said)
    content = {"kind": "step", "format_version": current_version("step"), **asdict(receipt)}
    write_whole(task.folder / RECEIPT, json.dumps(content, indent=2).encode())
    return receipt


def set_aside(task: Task, out: Path) -> Path:
    """Move a task's folder out of the way, whole, and return where it now is."""
    places = (out / "_replaced" / f"{task.step}-{task.folder.name}-{n}" for n in count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(exist_ok=True)
    return task.folder.rename(place)
