"""What the checkpoints of a fit record: what a resume compares, and what brings the model back."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.config.settings import Config
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.batch import BatchLayout
from hvdtrain.fitting.fit_inputs import Inputs
from hvdtrain.fitting.fit_state import FitState
from hvdtrain.fitting.inputs.own_files import FileInput, are_files
from hvdtrain.formats.source import Source
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.redaction import redacted
from hvdtrain.runs.checkpoints.manifest import Definition, Facts, Identity
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.tasks.keeping import keeping
from hvdtrain.tasks.keeping.archives import zipped
from hvdtrain.tasks.keeping.python_copy import python_copy
from hvdtrain.tasks.keeping.traced import as_fields
from hvdtrain.tasks.keeping.transform_probe import record_transform
from hvdtrain.tasks.supervised.model_inputs import has_preprocessor
from hvdtrain.train.hook import Hook
from hvdtrain.train.job import Occasion
from hvdtrain.train.resuming import definition, identity, sources
from hvdtrain.train.resuming.describing.keras_values import KerasDescriber
from hvdtrain.train.resuming.describing.python_values import GLOBAL_DRAWS, state_text
from hvdtrain.train.resuming.describing.starting_values import Seeding, describe_start, users_seeding
from hvdtrain.train.resuming.describing.traces import trace_digests
from hvdtrain.train.step.keras_steps import overridden_methods
from hvdtrain.train.step.step import Stepper
from hvdtrain.upstream.keras_internals import compile_arguments, is_metric_variable, is_seed_variable

_PLAIN_ARGUMENTS = (
    *("steps_per_epoch", "initial_epoch", "validation_split", "validation_steps", "validation_batch_size"),
    "validation_freq",
)
# A resume compares these settings too, since they decide what the script gets back.
_FURTHER_SETTINGS = ("max_skipped", "rollback", "early_stopping", "best", "validation")


def _states_of_generators() -> dict[str, str]:
    return {key: state_text(generator) for key, generator in GLOBAL_DRAWS.items()}


@dataclass(frozen=True)
class Background:
    """What led up to a fit."""

    seed: int  # This is the seed before the fit's place varies it.
    script: Path | None = None
    script_arguments: Sequence[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # These facts about the script go into run.json.
    occasion: str = ""  # It is a digest of the script's own seed and of the loops that the script is in.
    generators: dict[str, str] = field(default_factory=_states_of_generators)


def describe_data(
    model: keras.Model, arguments: FitArguments, config: Config, contents: FileContents
) -> Facts:
    """Returns the facts of the data that was given as objects. Our own files are left for later.

    Call it before the data is opened, which moves a generator on.
    """
    given = {name: getattr(arguments, name) for name in ("x", "y", "sample_weight", "validation_data")}
    given |= {f"data.{split}": getattr(config.data, split) for split in ("train", "valid", "test")}
    objects = {
        key: own
        for key, own in given.items()
        if own is not None and (not are_files(own) or isinstance(tf.nest.flatten(own)[0], Source))
    }
    return identity.describe_objects(model, objects, contents)


def _input_specs(layout: BatchLayout) -> Any:
    """Returns the dtypes and shapes of the first batch's x as texts, or None if no export could use them."""

    def spec(leaf: Any) -> str:
        return f"{tf.as_dtype(leaf.dtype).name} {' '.join(map(str, leaf.shape[1:]))}".strip()

    x, _, _ = keras.utils.unpack_x_y_sample_weight(layout.nested(layout.example))
    leaves = tf.nest.flatten(x)
    if not all(hasattr(leaf, "ndim") and not isinstance(leaf, tf.SparseTensor) for leaf in leaves):
        return None
    return tf.nest.map_structure(spec, x)


def _describe_step(model: keras.Model) -> tuple[KerasDescriber, KerasDescriber]:
    """Returns the describers of the model and of what it was compiled with."""
    compiled = KerasDescriber(model)
    for name, argument in compile_arguments(model).items():
        compiled.add(name, argument)
    return identity.describe_model(model), compiled


