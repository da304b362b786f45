"""Zip archives: Inspect's `.eval` logs, and the outside of a workbook."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from sbtrace.prompts.formats.documents import parse_json
from sbtrace.prompts.limits import check_size
from sbtrace.prompts.records import Record, Source
from store import InputError

ZSTD = 93
DAMAGE = (BadZipFile, zlib.error, struct.error, OSError, EOFError, RuntimeError, ValueError)


def open_zip(data: bytes, name: str, remedy: str) -> ZipFile:
    try:
        archive = ZipFile(io.BytesIO(data))
    except DAMAGE as error:
        raise InputError(f"{name} cannot be opened as {remedy}") from error
    check_size(sum(member.file_size for member in archive.infolist()), f"{name}, unpacked,")
    return archive


def read_eval(data: bytes, name: str) -> Source:
    """One record, as from a `.json` log. Its samples are unpacked only as they are used."""
    remedy = "an Inspect log. Copy it again once the run has ended."
    archive = open_zip(data, name, remedy)
    if not _listed_whole(archive, data):
        raise InputError(f"{name}: its list of contents is damaged. Copy the log again.")
    members = dict.fromkeys(archive.namelist())  # A sample logged again keeps its name.

    def documents(pattern: str) -> Iterator[Any]:
        for member in filter(re.compile(pattern).fullmatch, members):
            try:
                content = _unpack(archive, member, data)
            except DAMAGE as error:
                raise InputError(f"{name}: {member} is damaged. Copy the log again.") from error
            yield from (value for _, value in parse_json(content, f"{name}, {member}"))

    # Until a run ends, only its journal has a header.
    header = next(documents(r"header\.json"), None) or next(documents(r"_journal/start\.json"), 0)
    if not isinstance(header, dict) or "eval" not in header:
        raise InputError(f"{name} has no header, so it cannot be opened as {remedy}")
    return Source(name, [Record(name, header | {"samples": documents(r"samples/.*\.json")})])


def _listed_whole(archive: ZipFile, data: bytes) -> bool:
    """The directory has no checksum, and a sample that it misnames or omits would just be gone."""
    members, end = archive.infolist(), data.rfind(b"PK\x05\x06")
    counted = int.from_bytes(data[end + 10 : end + 12], "little") == min(len(members), 0xFFFF)
    return counted and all(
        data.startswith(member.orig_filename.encode(), member.header_offset + 30)
        for member in members
    )


def _unpack(archive: ZipFile, member: str, data: bytes) -> bytes:
    info = archive.getinfo(member)
    if info.compress_type != ZSTD:
        return archive.read(info)
    # zipfile has no zstd before Python 3.14. The data follows 30 bytes, a name and an extra field.
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26))
    packed = data[start : start + info.compress_size]
    content = pa.decompress(packed, info.file_size, codec="zstd", asbytes=True)
    if zlib.crc32(content) != info.CRC:
        raise BadZipFile(member)
    return content
