"""A run opened again from one of its checkpoints: its config, and its task with the trained weights."""

import base64
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.loading import apply_overrides
from hvdtrain.config.references import blamed_on, is_reference
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.preparing.preparation import Preparation
from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.runs.checkpoints.checkpoint import Checkpoint
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.store import find_checkpoint
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.migrations.stored_reading import stored_schema
from hvdtrain.runs.ownership.outputs import Output, OutputKind, claim_output
from hvdtrain.runs.source_copies import map_code, use_kept_sources
from hvdtrain.tasks import build
from hvdtrain.tasks.supervised.supervised import Supervised
from hvdtrain.tasks.task_choice import build_model, make_task
from hvdtrain.tasks.trained.fitted import Fitted
from hvdtrain.tasks.trained.raw_model import for_raw_values
from hvdtrain.train.resuming.changes import model_changes
from hvdtrain.train.resuming.code.kept import KeptCode
from hvdtrain.train.resuming.code.rebuild import Rebuilder
from hvdtrain.train.resuming.identity import Objects, describe_weights
from hvdtrain.train.step.precision import precision
from hvdtrain.train.task import Task

_GIVE_MODEL = "From Python, pass the model as model=, or its classes and functions as custom_objects=."


def _is_from_python(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PYTHON_OBJECT)


def _named_code(key: str, setting: Any) -> list[Any]:
    found: list[Any] = []
    map_code(setting, lambda key, value: found.append(value), key)
    return found