@dataclass
class Recorder:
    """Makes the record of one fit. `data_facts` are rank 0's, from before the data was opened."""

    arguments: FitArguments
    inputs: Inputs
    callbacks: Sequence[keras.callbacks.Callback]
    background: Background
    data_facts: Facts
    contents: FileContents
    describes_again: bool  # If so, this process may come again with the objects that the attempt leaves.

    def _kept(self, variables: Variables, model_code: list[Any], compile_code: list[Any]) -> keeping.Kept:
        model, data = variables.model, self.inputs.train
        files = keeping.stock_model(model, model_code)
        if files and (compiled := keeping.stock_compile(compile_arguments(model), compile_code)):
            return keeping.Kept(files | compiled, "stock")
        layout = data.layout
        if has_preprocessor(model) or not all(
            isinstance(own, np.ndarray) and own.ndim for own in layout.example
        ):
            return keeping.Kept(files, None)

        def spec(leaf: np.ndarray) -> tf.TensorSpec:
            rows = None if layout.is_separable else leaf.shape[0]
            return tf.TensorSpec((rows, *leaf.shape[1:]), tf.string if leaf.dtype == object else leaf.dtype)

        first = layout.nested(list(map(spec, layout.example)))
        specs = {key: own for key, own in as_fields(first).items() if own is not None}
        tracing = keeping.Tracing(variables, specs, data.has_fixed_shapes, takes_fields=False)

        def as_keras_batch(batch: dict[str, Any]) -> Any:
            parts = tuple(batch[key] for key in ("x", "y", "weight") if key in batch)
            return parts if isinstance(first, tuple) else parts[0]

        # Tracing would run an eager model's own step, whose Python may be counting or recording.
        if not model.run_eagerly or not overridden_methods(model, "test_step", "predict_step"):
            tracing.predict(lambda batch: model.predict_step((batch["x"],)))
            if not overridden_methods(model, "evaluate"):
                tracing.test_step(as_keras_batch)
        return tracing.kept(files)

    def _live_facts(
        self, config: Config, state: FitState, hooks: Sequence[Hook], data: Facts
    ) -> definition.LiveFacts:
        model = state.model
        rest = identity.describe_steering(config, model, state.optimizers, hooks, self.callbacks) + data
        rest += identity.describe_objects(
            keras.Model(), {"data.transform": identity.resolved(config.data.transform)}
        )
        rest.loose |= {key: own for key, own in self.background.generators.items() if key in rest.loose}
        others = [own for own in state.others if not is_metric_variable(own)]
        others += filter(is_seed_variable, state.used)
        seeding = Seeding.OURS if self.background.script else users_seeding()
        start = Facts() if config.init_from else describe_start(model, state.optimizers, others, seeding)
        of_model, compiled = _describe_step(model)
        return {"step": of_model.facts + compiled.facts, "rest": rest, "start": start}

    def _identity(self, config: Config, state: FitState) -> Identity:
        arguments, settings = self.arguments, config.plain()
        states = [
            f"{type(found).__name__} with {len(found.variables)} variables" for found in state.optimizers
        ]
        shapes = " ".join(str(tuple(variable.shape)) for variable in state.others)
        defining: dict[str, Any] = {
            "seed": self.background.seed,
            "data.shuffle": bool(arguments.shuffle) and config.data.shuffle,
            "class_weight": arguments.class_weight
            and str(sorted(map(str, dict(arguments.class_weight).items()))),
            **{name: getattr(arguments, name) for name in _PLAIN_ARGUMENTS},
            **{name: settings[name] for name in _FURTHER_SETTINGS if name in config.model_fields_set},
        }
        known = Identity(
            settings=identity.defining_settings(settings, config.thread_count) | defining,
            data={},
            weights=identity.describe_weights(state.model),
            optimizer_state=f"{', '.join(states)}, and metrics and other state of {shapes or 'nothing'}",
            remarks=definition.remarks_on(config),
            python=identity.PYTHON,
            occasion=self.background.occasion,
        )
        if arguments.shuffle == "batch":
            known.rest.firm["shuffle"] = "batch"
        for key, data in zip(("x", "validation_data", "data.test"), self.inputs[:3], strict=True):
            if isinstance(data, FileInput):
                known.rest.firm[f"{key}'s files"] = self.contents.of(data.loader.dataset.files)
        known.rest.firm |= identity.describe_selection(
            settings["data"], self.inputs.schema.get("classes", [])
        )
        return known

    def record(
        self, occasion: Occasion, state: FitState, variables: Variables, step: Stepper, hooks: Sequence[Hook]
    ) -> definition.Recorded:
        """Returns the fit's definition and archives. All ranks call it, before a checkpoint is restored."""
        config, cluster, _, saved, cleanup = occasion
        model, train, background = state.model, self.inputs.train, self.background
        known = self._identity(config, state)
        made = Definition(
            config=redacted(config.plain()),
            identity=known,
            fields={},
            data_schema=self.inputs.schema,
            assets={},
            fit={"x": _input_specs(train.layout)},
            ending=cluster.broadcast(definition.ending_of(config, self.callbacks)),
        )
        archives = [b"", b""]
        data_facts = iter([self.data_facts])

        def describe() -> definition.LiveFacts:
            data = next(data_facts, None) or describe_data(
                model, self.arguments, config, self.contents.alone()
            )
            return self._live_facts(config, state, hooks, data)

        def complete_on_rank_0() -> None:
            known.data["train"] = train.describe()
            known.rest.loose |= definition.settings_of_the_result(config, model)
            known.rest += definition.describe_donor(config, self.contents.alone())
            known.contents = self.contents.by_stamps
            again = cleanup if self.describes_again else None
            definition.add_live_facts(known, describe, config.run_dir, saved is not None, again)
            files = sources.read_files(sources.files_behind(config.plain(), None))
            script = sources.read_files(sources.files_behind({}, background.script or sources.main_script()))
            known.sources = sources.digests_of(files | script, background.script_arguments)
            of_model, compiled = _describe_step(model)
            kept = self._kept(variables, of_model.users_code, compiled.users_code)
            if kept.scoring:
                known.traces = trace_digests(step, model, config.micro_batch_size is None, kept.scoring)
            if isinstance(train, FileInput):
                record_transform(made, train.loader)
            transform = None if isinstance(config.data.transform, str) else config.data.transform
            needs_config = keeping.keras_configs.MODEL not in kept.files
            python = python_copy(files, model if needs_config else None, transform)
            made.python = hashlib.sha256(python).hexdigest() if python else None
            archives[:] = zipped(kept.files), python

        cluster.from_chief(complete_on_rank_0)
        return definition.Recorded(made, archives[0], archives[1])
