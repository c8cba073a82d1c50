"""Taking a run folder for one job, and recording each attempt in it."""

import platform
import sys
import time
from contextlib import suppress
from importlib import metadata
from typing import Any

import hvdtrain
from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.sources import keep_sources
from hvdtrain.system.files import write_text


def versions() -> dict[str, str]:
    found = {"hvdtrain": hvdtrain.__version__, "python": platform.python_version()}
    for package in ("tensorflow", "keras", "numpy", "horovod", "mpi4py"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


class FolderOwner:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.lock = folder, FolderLock(folder.path)
        self._made_folder = False

    def take(self) -> None:
        folder = self.folder
        ours = (folder.config_file, folder.metrics_file, folder.result_file)
        if not folder.is_run() and (foreign := [path.name for path in ours if path.exists()]):
            raise InputError(
                f"run_dir: {folder.path} holds a {foreign[0]} that a run would overwrite. Choose a new "
                "folder."
            )
        try:
            self._made_folder = not folder.path.exists()
            folder.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except OSError as error:
            raise InputError(f"run_dir: cannot write to {folder.path}: {error.strerror}.") from None

    def record_attempt(self, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        self.folder.add_attempt(
            {"time": time.time(), **facts, "command": sys.orig_argv, "versions": versions()}
        )
        self.folder.result_file.unlink(missing_ok=True)
        write_text(self.folder.config_file, to_yaml(settings))
        keep_sources(settings, self.folder.path / "source")

    def release(self) -> None:
        with suppress(OSError):
            self.lock.release()
            if self._made_folder:
                self.folder.path.rmdir()  # Succeeds only if the run was refused before it wrote anything.
