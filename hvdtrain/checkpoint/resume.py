"""What a checkpoint records of a run, and putting it back."""

import copy
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras

from hvdtrain.checkpoint.files import Checkpoint
from hvdtrain.checkpoint.fine_tuning import inherited_assets
from hvdtrain.checkpoint.identity import (
    changes_order,
    describe_data,
    differences,
    identity_of,
    require_acceptable,
)
from hvdtrain.checkpoint.manifest import Definition, Manifest
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config, InitFromConfig
from hvdtrain.data.feeds import TrainFeed
from hvdtrain.data.splits import Splits
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.state import RunState
from hvdtrain.engine.task import Task
from hvdtrain.engine.variables import Variables
from hvdtrain.runs.reporter import Reporter


class Saved(NamedTuple):
    manifest: Manifest
    checkpoint: Checkpoint | None  # On rank 0 alone, since the others may not see the files.


def _as_saved(value: Any) -> Any:
    """A copy in JSON's types. NumPy's numbers and arrays become plain ones."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def _by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = hook
    return named


def _model_json(model: keras.Model) -> str | None:
    with suppress(Exception):  # A subclassed model need not have a config.
        return model.to_json()
    return None


def assets(saved: Saved | None, init_from: InitFromConfig | None, cluster: Cluster) -> dict[str, Any]:
    """What the task starts with, such as a vocabulary."""
    if saved:
        return saved.manifest.definition.assets
    return cluster.from_chief(lambda: inherited_assets(init_from)) if init_from else {}


def definition_of(
    config: Config, task: Task, optimizer: keras.Optimizer, splits: Splits, feed: TrainFeed, cluster: Cluster
) -> Definition:
    data = {"train": cluster.from_chief(lambda: describe_data(feed.loader.dataset))}
    early_stopping = config.early_stopping.model_dump() if config.early_stopping else None
    return Definition(
        config=config.plain(),
        identity=identity_of(config, task.model, optimizer, data),
        fields=feed.fields,
        data_schema=splits.schema,
        assets=task.assets,
        keras_model=_model_json(task.model) if cluster.rank == 0 else None,
        ending=[early_stopping, config.best.model_dump()],
    )


def manifest_of(
    definition: Definition, state: RunState, hooks: Sequence[Hook], seconds: float, permanent: bool
) -> Manifest:
    """It holds copies, since the run goes on while it is written."""
    frozen_state = copy.deepcopy(state)
    frozen_state.metrics = _as_saved(state.metrics)
    return Manifest(
        step=state.progress.step,
        seconds=seconds,
        permanent=permanent,
        definition=definition,
        state=frozen_state,
        hooks=_as_saved({name: hook.state for name, hook in _by_name(hooks).items()}),
    )


def restore(
    saved: Saved | None,
    definition: Definition,
    variables: Variables,
    config: Config,
    cluster: Cluster,
    reporter: Reporter,
) -> RunState:
    """The state to go on from. Rank 0's variables get their saved values."""
    if saved is None:
        return RunState()
    earlier = saved.manifest.definition

    def restore_on_rank_0() -> dict[str, str]:
        assert saved.checkpoint is not None
        changed = differences(earlier.identity, definition.identity)
        require_acceptable(changed, config.accept_changes, config.run_dir)
        if changed:
            again = " The epoch under way starts again." if changes_order(changed) else ""
            reporter.note(f"Going on with changed settings: {'; '.join(changed.values())}.{again}", True)
        with saved.checkpoint.values() as values:
            variables.restore(values)
        return changed

    changed = cluster.from_chief(restore_on_rank_0)
    state = saved.manifest.state
    if changes_order(changed):  # The place within the epoch means nothing in another order.
        state.progress.epoch_step = 0
    if earlier.ending != definition.ending:
        state.finished_because = None
    return state


def restore_hooks(saved: Saved | None, hooks: Sequence[Hook]) -> None:
    if saved:
        for name, hook in _by_name(hooks).items():
            hook.state.update(saved.manifest.hooks.get(name, {}))
