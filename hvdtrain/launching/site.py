"""A centre's settings, in a file of their own, so that a config moves between centres unchanged."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from hvdtrain.config.section import AsList, Count, Section
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.errors import InputError

Words = Annotated[list[str], AsList]


class SiteSettings(Section):
    """Each is the default of the option of that name."""

    scheduler: Literal["slurm", "pbs"] | None = None
    launcher: str | None = None
    mpi: str | None = None
    account: str | None = None
    partition: str | None = None
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    gpus_per_node: Count | None = None
    mem: str | None = None
    setup: Words = Field(default_factory=list)
    directives: Words = Field(default_factory=list)


def read_site(named: Path | None) -> SiteSettings:
    if named is None and "HVDTRAIN_SITE" in os.environ:
        named = Path(os.environ["HVDTRAIN_SITE"])
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "hvdtrain", "site.yaml")
    path = named or usual
    if path.is_file():
        return SiteSettings.parse(read_yaml(path), str(path))
    if named:
        raise InputError(f"There is no site file {named}.")
    return SiteSettings()