@dataclass
class Restored:
    """`overrides` change the run's config. `custom_objects` replace its classes and functions, by name."""

    manifest: Manifest
    checkpoint: Checkpoint | None  # On rank 0 alone, since the others may not see the files.
    code: KeptCode | None
    run_dir: Path  # Where it would be, for a checkpoint that lies apart from its run.
    overrides: Mapping[str, Any]
    custom_objects: Mapping[str, Any]

    @classmethod
    def find(
        cls,
        place: str | Path,
        which: str | int,
        cluster: Cluster | None,
        overrides: Mapping[str, Any],
        custom_objects: Mapping[str, Any],
    ) -> Self:
        found: list[Checkpoint] = []

        def read() -> list[Any]:
            found.append(find_checkpoint(place, which, warnings.warn))
            code = base64.b64encode(found[0].code() or b"").decode()
            return [found[0].manifest.model_dump(), code, str(found[0].folder.parents[1])]

        manifest, code, run_dir = cluster.from_chief(read) if cluster else read()
        kept = KeptCode.from_bytes(base64.b64decode(code)) if code else None
        return cls(
            Manifest.model_validate(manifest),
            next(iter(found), None),
            kept,
            Path(run_dir),
            overrides,
            custom_objects,
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The plain config with the overrides, naming the kept files."""
        sources = self.code.unpacked() if self.code else RunFolder(self.run_dir).source
        return apply_overrides(
            use_kept_sources(self.manifest.definition.config, sources), self.overrides, Path.cwd()
        )

    def claim(self, path: Path, kind: OutputKind, reads: Iterable[str] = ()) -> Output:
        """Refuse an output that is one of the run's records or inputs."""
        folder = RunFolder(self.run_dir)
        runs = [folder] if folder.is_run() else []
        inputs = [*reads, *map(str, self.checkpoint.folder.iterdir() if self.checkpoint else ())]
        return claim_output(
            path, runs, [self.manifest.definition.config, self.config().plain()], inputs, kind
        )

    def _rebuilt(self, key: str, remedy: str) -> Any:
        assert self.code is not None
        try:
            return Rebuilder(self.code.graph, self.custom_objects, remedy).rebuild(self.code.roots[key])
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
        except Exception as error:
            raise InputError(f"{key}: the kept code cannot be rebuilt ({error!r}). {remedy}") from error

    def _code_setting(self, key: str, setting: Any) -> Any:
        """The objects as training had them, unless the user gives others or only their files can."""
        remedy = f'From Python, give it again in the overrides, as overrides={{"{key}": ...}}.'
        named = _named_code(key, setting)
        is_overridden = any(f"{given}.".startswith(f"{key}.") for given in self.overrides)
        if self.code and key in self.code.roots and not is_overridden:
            is_complete = self.code.graph.is_complete(self.code.roots[key])
            comes_with_model = not named or named == [None]
            is_given = comes_with_model and key != "data.transform" and is_reference(self.settings["model"])
            has_files = any(map(is_reference, named)) and not any(map(_is_from_python, named))
            if is_complete or not (has_files or is_given):
                return self._rebuilt(key, remedy)
        if objects := list(filter(_is_from_python, named)):
            raise InputError(
                f"{key}: {objects[0].removeprefix(PYTHON_OBJECT)} was passed from Python. {remedy}"
            )
        return setting

    def config(self, reads_data: bool = False, scores: bool = False) -> Config:
        """With the transform if data is read, and with the loss and metrics if it is scored."""
        settings = self.settings | {"data": dict(self.settings["data"])}
        if reads_data:
            settings["data"]["transform"] = self._code_setting(
                "data.transform", settings["data"]["transform"]
            )
        if scores and not self._brings_its_loss(settings["model"]):
            settings |= {key: self._code_setting(key, settings[key]) for key in ("loss", "metrics")}
        return Config.parse(settings)

    @staticmethod
    def _brings_its_loss(model: Any) -> bool:
        return isinstance(model, Task) and getattr(model, "loss_setting", model) is not None

    def _built(self, config: Config) -> Task:
        definition = self.manifest.definition
        task = build.task(config, definition.assets)
        build_model(task, definition.fields)
        self._require_same_weights(task.model)
        return task

    def _require_same_weights(self, model: keras.Model) -> None:
        if list(describe_weights(model).values()) != list(self.manifest.definition.identity.weights.values()):
            raise InputError(
                f"The model's weights are not those of step {self.manifest.step}. Has its code or model_args "
                "changed?"
            )

    def _from_kept_objects(self, config: Config) -> Task:
        if any(key.startswith("model_args") for key in self.overrides):
            raise InputError(
                f"model_args: the model was passed from Python, and is kept as built. {_GIVE_MODEL}"
            )
        keras_json = self.manifest.definition.keras_model
        if self.code:
            model = self._rebuilt("model", _GIVE_MODEL)
        elif keras_json:
            with blamed_on(f"The model was passed from Python. {_GIVE_MODEL} Keras cannot rebuild it"):
                model = keras.models.model_from_json(keras_json, custom_objects=dict(self.custom_objects))
        else:
            raise InputError(f"The model was passed from Python, and this checkpoint lacks it. {_GIVE_MODEL}")
        task = Supervised(model) if isinstance(model, keras.Model) else model
        return self._built(config.model_copy(update={"model": task, "model_args": {}}))

    def _from_kept_files(self, config: Config) -> Task:
        """They may read other files or the environment, and so build another model than they did."""
        assert self.code is not None
        is_complete = self.code.graph.is_complete(self.code.roots["model"])
        try:
            task = self._built(config)
        except InputError:
            if not is_complete:
                raise
            return self._from_kept_objects(config)
        changes = model_changes(self.manifest.definition.identity.model, Objects(task.model).model())
        changed = [line for key, line in changes.items() if not key.endswith((".trainable", ".seed"))]
        if changed and is_complete:
            return self._from_kept_objects(config)
        if changed:
            warnings.warn(f"The kept code builds another model than it did: {changed[0]}.", stacklevel=1)
        return task

    @property
    def is_of_fit(self) -> bool:
        return self.manifest.definition.fit is not None

    def _of_fit(self, config: Config) -> Task:
        fit = self.manifest.definition.fit or {}
        if not _is_from_python(config.model):
            model = make_task(config.model, config.model_args, config.precision).model
        elif self.code:
            model = self._rebuilt("model", _GIVE_MODEL)
        else:
            raise InputError(f"This checkpoint lacks the script's model. {_GIVE_MODEL}")
        task = Fitted(model, fit["x"])
        if not model.weights and task.specs:
            model(tf.nest.map_structure(lambda spec: tf.zeros([1, *spec.shape[1:]], spec.dtype), task.specs))
        self._require_same_weights(model)
        return task

    def compile(self, model: keras.Model) -> None:
        """As the script of a fit did, but for the optimizer. A model that the user passes stays as it is."""
        # keras-hub's tasks compile themselves when they are made, with defaults of their own.
        if not (model.compiled and "model" in self.overrides):
            remedy = "From Python, pass the compiled model as model=."
            if self.code is None:
                raise InputError(f"This checkpoint lacks the script's loss. {remedy}")
            keras.Model.compile(model, optimizer=None, jit_compile=False, **self._rebuilt("compile", remedy))

    def task_for_raw_values(self) -> Task:
        """Its model takes what the data holds, where the run's own takes prepared samples."""
        task = self.task(self.config())
        schema = stored_schema(self.manifest.definition.data_schema) or Schema()
        preparation = Preparation.model_validate(schema.preparation) if schema.preparation else None
        if preparation is None or not preparation.changes_values:
            return task
        with blamed_on("The run's statistics and vocabularies cannot be put around its model"):
            return Task(for_raw_values(task.model, preparation, schema.columns))

    def task(self, config: Config, cluster: Cluster | None = None) -> Task:
        is_overridden = any(
            key.partition(".")[0] in ("model", "model_args", "precision") for key in self.overrides
        )
        with precision(config.precision):
            if self.is_of_fit:
                task = self._of_fit(config)
            elif _is_from_python(config.model):
                task = self._from_kept_objects(config)
            elif self.code and "model" in self.code.roots and not is_overridden:
                task = self._from_kept_files(config)
            else:
                task = self._built(config)
        variables = Variables(task.model)
        if self.checkpoint:
            with self.checkpoint.values() as values:
                variables.load_model(values)
        if cluster:
            variables.broadcast(cluster)
        return task
