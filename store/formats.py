"""The version of each kind of file that sbtrace stores.

To change a format, raise its `writes`, add the new number to its `reads`, and teach `migrations.py`
the difference. No number ever leaves `reads`: what users stored with a release must keep opening.
"""

from dataclasses import dataclass

from store.errors import InputError


@dataclass(frozen=True)
class Format:
    writes: int
    reads: tuple[int, ...]


FORMATS = {
    "ledger": Format(writes=1, reads=(1,)),  # the manifest and receipts of a cube or a sweep
    "run": Format(writes=1, reads=(1,)),  # the settings and files of any other run's folder
    "cube": Format(writes=1, reads=(1,)),
    "tokens": Format(writes=1, reads=(1,)),  # the group of that name in a cube
    # 1 is scored by probabilities and 2 by replies, and 3 holds patches in place of directions.
    "sweep": Format(writes=3, reads=(1, 2, 3)),
    "probe": Format(writes=3, reads=(1, 2, 3)),  # 1 is linear, 2 an MLP, and 3 reads tokens
    "direction": Format(writes=1, reads=(1,)),
    "alignment": Format(writes=1, reads=(1,)),
    "lock": Format(writes=1, reads=(1,)),
    "unlock": Format(writes=2, reads=(1, 2)),  # 2 adds replies, ordinary prompts and controls
    "game": Format(writes=1, reads=(1,)),
    "step": Format(writes=1, reads=(1,)),  # what a study notes of each of its steps
}


def current_version(kind: str) -> int:
    """Return the version in which files of this kind are written."""
    return FORMATS[kind].writes


def check_version(kind: str, version: object, name: str) -> None:
    """Refuse the file `name` unless this release can read its version."""
    readable = FORMATS[kind].reads
    if version not in readable:
        raise InputError(
            f"{name} has format {version}, and this sbtrace reads a {kind} of format "
            f"{' or '.join(map(str, readable))}. Upgrade sbtrace."
        )
