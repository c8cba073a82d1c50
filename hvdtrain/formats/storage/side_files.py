"""Files beside a data file that say how to read it, such as GDAL's .aux.xml or TFDS's features.json.

They go by their names and not their paths, so that files that are alike can share what is noted of them.
A leading * stands for the data file's own name.
"""

from collections.abc import Iterable

from hvdtrain.formats.storage.locations import exists
from hvdtrain.formats.storage.stamps import Stamp, stamp_of

SideFiles = dict[str, Stamp | None]  # A file that is absent has None, since it may be added later.


def side_path(path: str, name: str) -> str:
    if name.startswith("*"):
        return path + name[1:]
    folder, slash, _ = path.rpartition("/")
    return folder + slash + name


def stamp_if_there(path: str) -> Stamp | None:
    return stamp_of(path) if exists(path) else None


def stamps_beside(path: str, names: Iterable[str]) -> SideFiles:
    """Returns the side files as they are now. A probe calls it before it reads them, to miss no change."""
    return {name: stamp_if_there(side_path(path, name)) for name in names}
