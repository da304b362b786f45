"""Record the settings that a store was made with, and which of its parts are whole.

`ledger/zarr.json` holds the manifest. Each part (a block, or the metadata) gets a receipt,
`ledger/PART.json`, with the size and checksum of each of its files. A part counts only if its
files match its receipt, so no crash, in whatever order it left the files, can fake one. A receipt
also names its settings, so neither can a rival run on an object store, where there is no lock.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from store.disk.folder import Folder
from store.formats import check_version

GROUP = "ledger"
MANIFEST = f"{GROUP}/zarr.json"
LOCK = f"{GROUP}/lock"
NOTES = f"{GROUP}/pending.json"
KEPT = f"{GROUP}/kept.json"
ROOT = "zarr.json"
METADATA = "metadata"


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
    return manifest


def write_manifest(folder: Folder, manifest: Mapping[str, Any]) -> None:
    group = {"zarr_format": 3, "node_type": "group", "attributes": manifest}
    folder.write(MANIFEST, json.dumps(group, indent=2).encode())


def write_part(
    folder: Folder, manifest: Mapping[str, Any], part: int | str, files: Mapping[str, bytes]
) -> None:
    listed = {name: [len(data), hashlib.sha256(data).hexdigest()] for name, data in files.items()}
    receipt = {"settings": _digest(manifest), "files": listed}
    folder.write(f"{GROUP}/{part}.json", json.dumps(receipt).encode())
    # The root comes last of all: without it, xarray will not open an unfinished store.
    for name in sorted(files, key=lambda name: name == ROOT):
        folder.write(name, files[name])


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["settings"], sort_keys=True).encode()).hexdigest()


def broken_parts(
    folder: Folder, manifest: Mapping[str, Any], *, checksums: bool = True
) -> Iterator[int | str]:
    """Yield the parts that are missing or do not match their receipts."""
    sizes = folder.sizes()

    def matches(name: str, entry: object) -> bool:
        if not isinstance(entry, list) or len(entry) != 2 or sizes.get(name) != entry[0]:
            return False
        if not checksums:
            return True
        with folder.open(name) as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == entry[1]

    parts: list[int | str] = [*range(manifest["blocks"]), METADATA]
    for part in parts:
        name = f"{GROUP}/{part}.json"
        receipt = read_json(folder, name) if name in sizes else {}
        ours = receipt.get("settings") == _digest(manifest) and receipt.get("files")
        if not ours or not all(matches(*item) for item in receipt["files"].items()):
            yield part


def own_files(folder: Folder) -> list[str]:
    """List the files that receipts name, then the receipts. Any others belong to the user."""
    present = folder.sizes()
    receipts = [name for name in present if re.fullmatch(rf"{GROUP}/(\d+|{METADATA})\.json", name)]
    listed = [name for receipt in receipts for name in read_json(folder, receipt).get("files", [])]
    return [name for name in listed if name in present] + receipts
