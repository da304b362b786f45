"""Record the settings that a store was made with, and which of its parts are whole.

`ledger/zarr.json` holds the manifest. Each part (a block, or the metadata) gets a receipt,
`ledger/PART.json`, with the size and checksum of each of its files. A part counts only if its
files match its receipt, so no crash, in whatever order it left the files, can fake one. A receipt
also names its settings, so neither can a rival run on an object store, where there is no lock.

A block's tokens share files with those of its neighbours. `token_writer.py` covers those.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from store.disk.folder import Folder
from store.errors import InputError
from store.formats import check_version

GROUP = "ledger"
MANIFEST = f"{GROUP}/zarr.json"
LOCK = f"{GROUP}/lock"
RUN = f"{GROUP}/run.json"  # in place of a manifest and receipts, for a run that is no store
NOTES = f"{GROUP}/pending.json"
KEPT = f"{GROUP}/kept.json"
VERDICTS = f"{GROUP}/verdicts.json"  # a judge's, each under the digest of what it was asked
ROOT = "zarr.json"
METADATA = "metadata"
REGRADING = "regrading"  # In a receipt, the files of grades that are being replaced.
TOKENS_ROOT = "tokens/zarr.json"
TOKEN_CHUNK = r"tokens/[^/]+/c/"


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """Read a JSON object from the store. It is empty if the file is absent or cut short."""
    try:
        content = json.loads(folder.read(name) or b"{}")
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def read_manifest(folder: Folder) -> dict[str, Any]:
    manifest = read_json(folder, MANIFEST).get("attributes", {})
    if not {"format_version", "blocks", "settings"} <= manifest.keys():
        return {}
    check_version("ledger", manifest["format_version"], folder.name)
    if "tokens" in manifest:
        check_version("tokens", manifest["tokens"].get("format_version"), f"{folder.name}/tokens")
    return manifest


def write_manifest(folder: Folder, manifest: Mapping[str, Any]) -> None:
    group = {"zarr_format": 3, "node_type": "group", "attributes": manifest}
    folder.write(MANIFEST, json.dumps(group, indent=2).encode())


def entry(content: bytes | memoryview) -> list[Any]:
    """Return what a receipt says of a file: its size and its checksum."""
    return [len(content), hashlib.sha256(content).hexdigest()]


def read_receipt(folder: Folder, part: int | str) -> dict[str, Any]:
    return read_json(folder, f"{GROUP}/{part}.json")


def files_of(receipt: Mapping[str, Any]) -> list[str]:
    return [*receipt.get("files", []), *receipt.get(REGRADING, [])]


def write_receipt(folder: Folder, part: int | str, receipt: Mapping[str, Any]) -> None:
    folder.write(f"{GROUP}/{part}.json", json.dumps(receipt).encode())


def write_part(
    folder: Folder,
    manifest: Mapping[str, Any],
    part: int | str,
    files: Mapping[str, bytes],
    **more: Any,
) -> None:
    """Write a part's receipt, with `more` added to it, and then its files."""
    listed = {name: entry(data) for name, data in files.items()}
    write_receipt(folder, part, {"settings": _digest(manifest), "files": listed, **more})
    # The roots come last of all: without them, xarray will not open an unfinished store.
    for name in sorted(files, key=lambda name: (name == ROOT, name == TOKENS_ROOT)):
        folder.write(name, files[name])


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["settings"], sort_keys=True).encode()).hexdigest()


def broken_parts(
    folder: Folder, manifest: Mapping[str, Any], *, checksums: bool = True
) -> Iterator[int | str]:
    """Yield the parts that are missing or do not match their receipts.

    Files are hashed only with `checksums`. Chunks of tokens, which can take terabytes, never are.
    """
    sizes = folder.sizes()

    def matches(name: str, listed: object, hashed: bool) -> bool:
        if not isinstance(listed, list) or len(listed) != 2 or sizes.get(name) != listed[0]:
            return False
        return not hashed or _checksum(folder, name) == listed[1]

    parts: list[int | str] = [*range(manifest["blocks"]), METADATA]
    for part in parts:
        name = f"{GROUP}/{part}.json"
        receipt = read_json(folder, name) if name in sizes else {}
        ours = receipt.get("settings") == _digest(manifest) and receipt.get("files")
        if not ours or not all(
            matches(file, listed, hashed)
            for kind, hashed in (("files", checksums), ("chunks", False))
            for file, listed in receipt.get(kind, {}).items()
        ):
            yield part


def check_tokens(folder: Folder) -> None:
    """Hash every chunk of a finished store's tokens."""
    chunks = read_receipt(folder, METADATA).get("chunks", {})
    if damaged := [name for name, listed in chunks.items() if _checksum(folder, name) != listed[1]]:
        raise damaged_tokens(folder.name, damaged)


def damaged_tokens(store: str, names: list[str]) -> InputError:
    return InputError(
        f"{store} is damaged, or was replaced after it was opened: {', '.join(names)} does not "
        "match its checksum. Delete that and run the command that made the cube again, or copy "
        "it again."
    )


def _checksum(folder: Folder, name: str) -> str:
    with folder.open(name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def own_files(folder: Folder) -> list[str]:
    """List the files that receipts name, lost or not, then the receipts. The rest are a user's."""
    present = folder.sizes()
    receipts = [name for name in present if re.fullmatch(rf"{GROUP}/(\d+|{METADATA})\.json", name)]
    listed = [name for receipt in receipts for name in files_of(read_json(folder, receipt))]
    if "tokens" in read_json(folder, MANIFEST).get("attributes", {}):
        listed += [name for name in present if re.match(TOKEN_CHUNK, name)]
    return listed + receipts
