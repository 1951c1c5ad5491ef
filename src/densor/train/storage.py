"""Checkpoint folders on disk, each either absent or whole.

    step-000001000/
        manifest.json   the format's version, a SHA-256 of every other file, and the caller's notes
        arrays/         an Orbax checkpoint of a flat dict

A folder is written under a hidden name and renamed, and is renamed again before it is deleted.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from densor.errors import TrainingError

FORMAT_VERSION = 1
_KEPT = 2
_MANIFEST = "manifest.json"
_PARTIAL = ".densor-partial-"


class Storage:
    def __init__(self, directory: str | os.PathLike):
        self.directory = Path(directory).resolve()
        self._orbax = _checkpointer()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"`checkpoint_dir` cannot be made a directory: {error}") from None
        if not os.access(self.directory, os.W_OK):
            raise ValueError(f"`checkpoint_dir` cannot be written to: {self.directory}")

    def folders(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.directory.iterdir() if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def write(self, step: int, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
        partial = self._hidden_name()
        partial.mkdir()
        self._orbax.save(partial / "arrays", arrays)
        manifest = {"format_version": FORMAT_VERSION, "files": _digests(partial), "notes": notes}
        (partial / _MANIFEST).write_text(json.dumps({**manifest, "digest": _digest(manifest)}, indent=1), "utf-8")
        _flush(*partial.rglob("*"), partial)
        partial.rename(self.directory / f"step-{step:09d}")  # fails if a checkpoint has that name
        _flush(self.directory)
        self._prune()

    def notes(self, folder: Path) -> dict[str, Any]:
        """Raises `TrainingError` unless every file of `folder` is as it was written."""
        try:
            manifest = json.loads((folder / _MANIFEST).read_text("utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise TrainingError(
                    f"The checkpoint {folder} has format version {manifest['format_version']}, and this densor reads "
                    f"up to {FORMAT_VERSION}. It was left as it is. Upgrade densor."
                )
            if manifest.pop("digest") != _digest(manifest):
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            raise self._damaged(folder, _MANIFEST) from None
        found = _digests(folder)
        for name, digest in manifest["files"].items():
            if found.get(name) != digest:
                raise self._damaged(folder, name)
        return manifest["notes"]

    def arrays(self, folder: Path) -> dict[str, np.ndarray]:
        return self._orbax.restore(folder / "arrays")

    def _damaged(self, folder: Path, file: str) -> TrainingError:
        earlier = self.folders()[-2:-1]
        return TrainingError(
            f"The checkpoint {folder} is damaged: {file} is missing or has changed. It was left as it is.\n"
            f"Move it out of that directory to {f'resume from {earlier[0].name}' if earlier else 'start again'}."
        )

    def _hidden_name(self) -> Path:
        return self.directory / f"{_PARTIAL}{uuid.uuid4().hex}"

    def _prune(self) -> None:
        *older, newest = self.folders()
        model = json.loads((newest / _MANIFEST).read_text("utf-8"))["notes"]["leaves"]
        for folder in older[: 1 - _KEPT]:
            try:
                if self.notes(folder)["leaves"] == model:
                    folder.rename(self._hidden_name())
            except TrainingError:
                continue  # what is damaged, or not ours, is for its owner to judge
        for partial in self.directory.glob(_PARTIAL + "*"):
            shutil.rmtree(partial, ignore_errors=True)


def _checkpointer() -> Any:
    try:
        import orbax.checkpoint as ocp
    except ImportError:
        raise ImportError("`checkpoint_dir` needs Orbax: pip install orbax-checkpoint") from None
    # Each process acts alone, since it has all of every array. Otherwise Orbax would wait for the others.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"p{me}")
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _digests(folder: Path) -> dict[str, str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    files = sorted(path for path in (folder / "arrays").rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest(path) for path in files}


def _flush(*paths: Path) -> None:
    """So that after a power cut, too, a new checkpoint is on the disk before an old one is gone."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
