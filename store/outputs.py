"""Keep a result from being written over a file that the user would not want to lose."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import safetensors

from store.disk.folder import Address, check_target
from store.errors import InputError

_SCORE_COLUMNS = {"logit", "flagged", "fitted_on"}


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>sbtrace " in file.read(1024)


def _is_score_table(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return set(pq.read_schema(path).names) >= _SCORE_COLUMNS
    with path.open(encoding="utf-8-sig", newline="") as file:
        return set(next(csv.reader([file.readline(2**20)]))) >= _SCORE_COLUMNS


def _is_vector(kind: str, path: Path) -> bool:
    with safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("kind") == kind


# How to recognise each kind of single file that sbtrace writes.
_KINDS: dict[str, Callable[[Path], bool]] = {
    "report": _is_report,
    "score table": _is_score_table,
    **{kind: partial(_is_vector, kind) for kind in ("probe", "direction", "alignment")},
}


def check_output(
    path: Address | None,
    kind: str,
    flag: str,
    *,
    overwrite: bool = False,
    inputs: Iterable[object] = (),
) -> None:
    """Refuse to write a file of some `kind` where that would fail, or would lose another file.

    An empty file or one of the same kind may be replaced, and with `overwrite` any other. One of
    the run's `inputs` never may, nor a file of another kind in a folder that is one. Inputs that
    are not paths are ignored.
    """
    check_target(path, flag)
    if path is None:
        return
    # A path such as new/../q.csv names an existing file as soon as its folder has been made.
    named = Path(path).expanduser().absolute()
    if not (target := named.resolve()).exists():
        return
    replaceable = not target.stat().st_size or _is_of_kind(target, kind)
    folders = [*(named.parent.resolve() / named.name).parents, *target.parents]
    for source in _existing(inputs):
        inside = any(source.samefile(folder) for folder in folders if folder.exists())
        if source.samefile(target) or (inside and not replaceable):
            raise InputError(
                f"{path} is {'part of ' if inside else ''}an input of this run, so it will not be "
                f"replaced. Give {flag} another name."
            )
    if not (replaceable or overwrite):
        raise InputError(
            f"{path} exists, and is not an sbtrace {kind}. Give {flag} another name, or pass "
            "--overwrite (in Python, overwrite=True) to replace it."
        )


def check_distinct(outputs: dict[str, Address | None]) -> None:
    """Refuse two flags that name the same output, since one would replace the other."""
    flags: dict[Path, str] = {}
    for flag, path in outputs.items():
        if path and (first := flags.setdefault(Path(path).expanduser().resolve(), flag)) != flag:
            raise InputError(f"{first} and {flag} both name {path}. Give each a name of its own.")


def _is_of_kind(path: Path, kind: str) -> bool:
    try:
        return _KINDS[kind](path)
    except (OSError, ValueError, csv.Error, safetensors.SafetensorError):
        return False


def _existing(inputs: Iterable[object]) -> Iterator[Path]:
    for given in inputs:
        # A cube that is already open remembers where it came from.
        given = getattr(given, "encoding", {}).get("source", given)
        if isinstance(given, str | os.PathLike):
            # Unlike Path's, these functions take any text without raising.
            path = os.path.expanduser(os.fspath(given).removeprefix("file://"))  # noqa: PTH111
            if os.path.exists(path):  # noqa: PTH110
                yield Path(path)
