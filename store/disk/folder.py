"""Read and write whole files in a folder, on a local disk or at an fsspec address."""

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import fsspec

from store.errors import DiskFull, InputError

Address = str | os.PathLike[str]


def check_target(path: Address | None, flag: str) -> None:
    """Refuse, before any work is done, a path where no local file could be written."""
    if path is None:
        return
    target = Path(path).expanduser().resolve()
    parent = next(folder for folder in target.parents if folder.exists())
    if (
        "://" in str(path)
        or (target.exists() and not target.is_file())
        or not (parent.is_dir() and os.access(parent, os.W_OK))
    ):
        raise InputError(f"No file can be written at {path}. Give {flag} a local file's name.")


def out_folder(out: Address | None, file: str) -> Path:
    """Return the local folder that --out names, if `file` can be written in it."""
    folder = os.fspath(out or "")
    check_target(os.path.join(folder, file), "--out")  # noqa: PTH118 (Path would hide "://")
    return Path(folder).expanduser()


def write_whole(path: Address, content: bytes) -> None:
    """Write a local file so that a reader, or a crash, finds all of it or what was there before.

    A file that is replaced keeps its permissions, and a link to it stays a link.
    """
    path = Path(path).expanduser().resolve()
    partial = path.with_name(f".{path.name}.partial")
    with naming_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, partial)
                file.write(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def naming_a_full_disk(path: Address, kept: str = "") -> Iterator[None]:
    """Turn a lack of space into an error that names `path`, and says what was `kept`."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, DiskFull) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFull(
            f"The disk is full, so {path} could not be written. {kept}Free some space, and run "
            "the same command again."
        ) from error


class Folder:
    """A folder whose files are named relative to it, wherever it is."""

    def __init__(self, address: Address) -> None:
        self.name = os.fspath(address)
        self.local = "://" not in self.name or self.name.startswith("file://")
        if self.local:
            self.fs = fsspec.filesystem("file")
            self.root = Path(self.name.removeprefix("file://")).expanduser().resolve().as_posix()
        else:
            try:
                self.fs, self.root = fsspec.url_to_fs(self.name, use_listings_cache=False)
                self.fs.exists(self.root)
            except Exception as error:  # Each kind of store has errors of its own.
                raise InputError(
                    f"{self.name} cannot be reached ({error}). Check the address and the "
                    "credentials. For s3://, run: pip install s3fs"
                ) from error

    def sizes(self) -> dict[str, int]:
        """Return the size of every file below the folder, by its relative name."""
        found = self.fs.find(self.root, detail=True)
        return {name.removeprefix(f"{self.root}/"): info["size"] for name, info in found.items()}

    def open(self, name: str) -> io.BufferedIOBase:
        return self.fs.open(f"{self.root}/{name}", "rb")

    def read(self, name: str) -> bytes | None:
        try:
            return self.fs.cat_file(f"{self.root}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        if self.local:
            write_whole(f"{self.root}/{name}", content)
            return
        path = f"{self.root}/{name}"
        try:
            # Object stores, which are the asynchronous ones, have no folders, and asking one for
            # a folder could create a bucket. SFTP and its like need them.
            if not self.fs.async_impl:
                self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(path, content)
        except Exception as error:  # Each kind of store has errors of its own.
            raise InputError(
                f"{self.name} cannot be written ({error}). Check that it has room, and that the "
                "credentials allow writing. Any finished blocks are kept."
            ) from error

    def remove(self, name: str) -> None:
        if self.fs.exists(f"{self.root}/{name}"):
            self.fs.rm_file(f"{self.root}/{name}")
        if self.local:
            for parent in Path(name).parents[:-1]:
                folder = Path(self.root, parent)
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()

    def free_bytes(self) -> float:
        if not self.local:
            return float("inf")
        path = Path(self.root)
        return shutil.disk_usage(next(p for p in [path, *path.parents] if p.exists())).free

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its holder dies."""
        if not self.local:
            yield
            return
        try:
            held = filelock.FileLock(Path(self.root, name)).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing {self.name}. Wait for it to end, or choose another --out."
            ) from None
        with held:
            yield
