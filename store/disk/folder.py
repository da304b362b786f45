"""Read and write whole files in a folder, on a local disk or at an fsspec address."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import fsspec

from store.errors import DiskFull, FolderTaken, InputError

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


def write_whole(path: Address, content: bytes) -> None:
    """Write a local file so that a reader, or a crash, finds all of it or what was there before.

    A file that is replaced keeps its permissions, and a link to it stays a link.
    """
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{target.name}.partial")
    with naming_a_full_disk(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if target.exists():
                partial.touch()
                partial.chmod(target.stat().st_mode | stat.S_IWUSR)  # before it has any content
            partial.write_bytes(content)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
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
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        if self.local:
            path = Path(self.root, name)
            if path.is_symlink():  # It may lead to a file that another copy of the store shares.
                path.unlink()
            write_whole(path, content)
            return
        address = f"{self.root}/{name}"
        try:
            # Object stores, which are the asynchronous ones, have no folders, and asking one for
            # a folder could create a bucket. SFTP and its like need them.
            if not self.fs.async_impl:
                self.fs.makedirs(address.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(address, content)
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
            raise FolderTaken(
                f"Another run is writing {self.name}. Wait for it to end, or choose another folder."
            ) from None
        with held:
            yield
