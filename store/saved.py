"""Write and read the safetensors files that hold probes, directions and alignments."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import safetensors.numpy

from store.disk.folder import Address
from store.errors import InputError
from store.formats import check_version, current_version
from store.outputs import tensors_checksum, write_output


@dataclass(frozen=True, eq=False)
class Saved:
    """A dataclass whose arrays are saved as tensors, and its other fields as JSON in the header."""

    kind: ClassVar[str]
    # Several classes may share a kind. Each then writes the oldest version that can hold it.
    version: ClassVar[int | None] = None
    # The fields that come first in the header, whose order its checksum depends on.
    leading_fields: ClassVar[tuple[str, ...]] = ()

    def save(self, path: Address) -> None:
        """Write this to a local safetensors file. Its folder is made if need be."""
        self.check_finite(f"The {self.kind}")
        names = [*self.leading_fields, *(f.name for f in fields(self))]
        values = {name: getattr(self, name) for name in names}
        if values.get("site") == "residual":  # The format leaves out the default site.
            del values["site"]
        arrays = {
            f.name: np.ascontiguousarray(values.pop(f.name))
            for f in fields(self)
            if f.type is np.ndarray
        }
        header = {
            "kind": self.kind,
            "format_version": str(self.version or current_version(self.kind)),
            "fields": json.dumps(values, default=lambda number: number.item()),
        }
        header["sha256"] = tensors_checksum(header, arrays)
        write_output(path, self.kind, _with_sorted_header(safetensors.numpy.save(arrays, header)))

    @classmethod
    def load(cls, path: Address) -> Self:
        """Read a file that `save` wrote. One that is damaged or of another kind is refused."""
        header, arrays = read_safetensors(path)
        if header.get("kind") != cls.kind:
            raise InputError(f"{path} is not a saved {cls.kind}. Give a file that `save=` wrote.")
        version = header.get("format_version", "")
        if not version.isdecimal():
            raise _damaged(path, "it has no version")
        check_version(cls.kind, int(version), str(path))
        # The checksum is optional in the format.
        if "sha256" in header and header["sha256"] != tensors_checksum(header, arrays):
            raise _damaged(path, "its checksum does not match")
        cls._check_class(path, int(version))
        try:
            loaded = cls(**arrays, **json.loads(header["fields"]))
            loaded.check_finite(str(path))
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise _damaged(path, error) from error
        return loaded

    @classmethod
    def _check_class(cls, path: Address, version: int) -> None:
        if cls.version not in (None, version):
            raise InputError(
                f"{path} is another sort of {cls.kind} than a {cls.__name__}, which is needed "
                "here. Give another file, or in Python read it with store.read_detector."
            )

    def check_finite(self, name: str) -> None:
        """Refuse NaN and infinity, with which a probe would quietly flag nothing."""
        for f in fields(self):
            if f.type in (np.ndarray, float) and not np.isfinite(getattr(self, f.name)).all():
                raise _damaged(name, f"its {f.name} is not finite")


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors writes its metadata in a random order, so one probe would give many files."""
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size]), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[8 + size :]


def _damaged(name: object, reason: object) -> InputError:
    return InputError(f"{name} is damaged ({reason}). Copy it again, or make a new one.")


def read_safetensors(path: Address) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    if not Path(path).expanduser().is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            return file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as float32 safetensors ({error}). Save or copy it again."
        ) from error
