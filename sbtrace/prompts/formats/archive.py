"""Open zip archives, which hold Inspect's `.eval` logs and Excel workbooks."""

import io
import re
import struct
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from sbtrace.prompts.formats.documents import parse_json
from sbtrace.prompts.limits import check_size
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source
from store import InputError

if sys.version_info >= (3, 14):
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import zipfile

DAMAGE = (
    *(zipfile.BadZipFile, zstd.ZstdError, zlib.error, struct.error),
    *(OSError, EOFError, RuntimeError, ValueError),
)
DIRECTORY_ENTRY = b"PK\x01\x02"  # Every entry of a zip file's directory starts with these bytes.


def open_zip(data: bytes, name: str, remedy: str) -> zipfile.ZipFile:
    """Open an archive, and refuse it if it would unpack to more than the size limit."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except DAMAGE as error:
        raise InputError(f"{name} cannot be opened as {remedy}") from error
    check_size(sum(member.file_size for member in archive.infolist()), f"{name}, unpacked,")
    return archive


def read_eval(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read a `.eval` log as one record, which is laid out like Inspect's `.json` log.

    Samples are unpacked only as they are used. Inspect always writes them in UTF-8, so the
    `encoding` option does not apply.
    """
    remedy = "an Inspect log. Copy it again once the run has ended."
    archive = open_zip(data, name, remedy)
    if not _lists_every_member(archive):
        raise InputError(f"{name}: its list of contents is damaged. Copy the log again.")
    members = dict.fromkeys(archive.namelist())  # A sample that is logged again keeps its name.

    def documents(pattern: str) -> Iterator[Any]:
        for member in filter(re.compile(pattern).fullmatch, members):
            try:
                text = _unpack(archive, archive.getinfo(member)).decode()
            except DAMAGE as error:
                raise InputError(f"{name}: {member} is damaged. Copy the log again.") from error
            yield from (value for _, value in parse_json(text, f"{name}, {member}"))

    # Until a run ends, only its journal has a header.
    header = next(documents(r"header\.json"), None) or next(documents(r"_journal/start\.json"), 0)
    if not isinstance(header, dict) or "eval" not in header:
        raise InputError(f"{name} has no header, so it cannot be opened as {remedy}")
    return Source(name, [Record(name, header | {"samples": documents(r"samples/.*\.json")})])


def _lists_every_member(archive: zipfile.ZipFile) -> bool:
    """Check the directory, which has no checksum, for damage that would hide a sample.

    Opening a member makes zipfile compare its name with the one that is stored beside its data.
    A damaged length makes an entry take the following entries for its own comment or extra field.
    """
    try:
        for member in archive.infolist():
            archive.open(member).close()
    except DAMAGE:
        return False
    return not any(DIRECTORY_ENTRY in m.extra + m.comment for m in archive.infolist())


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        if member.compress_type != zipfile.ZIP_ZSTANDARD:
            return stream.read()
        # Inspect starts a new zstd frame every 200 MiB. zipfile stops after the first frame, and
        # ZstdFile reads them all. Opening the member has moved the file to the start of its data.
        assert archive.fp is not None
        packed = io.BytesIO(archive.fp.read(member.compress_size))
    with zstd.ZstdFile(packed) as frames:
        content = frames.read(member.file_size)
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile(member.filename)
    return content
