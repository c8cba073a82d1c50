"""Keeps a sweep's two YAML files with it, for people to read. No restart needs them."""

import re
from pathlib import Path

from hvdtrain.config.settings import plain
from hvdtrain.config.snapshot import mode_of
from hvdtrain.config.text_keys import takes_text
from hvdtrain.config.yaml_file import read_yaml, to_yaml
from hvdtrain.launch.private_files import write_private
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from hvdtrain.redaction import is_secret_name, redacted, without_secrets
from hvdtrain.runs.ownership.named_files import file_id

_ORDINARY_MODE = 0o666


def _mode_for(original: Path, folder: Path) -> int:
    """A group that may read the original need not be the group that the copy gets."""
    has_same_group = original.stat().st_gid == folder.stat().st_gid
    return mode_of(original) & (_ORDINARY_MODE if has_same_group else 0o606)


def _without_its_secrets(config_file: Path) -> bytes:
    """The file keeps its comments, unless anything in it looks like a secret."""
    content, values = config_file.read_bytes(), read_yaml(config_file, takes_text)
    text = content.decode(errors="replace").replace("\0", "")
    names_one = any(map(is_secret_name, re.findall(r"[\w-]+", text)))
    if names_one or without_secrets(text) != text or redacted(values) != values:
        return to_yaml(redacted(values)).encode()
    return content


def keep_settings(config: SweepConfig, sweep_file: Path | None, source: Path) -> None:
    source.mkdir(exist_ok=True)
    base, copy = Path(config.base), source / "base.yaml"
    if file_id(base) != file_id(copy):
        write_private(copy, _without_its_secrets(base), _mode_for(base, source))
    copy = source / "sweep.yaml"
    if sweep_file is None or file_id(sweep_file) != file_id(copy):
        mode = _mode_for(sweep_file, source) if sweep_file and sweep_file.exists() else _ORDINARY_MODE
        write_private(copy, to_yaml(redacted(plain(config.model_dump()))).encode(), mode)
