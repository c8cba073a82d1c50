"""Finds the checkpoint that a command names, and gives all ranks what it holds besides its values."""

import base64
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.runs.checkpoints.checkpoint import COMPUTATION, Checkpoint
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.python_copies import is_own, kept_python
from hvdtrain.runs.checkpoints.store import find_checkpoint
from hvdtrain.runs.migrations.format_2_code.kept import CODE, KeptCode
from hvdtrain.tasks.keeping.archives import unzipped
from hvdtrain.tasks.keeping.python_copy import SOURCE
from hvdtrain.tasks.trained.earlier_formats import RestoredFromEarlierFormat
from hvdtrain.tasks.trained.present_format import RestoredFromPresentFormat
from hvdtrain.tasks.trained.restored import Restored


def find_run(
    place: str | Path,
    which: str | int,
    ranks: Ranks,
    overrides: Mapping[str, Any],
    custom_objects: Mapping[str, Any],
    trust: bool,
) -> Restored:
    found: list[Checkpoint] = []

    def read() -> list[Any]:
        found.append(checkpoint := find_checkpoint(place, which, warnings.warn))
        run_dir, definition = checkpoint.folder.parents[1], checkpoint.manifest.definition
        is_trusted = trust or is_own(run_dir, definition)
        python = kept_python(run_dir, definition) if is_trusted else b""
        archives = [checkpoint.file(COMPUTATION), python, checkpoint.file(CODE)]
        texts = [base64.b64encode(own).decode() for own in archives]
        return [checkpoint.manifest.model_dump(), str(run_dir), is_trusted, texts]

    content, run_dir, is_trusted, texts = ranks.from_chief(read)
    manifest, checkpoint = Manifest.model_validate(content), next(iter(found), None)
    computation, python, code = map(base64.b64decode, texts)
    given = (is_trusted, overrides, custom_objects)
    if manifest.definition.identity.earlier is None:
        return RestoredFromPresentFormat(
            manifest, checkpoint, Path(run_dir), unzipped(python), *given, unzipped(computation)
        )
    kept = KeptCode.from_bytes(code) if code else None
    files = {SOURCE + name: text for name, text in kept.files.items()} if kept else {}
    return RestoredFromEarlierFormat(manifest, checkpoint, Path(run_dir), files, *given, kept)
