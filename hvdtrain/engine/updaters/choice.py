"""Which updater a run gets."""

from collections.abc import Callable

from hvdtrain.engine.updaters.compressed import CompressedUpdater
from hvdtrain.engine.updaters.exact import ExactUpdater
from hvdtrain.engine.updaters.plain import Updater, UpdateSettings

# The first whose test passes, given the settings and the number of ranks.
UPDATERS: dict[type[Updater], Callable[[UpdateSettings, int], bool]] = {
    ExactUpdater: lambda settings, ranks: settings.exact,
    CompressedUpdater: lambda settings, ranks: settings.compression == "bfloat16" and ranks > 1,
    Updater: lambda settings, ranks: True,
}


def choose_updater(settings: UpdateSettings, ranks: int) -> type[Updater]:
    return next(kind for kind, applies in UPDATERS.items() if applies(settings, ranks))
