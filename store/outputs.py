"""Write the single files that a user names: reports, tables of scores, probes and their like.

A file that is already there is replaced only if sbtrace wrote it, as the same kind of file, and
nobody has changed it since. No option overrides that.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from store.disk.folder import Address, check_target, write_whole
from store.disk.ledger import MANIFEST
from store.errors import InputError
from store.options import Options

# The endings of each kind of file. The first is the one that a study gives it.
SUFFIXES = {
    "report": (".html", ".htm"),
    "score table": (".csv", ".parquet"),
    **dict.fromkeys(("probe", "direction", "alignment"), (".safetensors",)),
}
_PAGE_CHECKSUM = re.compile(rb"<!-- sbtrace sha256:(\w+) -->\n?")


def write_output(path: Address, kind: str, content: bytes) -> None:
    """Write a file with its checksum, by which a later run knows that it may replace it."""
    check_output(path, kind)
    if kind == "report":
        content += b"<!-- sbtrace sha256:%s -->\n" % _checksum(content)
    write_whole(path, content)
    if kind == "score table":
        write_whole(_checksum_file(Path(path).expanduser().resolve()), _checksum(content))


def check_outputs(
    options: Options, inputs: Iterable[object], folder: Address | None = None
) -> None:
    """Refuse, before any work, the files that a run could not write or would have to lose.

    Args:
        options: Those that are declared with `writes` name the files.
        inputs: What the run reads. Anything that is no path is ignored.
        folder: The run's own folder, which may not exist yet.
    """
    read = list(existing(inputs))
    own = Path(folder).expanduser().resolve() if folder else None
    taken = {own: "The run's folder"}
    for name, declared in options.declared().items():
        if not declared.writes or (path := getattr(options, name)) is None:
            continue
        target, flag = Path(path).expanduser().resolve(), f"`{name}=`"
        if (first := taken.setdefault(target, flag)) != flag:
            raise InputError(f"{first} and {flag} both name {path}. Give each a name of its own.")
        if target.exists() and any(map(target.samefile, read)):
            raise InputError(
                f"{path} is an input of this run, so it will not be replaced. Give {flag} another "
                "name."
            )
        check_output(path, declared.writes, flag, own)


def check_output(path: Address, kind: str, flag: str = "it", folder: Path | None = None) -> None:
    """Refuse to write a file of some `kind` where that would fail, or would lose another file."""
    check_target(path, flag)
    # A path such as new/../q.csv names an existing file as soon as its folder has been made.
    target = Path(path).expanduser().resolve()
    if target.exists() and target.stat().st_size and not _is_unchanged(target, kind):
        raise InputError(
            f"{path} is not a {kind} as sbtrace wrote it, so it will not be replaced. Move that "
            f"file away, or give {flag} another name."
        )
    runs = (one for one in target.parents if one == folder or (one / MANIFEST).exists())
    if target.suffix.lower() not in SUFFIXES[kind] and (run := next(runs, None)):
        raise InputError(
            f"{path} is inside {run}, which may need that name for a file of its own. Give {flag} "
            f"a name outside it, or one that ends in {SUFFIXES[kind][0]}."
        )


def _is_unchanged(path: Path, kind: str) -> bool:
    try:
        if kind == "report":
            return _is_unchanged_page(path)
        if kind == "score table":
            return _checksum_file(path).read_bytes() == _checksum(path.read_bytes())
        return _is_unchanged_tensors(path, kind)
    except (OSError, TypeError, safetensors.SafetensorError):
        return False


def _is_unchanged_tensors(path: Path, kind: str) -> bool:
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata() or {}
    if header.keys() != {"kind", "format_version", "fields", "sha256"} or header["kind"] != kind:
        return False
    return header["sha256"] == tensors_checksum(header, safetensors.numpy.load_file(path))


def _is_unchanged_page(path: Path) -> bool:
    with path.open("rb") as file:
        if b"<title>sbtrace " not in file.read(1024):
            return False
    page = path.read_bytes()
    found = _PAGE_CHECKSUM.search(page)  # The pages of sbtrace 0.1 have none.
    return not found or found[1] == _checksum(page.replace(found[0], b""))


def tensors_checksum(header: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.get("fields", "").encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_file(table: Path) -> Path:
    """A CSV file has no room for a checksum, so a table's lies beside it."""
    return table.with_name(f".{table.name}.sha256")


def existing(inputs: Iterable[object]) -> Iterator[Path]:
    """Yield those of the inputs that are paths of local files or folders."""
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            # Unlike Path's, these functions take any text without raising.
            path = os.path.expanduser(os.fspath(given).removeprefix("file://"))  # noqa: PTH111
            if os.path.exists(path):  # noqa: PTH110
                yield Path(path)
