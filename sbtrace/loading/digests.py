"""Hash a file, and remember the digest of a large one for as long as the file is untouched."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

LARGE = 2**26  # bytes
# Some file systems count whole seconds, so a second change this soon could leave no mark.
SETTLED = 2.0  # seconds


def file_digest(path: Path) -> bytes:
    """Return a file's SHA-256."""
    stat = path.stat()
    # Unlike the time of modification, `ctime` cannot be set back, as `cp -p` and `rsync` would.
    marks = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    name = hashlib.sha256(ascii(marks).encode()).hexdigest()
    kept = Path(constants.HF_ASSETS_CACHE, "sbtrace", "digests", name)
    worth_keeping = stat.st_size >= LARGE and time.time() - stat.st_ctime > SETTLED
    with suppress(OSError):
        if len(digest := kept.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if worth_keeping:
        with suppress(OSError):  # A cluster's home folder may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(digest)
    return digest
