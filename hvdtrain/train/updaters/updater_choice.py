"""Which way to reduce, and which way to apply, a run gets."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.errors import InputError
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.updaters.by_optimizer import ByOptimizer
from hvdtrain.train.updaters.compressed import CompressedUpdater
from hvdtrain.train.updaters.exact import ExactUpdater
from hvdtrain.train.updaters.layout import Layout
from hvdtrain.train.updaters.on_gpu_link import OverlappedOnGpuUpdater
from hvdtrain.train.updaters.one_host import OneHostUpdater
from hvdtrain.train.updaters.overlapped import OverlappedUpdater
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.train.updaters.shared_adam import SharedAdam, obstacle_to_sharing
from hvdtrain.train.updaters.update_settings import Applier, UpdateSettings

_LARGE_MODEL = 1 << 20  # With fewer weights, extra calls cost more than sharing or overlapping gains.
_HUGE_TABLE = 1 << 26  # This counts values.


class Situation(NamedTuple):
    settings: UpdateSettings
    ranks: int
    overlaps: bool
    has_gpu_link: bool
    shares_all: bool  # All ranks update one copy of the weights.


# A run gets the first whose test it passes.
UPDATERS: dict[type[Updater], Callable[[Situation], bool]] = {
    CompressedUpdater: lambda run: run.settings.compression == "bfloat16" and run.ranks > 1,
    OverlappedOnGpuUpdater: lambda run: run.overlaps and run.has_gpu_link,
    OverlappedUpdater: lambda run: run.overlaps,
    OneHostUpdater: lambda run: run.shares_all,
    ExactUpdater: lambda run: run.settings.exact,
    Updater: lambda run: True,
}


def _is_chosen(key: str, setting: str | bool, pays: bool, obstacle: str | None) -> bool:
    if setting is True and obstacle:
        raise InputError(f"{key}: true needs {obstacle}. Change that, or remove this key.")
    return not obstacle and (pays if setting == "auto" else bool(setting))


def _suits_one_program(layout: Layout, settings: UpdateSettings) -> bool:
    """Returns whether XLA should compile the whole update as one program.

    XLA would compile anew for each number of rows, and the program passes over each table whole.
    """
    has_huge_table = any(math.prod(weight.shape) >= _HUGE_TABLE for weight in layout.by_rows)
    return not (settings.edits or settings.has_varying_lookups or has_huge_table)


def _overlaps(layout: Layout, settings: UpdateSettings, cluster: Cluster, xla: bool) -> bool:
    if cluster.size == 1:
        return False
    needs = {
        "a run without exact or compression": not (settings.exact or settings.compression),
        "one pass on each rank": settings.is_one_pass,
        "an MPI with MPI_THREAD_MULTIPLE": cluster.control.allows_threads,
        # Gloo has one line for all sums, on which those of the pass would cross the gradients'.
        "MPI, since the ranks meet during the pass": cluster.control.name == "mpi"
        or not settings.has_other_exchanges,
    }
    obstacle = next((need for need, is_met in needs.items() if not is_met), None)
    # On one host's CPUs, the sums would only take the cores from the pass.
    has_link = len(set(cluster.hosts)) > 1 or bool(own_gpu())
    # XLA gives all gradients at once, when nothing is left to overlap with.
    pays = has_link and layout.gradient_size >= _LARGE_MODEL and not xla
    return _is_chosen("overlap", settings.overlap, pays, obstacle)


class UpdaterChoice:
    """Chooses and keeps the updaters of one call of an optimizer.

    XLA's trial asks for two updaters, which share all that they can.
    """

    def __init__(
        self,
        layout: Layout,
        optimizer: keras.Optimizer,
        settings: UpdateSettings,
        copies: Copies,
        share: BatchShare,
    ) -> None:
        self._layout = layout
        self._optimizer = optimizer
        self._settings = settings
        self._copies = copies
        self._share = share
        self._appliers: dict[bool, Applier] = {}
        self._updaters: dict[tuple[type[Updater], bool], Updater] = {}

    def _new_applier(self, is_one_program: bool) -> Applier:
        layout, optimizer, settings, copies = self._layout, self._optimizer, self._settings, self._copies
        size = sum(math.prod(weight.shape) for weight in layout.weights)
        own = copies.value(lambda: obstacle_to_sharing(layout, optimizer, settings))
        obstacle = next(filter(None, copies.cluster.gather(own)), None)
        if _is_chosen("shared_update", settings.shared_update, size >= _LARGE_MODEL, obstacle):
            return SharedAdam(layout, optimizer, settings, copies)
        return ByOptimizer(layout, optimizer, settings, copies, is_one_program)

    def for_pass(self, xla: bool) -> Updater:
        """Returns the updater for a pass that is compiled with XLA, or is not. All ranks call it together."""
        layout, settings, cluster = self._layout, self._settings, self._copies.cluster
        is_one_program = xla and bool(own_gpu()) and _suits_one_program(layout, settings)
        if is_one_program not in self._appliers:
            self._appliers[is_one_program] = self._new_applier(is_one_program)
        applier = self._appliers[is_one_program]
        situation = Situation(
            settings,
            cluster.size,
            overlaps=_overlaps(layout, settings, cluster, xla),
            has_gpu_link=cluster.backend.gpu_link is not None,
            shares_all=isinstance(applier, SharedAdam) and applier.host.size == cluster.size,
        )
        kind = next(kind for kind, applies in UPDATERS.items() if applies(situation))
        if (kind, is_one_program) not in self._updaters:
            self._updaters[kind, is_one_program] = kind(layout, applier, settings, cluster, self._share)
        return self._updaters[kind, is_one_program]
