"""Which updater a run gets."""

from collections.abc import Callable

from hvdtrain.engine.updaters.compressed import CompressedUpdater
from hvdtrain.engine.updaters.exact import ExactUpdater
from hvdtrain.engine.updaters.plain import Updater, UpdateSettings

# Each with its test of the settings and the number of ranks. A run that passes none gets the plain one.
UPDATERS: dict[type[Updater], Callable[[UpdateSettings, int], bool]] = {
    ExactUpdater: lambda settings, ranks: settings.exact,
    CompressedUpdater: lambda settings, ranks: settings.compression == "bfloat16" and ranks > 1,
}


def choose_updater(settings: UpdateSettings, ranks: int) -> type[Updater]:
    chosen = [kind for kind, applies in UPDATERS.items() if applies(settings, ranks)]
    assert len(chosen) <= 1, "the config must refuse settings that ask for two updaters"
    return chosen[0] if chosen else Updater
