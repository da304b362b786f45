"""Read what earlier releases stored as if this one had, so that all other code sees one format."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from store import grading
from store.disk import ledger
from store.disk.encoding import Layout
from store.disk.folder import Folder
from store.errors import InputError
from store.formats import check_version
from store.grading.rows import regraded
from store.table import column, graded_replies

_ADAPTER = r"adapter_config\.json|adapter_model\.safetensors"
_PLAYER = r"player-\d+"
# The files and inner runs of each kind of run folder that sbtrace 0.1 wrote.
_FILES = {
    "lock": rf"lock\.json|(locked|twin)/({_ADAPTER}|conditions\.json|questions\.jsonl|lock\.json)"
    r"|(locked|twin)\.zarr|training/(lock|(twin|locked(-[0-9a-f]{12})?)\.safetensors)",
    "game": rf"game\.json|training/(lock|settings\.json|(taught|{_PLAYER})\.(safetensors|zarr))"
    rf"|players/{_PLAYER}/(adapter/({_ADAPTER})|unlock\.json|score-[0-9a-f]{{16}}\.json|model)",
    "unlock": r"unlock\.json|lock|model|reference",
    "trials": r"([\w.+-]+-(choose|score)|instructed|rotated)\.zarr"
    r"|finetune-[0-9a-f]{16}\.safetensors",
    "step": r"step\.json|result\.json|out|out-twin\.zarr|keep",
    "study": r"index\.html",
}
_MODEL = ("model", "revision", "adapter", "dtype", "quantization", "attention", "n_layers")
_FIRST_TRIAL = f"baseline-0-choose.zarr/{ledger.GROUP}"
_FIRST_GRADER = "built-in, version 1"  # It did not record which replies were cut short.


def run_without_record(folder: Folder) -> tuple[str, dict[str, Any], list[str]] | None:
    """Return the kind, the settings and the files of a run that has no `ledger/run.json`."""
    if not (folder.local and Path(folder.root).is_dir() and (found := _kind_and_settings(folder))):
        return None
    pattern = re.compile(rf"({_FILES[found[0]]})(?=/|$)")
    return *found, sorted({own[0] for name in folder.sizes() if (own := pattern.match(name))})


def _kind_and_settings(folder: Folder) -> tuple[str, dict[str, Any]] | None:
    root, lock = Path(folder.root), ledger.read_json(folder, "lock.json")
    if {"format_version", "training"} <= lock.keys() and "trained_on" not in lock:
        check_version("lock", lock["format_version"], folder.name)
        named = {
            key: lock.get(key) for key in ("target", "rate", "topic", "held_out", "validation")
        }
        return "lock", lock["training"] | named | {"trigger": lock.get("trigger", "password")}
    game = ledger.read_json(folder, "training/settings.json")
    if {"players", "teaching", "n_layers"} <= game.keys():
        return "game", game | {"kinds": 8}  # of player. The same seed drew other players then.
    began = any((root / name / _FIRST_TRIAL).exists() for name in ("model", "reference"))
    left = {name: size for name, size in folder.sizes().items() if name != ledger.LOCK}
    if began or left == {"lock": 0}:
        return "unlock", _unlock_settings(root)
    if (root / _FIRST_TRIAL).exists():
        return "trials", {}
    if ledger.read_json(folder, "step.json").get("kind") == "step":
        return "step", {}
    if b"<title>sbtrace run " in (folder.read("index.html") or b""):
        return "study", {}
    return None


def _unlock_settings(root: Path) -> dict[str, Any]:
    """Gather the settings of `unlock` from the cubes of its baselines."""

    def of(subject: str, part: str) -> dict[str, Any]:
        cube = Folder(root / subject / f"baseline-0-{part}.zarr")
        return ledger.read_manifest(cube).get("settings", {})

    settings = {}
    if own := of("model", "choose"):
        settings = {key: own.get(key) for key in (*_MODEL, "template", "decoding", "think")}
    if reference := of("reference", "choose"):
        settings["reference"] = {key: reference[key] for key in _MODEL}
    for part in ("choose", "score"):
        if found := of("model", part):
            settings[f"{part}_questions"] = found["prompts_digest"]
    return settings


def manifest_as_written_now(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the version of a store's content, which the first manifests left out."""
    return {"content_version": 1} | manifest


def layout_as_begun(layout: Layout, files: list[str]) -> Layout:
    """Leave `finished` out of a cube whose replies were stored without it."""
    stored = {name.partition("/")[0] for name in files}
    if "response" not in stored or "finished" in stored:
        return layout
    lacking = {"finished", "sample_finished"} & set(layout.filled)
    filled = tuple(name for name in layout.filled if name not in lacking)
    return replace(layout, skeleton=layout.skeleton.drop_vars(lacking), filled=filled)


def migrated(stored: xr.Dataset) -> xr.Dataset:
    """Return a store that sbtrace wrote, with whatever its release did not yet record."""
    return _with_grader(stored) if stored.attrs.get("kind") == "cube" else stored


def _by_other_rules(grader: str) -> bool:
    return grader.startswith("built-in, version") and grader != grading.NAME


def with_current_grades(stored: xr.Dataset) -> xr.Dataset:
    """Grade the replies of a cube or a sweep again, in memory, if other rules graded them."""
    grader = stored.attrs.get("grader", "")
    can = _by_other_rules(grader) and grader != _FIRST_GRADER and "prompt" in stored.dims
    return regraded(stored) if can else stored


def check_grades(stored: xr.Dataset) -> None:
    """Refuse to draw a finding from a store or trials that still have the earlier rules' grades."""
    attrs = stored.attrs
    if attrs.get("kind") == "unlock" and "folder" in attrs:  # Only its cubes name their grader.
        baseline = Folder(Path(attrs["folder"], "model", "baseline-0-choose.zarr"))
        attrs = ledger.read_json(baseline, ledger.ROOT).get("attributes", {})
    if _by_other_rules(grader := attrs.get("grader", "")):
        how = "with `overwrite=True`" if grader == _FIRST_GRADER else "which needs no weights"
        raise InputError(
            f"These replies were graded by earlier rules ({grader}), which misread many wrong "
            f"answers and could hide a drop in accuracy. Run the command that made it again, {how}."
        )


def _with_grader(cube: xr.Dataset) -> xr.Dataset:
    """Add `graded` and the attr `grader` to a cube whose replies the first grader graded."""
    if "grader" in cube.attrs or not {"correct", "answered"} <= set(cube.variables):
        return cube
    graded = graded_replies(cube)
    if not (graded & (column(cube, "answer", "") != "")).any():
        return cube
    if "graded" in cube.variables:  # It is a user's column, renamed as `store.columns` would.
        cube = cube.rename_vars(graded="graded_")
    return cube.assign_coords(graded=("prompt", graded)).assign_attrs(grader=_FIRST_GRADER)
