"""Note in a task's folder what it read and wrote. It is finished while both are unchanged."""

import json
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any

from jobs.options import twin_path
from jobs.study.inputs import path_digest
from jobs.study.tasks import Task
from store import InputError
from store.disk import ledger
from store.disk.folder import Folder, write_whole
from store.formats import check_version, current_version

RECEIPT = "step.json"
RESULT = "result.json"


@dataclass(frozen=True)
class Receipt:
    """What is known of a task's last run. An empty one marks a folder as the study's.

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
    """Read a task's receipt. Refuse a folder that has files, and was not made by a study."""
    content = ledger.read_json(Folder(folder), RECEIPT)
    names = [one.name for one in fields(Receipt)]
    if content.get("kind") == "step":
        check_version("step", content.get("format_version"), str(folder / RECEIPT))
        return Receipt(**{name: content[name] for name in names if name in content})
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(
            f"{folder} was not written by `sbtrace run`, or has lost its {RECEIPT}. Move it away, "
            "or choose another --out."
        )
    return Receipt()


def begin(task: Task) -> None:
    """Mark a task as unfinished, and remove its last results. Its stores stay, to be resumed."""
    earlier = read_receipt(task.folder)
    for path in task.folder.glob("*"):
        if path.is_file() and earlier.outputs.get(path.name) == path_digest(path):
            path.unlink()
    _write(task.folder, Receipt())


def finish(task: Task, inputs: str, said: dict[str, Any]) -> Receipt:
    """Keep what a command returned, and mark its task as finished."""
    write_whole(task.folder / RESULT, said["result"].encode())
    names = [RESULT, *task.outputs.values()]
    if "twin" in task.flags and task.loads:
        names.append(twin_path(task.outputs["out"]))
    outputs = {name: path_digest(task.folder / name) for name in names}
    receipt = Receipt(inputs, outputs, said["headline"], said["warning"])
    _write(task.folder, receipt)
    return receipt


def set_aside(task: Task, out: Path) -> Path:
    """Move a task's folder out of the way, whole, and return where it now is."""
    places = (out / "_replaced" / f"{task.step}-{task.folder.name}-{n}" for n in count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(exist_ok=True)
    return task.folder.rename(place)


def _write(folder: Path, receipt: Receipt) -> None:
    content = {"kind": "step", "format_version": current_version("step"), **asdict(receipt)}
    write_whole(folder / RECEIPT, json.dumps(content, indent=2).encode())
