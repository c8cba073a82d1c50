"""A centre's settings, in a file of their own, so that a config moves between centres unchanged."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from hvdtrain.config.section import AsList, Count, Section
from hvdtrain.config.yaml_file import NULL, KeyPath, read_yaml
from hvdtrain.errors import InputError

Words = Annotated[list[str], AsList]
_NUMBERS_AND_SWITCHES = ("ranks_per_node", "cpus_per_rank", "gpus_per_node", "gres")


class SiteSettings(Section):
    """The keys of a site file. Each gives the default of the option with the same name."""

    scheduler: Literal["slurm", "pbs"] | None = None
    launcher: str | None = None
    mpi: str | None = None
    account: str | None = None
    partition: str | None = None
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    gpus_per_node: Count | None = None
    gres: bool | None = None
    mem: str | None = None
    setup: Words = Field(default_factory=list)
    directives: Words = Field(default_factory=list)


def _is_text(path: KeyPath, word: str) -> bool:
    """Returns whether a word of the site file stays text. An account such as 012345 is not a number."""
    return not NULL.match(word) and not (path and path[0] in _NUMBERS_AND_SWITCHES)


def read_site(named: Path | None) -> SiteSettings:
    if named is None and os.environ.get("HVDTRAIN_SITE"):
        named = Path(os.environ["HVDTRAIN_SITE"])
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "hvdtrain", "site.yaml")
    path = named or usual
    if path.is_file():
        return SiteSettings.parse(read_yaml(path, _is_text, may_be_empty=True), str(path))
    if named:
        raise InputError(f"There is no site file {named}.")
    return SiteSettings()
