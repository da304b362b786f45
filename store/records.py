"""Save a small Dataset as one JSON file: the trials of `unlock`, or the players of `game`."""

import json
from pathlib import Path

import xarray as xr

from store.disk.folder import Address, write_whole
from store.errors import InputError
from store.formats import check_version, current_version


def record_path(folder: Address, kind: str) -> Path:
    return Path(folder).expanduser() / f"{kind}.json"


def save_record(record: xr.Dataset, folder: Address, kind: str) -> xr.Dataset:
    """Write KIND.json in a folder, and return the record as it will be read."""
    stamped = record.assign_attrs(kind=kind, format_version=current_version(kind))
    write_whole(record_path(folder, kind), json.dumps(stamped.to_dict(), allow_nan=False).encode())
    return open_record(folder, kind)


def open_record(source: xr.Dataset | Address, kind: str) -> xr.Dataset:
    """Read KIND.json, given it or its folder. A Dataset is returned as it is."""
    if isinstance(source, xr.Dataset):
        return source
    path = Path(source).expanduser()
    path = path if path.is_file() else record_path(path, kind)
    try:
        content = json.loads(path.read_bytes())
        if content["attrs"]["kind"] != kind:
            raise KeyError(kind)
        check_version(kind, content["attrs"]["format_version"], str(path))
        return xr.Dataset.from_dict(content).assign_attrs(folder=str(path.parent))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(
            f"{source} holds no finished run. To make or finish one, run `sbtrace {kind} --model "
            f"MODEL --out {source}`."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} was not written by `sbtrace {kind}`, or is damaged. Move it away, or choose "
            "another folder."
        ) from None
