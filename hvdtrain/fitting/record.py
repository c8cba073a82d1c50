"""What the checkpoints of a fit record: what a resume compares, and what brings the model back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.fitting.arguments import FitArguments, Inputs
from hvdtrain.fitting.batch import BatchLayout
from hvdtrain.fitting.call_sites import Site
from hvdtrain.fitting.fit_state import FitState
from hvdtrain.fitting.inputs.base import digest
from hvdtrain.fitting.inputs.decoding.cut_input import CutInput
from hvdtrain.fitting.inputs.pipelines import FromReader
from hvdtrain.fitting.inputs.samples import SampleInput
from hvdtrain.runs.checkpoints.manifest import Definition, Identity
from hvdtrain.runs.checkpoints.stable_names import by_class_name
from hvdtrain.runs.source_copies import source_files
from hvdtrain.train.callbacks.from_settings import settings_of
from hvdtrain.train.hook import Hook
from hvdtrain.train.resuming import definition, identity
from hvdtrain.train.resuming.code.kept import KeptCode
from hvdtrain.upstream.keras_internals import compile_arguments


@dataclass(frozen=True)
class Background:
    """What led up to a fit."""

    script: Path | None = None
    script_arguments: Sequence[str] = field(default_factory=list)
    site: Site = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # Of the script, for run.json.
    earlier_weights: str | None = None  # The digest with which the fit before it ended.


def _input_specs(layout: BatchLayout) -> Any:
    """Of the first batch's x, in JSON's types. None where an export could not use them."""

    def spec(leaf: Any) -> str:
        return f"{tf.as_dtype(leaf.dtype).name} {' '.join(map(str, leaf.shape[1:]))}".strip()

    x, _, _ = keras.utils.unpack_x_y_sample_weight(layout.nested(layout.example))
    leaves = tf.nest.flatten(x)
    if not all(hasattr(leaf, "ndim") and not isinstance(leaf, tf.SparseTensor) for leaf in leaves):
        return None
    return tf.nest.map_structure(spec, x)


def _add_objects(
    known: Identity,
    model: keras.Model,
    state: FitState,
    hooks: Sequence[Hook],
    callbacks: definition.CallbackSettings,
    config: Config,
    script: Path | None,
) -> KeptCode:
    objects = identity.Objects(model)
    compiled = compile_arguments(model)
    transform = definition.resolved(config.data.transform)
    roots = objects.capture.parts({"model": model, "compile": compiled, "data.transform": transform})
    known.model = objects.model()
    known.objects |= objects.one("loss", compiled["loss"]) | objects.one("data.transform", transform)
    known.objects["loss_weights"] = str(compiled["loss_weights"])
    for index, optimizer in enumerate(state.optimizers):
        lines = objects.one(f"optimizer_{index}" if index else "optimizer", optimizer)
        if int(optimizer.iterations):  # Its rate comes from earlier training, and maybe from a file.
            known.remarks |= {key: lines.pop(key) for key in list(lines) if key.endswith(".learning_rate")}
        known.objects |= lines
    for key in ("metrics", "weighted_metrics"):
        known.scoring |= objects.one(key, compiled[key])
    definition.add_steering(known, objects, hooks, callbacks)
    files = source_files(config.plain()) | ({Path(script.name): script} if script else {})
    return KeptCode(definition.read_files(files), objects.capture.graph, roots)


def record_fit(
    config: Config,
    arguments: FitArguments,
    inputs: Inputs,
    state: FitState,
    hooks: Sequence[Hook],
    callbacks: Sequence[keras.callbacks.Callback],
    background: Background,
    cluster: Cluster,
) -> definition.Recorded:
    settings, model = config.plain(), state.model
    states = [f"{type(found).__name__} with {len(found.variables)} variables" for found in state.optimizers]
    shapes = " ".join(str(tuple(variable.shape)) for variable in state.others)
    defining: dict[str, Any] = {
        "data.shuffle": bool(arguments.shuffle) and config.data.shuffle,
        "steps_per_epoch": arguments.steps_per_epoch,
        "class_weight": arguments.class_weight
        and str(sorted(map(str, dict(arguments.class_weight).items()))),
        "the weights after the fit before": background.earlier_weights,
    }
    known = Identity(
        settings=identity.defining_settings(settings, config.thread_count) | defining,
        data={},
        weights=identity.describe_weights(model),
        optimizer_state=f"{', '.join(states)}, and metrics and other state of {shapes or 'nothing'}",
        remarks=definition.remarks_on(config)
        | {"the script's arguments": " ".join(background.script_arguments) or "none"},
    )
    steering = {name: settings_of(callback) for name, callback in by_class_name(callbacks).items()}
    code = []

    def complete_on_rank_0() -> None:
        known.data["train"] = inputs.train.describe()
        # No more than a remark, since a pipeline may well shuffle or augment at random.
        if isinstance(inputs.train, FromReader | CutInput | SampleInput):
            known.remarks["the checksum of x's first batch"] = f"{digest(inputs.train.layout.example):08x}"
        code.append(
            definition.kept_or_warned(
                lambda: _add_objects(known, model, state, hooks, steering, config, background.script)
            )
        )

    cluster.from_chief(complete_on_rank_0)
    made = Definition(
        config=settings,
        identity=known,
        fields={},
        data_schema=inputs.schema,
        assets={},
        fit={"x": _input_specs(inputs.train.layout), "site": background.site},
        ending=cluster.broadcast(definition.ending_of(config, steering)),
    )
    return definition.Recorded(made, b"".join(code))
