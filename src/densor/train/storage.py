"""Checkpoint folders on disk, each either absent or whole.

    step-000001000/
        manifest.json   the format's version, a SHA-256 of every other file, and the caller's notes
        arrays/         an Orbax checkpoint of a flat dict

A folder is written under a hidden name and renamed, and is renamed again before it is deleted. Only the run that
holds the lock on `densor.lock` writes. That lock is the operating system's, so it ends with its process, however that
dies.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from densor._common.errors import TrainingError

FORMAT_VERSION = 2
_KEPT = 2
_MANIFEST = "manifest.json"
_PARTIAL = ".densor-partial-"
_LOCK = "densor.lock"
# pathlib turns "gs://bucket" into "gs:/bucket". A scheme of one letter would be a drive on Windows.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+(::[A-Za-z0-9+._-]+)*:[/\\]")


class WriteError(TrainingError, OSError):
    """A checkpoint could not be written."""


class Storage:
    def __init__(self, directory: str | os.PathLike):
        if _URL.match(str(directory)):
            raise ValueError(
                f"`checkpoint_dir` must be a path on this machine, not the URL {str(directory)!r}. Use a local "
                "directory and copy its checkpoints there, or mount the storage as a file system."
            )
        self.directory = Path(directory).resolve()
        self._orbax = _checkpointer()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"`checkpoint_dir` cannot be made a directory: {error}. {_advice(error)}") from None
        if not os.access(self.directory, os.W_OK):
            raise ValueError(f"`checkpoint_dir` cannot be written to: {self.directory}")

    def folders(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.directory.iterdir() if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(found, key=_step_of)

    def latest_step(self) -> int:
        return max(map(_step_of, self.folders()), default=0)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs, in any process, from writing here. Raises `TrainingError` if one already does."""
        lock = filelock.FileLock(self.directory / _LOCK)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise TrainingError(
                f"Another run is writing checkpoints to {self.directory}. It was left as it is.\nWait for that run to "
                "end, or use another `checkpoint_dir` for this one."
            ) from None
        except OSError as error:
            raise self._write_error("The lock file", error) from error
        try:
            yield
        finally:
            # Windows cannot delete an open file. There, releasing the lock deletes it.
            with contextlib.suppress(OSError):
                (self.directory / _LOCK).unlink()
            lock.release()

    def write(self, step: int, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
        """Add a checkpoint and delete old ones. If it cannot be written, raise `WriteError` and keep the old."""
        self._delete_partial_folders()  # Those that a killed run left may hold the room that this one needs.
        try:
            self._write_folder(step, arrays, notes)
        except (OSError, ValueError) as error:  # Orbax reports a failed write as a ValueError.
            self._delete_partial_folders()
            raise self._write_error(f"The checkpoint of step {step}", error) from error
        self._prune()

    def _write_folder(self, step: int, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
        partial = self._hidden_name()
        partial.mkdir()
        self._orbax.save(partial / "arrays", arrays)
        manifest = {"format_version": FORMAT_VERSION, "files": _digests(partial), "notes": notes}
        (partial / _MANIFEST).write_text(json.dumps({**manifest, "digest": _digest(manifest)}, indent=1), "utf-8")
        _flush(*partial.rglob("*"), partial)
        partial.rename(self.directory / f"step-{step:09d}")  # fails if a checkpoint has that name
        _flush(self.directory)

    def _write_error(self, what: str, cause: Exception) -> WriteError:
        code = _full_disk_code(cause)
        error = WriteError(
            f"{what} could not be written to {self.directory}: {os.strerror(code) if code else cause}.\n"
            f"{_advice(cause)} Earlier checkpoints were left as they are, and the same call resumes from the newest."
        )
        error.errno = code or getattr(cause, "errno", None)
        return error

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
        self._delete_partial_folders()

    def _delete_partial_folders(self) -> None:
        for partial in self.directory.glob(_PARTIAL + "*"):
            shutil.rmtree(partial, ignore_errors=True)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _full_disk_code(error: Exception) -> int | None:
    """Orbax's errors have no `errno`, so a full disk or quota is recognised by the system's words for it."""
    return next((code for code in (errno.ENOSPC, errno.EDQUOT) if os.strerror(code) in str(error)), None)


def _advice(error: Exception) -> str:
    if _full_disk_code(error):
        return "The disk is full. Free enough space for three checkpoints, or use a `checkpoint_dir` on another disk."
    return "Check that `checkpoint_dir` is a directory that can be written to, on a disk with free space."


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
    for path in paths:
        if path.is_dir() and os.name == "nt":  # Windows cannot open a directory, and flushes only writable files.
            continue
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
