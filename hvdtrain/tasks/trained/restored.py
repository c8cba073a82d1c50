"""A run opened again from one of its checkpoints: its config, and its task with the trained weights.

Keras's own classes are made again from their config. The user's Python runs only if it is trusted, and counts
only if it gives what the run had. Otherwise the checkpoint's traces serve.
"""

import atexit
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.loading import apply_overrides
from hvdtrain.config.references import blamed_on, is_reference, resolve, split_file_reference
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.preparing.preparation import Preparation
from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.runs.checkpoints.checkpoint import Checkpoint
from hvdtrain.runs.checkpoints.manifest import Facts, Manifest
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.migrations.stored_reading import stored_schema
from hvdtrain.runs.ownership.outputs import Output, OutputKind, claim_output
from hvdtrain.runs.source_copies import map_code, use_kept_sources
from hvdtrain.tasks import build
from hvdtrain.tasks.keeping import keras_configs
from hvdtrain.tasks.keeping.constructor_configs import constructor_configs
from hvdtrain.tasks.keeping.keeping import COMPILE
from hvdtrain.tasks.keeping.python_copy import DEFINITIONS, SOURCE
from hvdtrain.tasks.keeping.trace_files import INDEX, TraceReader
from hvdtrain.tasks.keeping.traced import (
    LOSS,
    PREDICT,
    TEST_STEP,
    TracedModel,
    TracedTask,
    trained_beside_weights,
)
from hvdtrain.tasks.recording import OWN_PREDICT, describe_task, has_own_predict
from hvdtrain.tasks.supervised.supervised import Supervised
from hvdtrain.tasks.task_choice import build_model, make_task
from hvdtrain.tasks.trained.definitions import Definitions
from hvdtrain.tasks.trained.fitted import Fitted
from hvdtrain.tasks.trained.raw_model import for_raw_values
from hvdtrain.train.resuming.changes import firm_changes, loose_changes, shown
from hvdtrain.train.resuming.describing.python_values import CODE
from hvdtrain.train.resuming.identity import (
    PYTHON,
    describe_model,
    describe_objects,
    describe_weights,
)
from hvdtrain.train.step.precision import precision
from hvdtrain.train.task import Task
from hvdtrain.upstream import keras_objects

GIVE_MODEL = "From Python, pass the model as model=, or its classes and functions as custom_objects=."
_BARE = "To get the model alone, pass --bare (from Python, bare=True)"


def is_from_python(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PYTHON_OBJECT)


def named_code(key: str, setting: Any) -> list[Any]:
    found: list[Any] = []
    map_code(setting, lambda key, value: found.append(value), key)
    return found


def give_again(key: str) -> str:
    return f'From Python, give it again in the overrides, as overrides={{"{key}": ...}}.'


def _link_neighbours(original: str, copy: str) -> None:
    """Takes two references. The code may read files that lie beside it, and those have no copies."""
    if (named := split_file_reference(original)) and (kept := split_file_reference(copy)):
        for neighbour in named[0].parent.glob("*"):
            if neighbour.suffix != ".py" and not os.path.lexists(link := kept[0].with_name(neighbour.name)):
                link.symlink_to(neighbour)


def _within(facts: Facts, *prefixes: str) -> Facts:
    """Freezing changes no answer, and neither does a layer's seed."""

    def chosen(lines: Mapping[str, Any]) -> dict[str, Any]:
        counted = (
            key for key in lines if key.startswith(prefixes) and not key.endswith((".trainable", ".seed"))
        )
        return {key: lines[key] for key in counted}

    return Facts(firm=chosen(facts.firm), loose=chosen(facts.loose), sketches=chosen(facts.sketches))


@dataclass
class Restored:
    """`overrides` change the run's config. `custom_objects` replace its classes and functions, by name."""

    manifest: Manifest
    checkpoint: Checkpoint | None  # On rank 0 alone, since the others may not see the files.
    run_dir: Path  # Where it would be, for a checkpoint that lies apart from its run.
    computation: Mapping[str, bytes]  # The files of the checkpoint's archive.
    python: Mapping[str, bytes]  # Those of the copy of the user's code.
    is_trusted: bool
    overrides: Mapping[str, Any]
    custom_objects: Mapping[str, Any]

    @property
    def is_of_fit(self) -> bool:
        return self.manifest.definition.fit is not None

    @cached_property
    def _unpacked(self) -> Path:
        """It lasts as long as the process, since the files may import others later."""
        folder = Path(tempfile.mkdtemp(prefix="hvdtrain-code-")).resolve()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for place, content in self.python.items():
            if (file := (folder / place).resolve()).is_relative_to(folder):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        return folder

    @cached_property
    def _definitions(self) -> Definitions:
        return Definitions(self._unpacked, json.loads(self.python.get(DEFINITIONS, "{}")))

    def sources(self) -> Path:
        return self._unpacked / SOURCE

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Returns the plain config with the overrides, naming the kept files."""
        config = self.manifest.definition.config
        kept = use_kept_sources(config, self.sources()) if self.is_trusted else config
        for original, copy in zip(named_code("", config), named_code("", kept), strict=True):
            if original != copy and self.python:
                _link_neighbours(original, copy)
        return apply_overrides(kept, self.overrides, Path.cwd())

    def claim(self, path: Path, kind: OutputKind, reads: Iterable[str] = ()) -> Output:
        """Refuses an output that is one of the run's records or inputs."""
        folder = RunFolder(self.run_dir)
        runs = [folder] if folder.is_run() else []
        inputs = [*reads, *map(str, self.checkpoint.folder.iterdir() if self.checkpoint else ())]
        return claim_output(
            path, runs, [self.manifest.definition.config, self.config().plain()], inputs, kind
        )

    def is_overridden(self, *keys: str) -> bool:
        return any(f"{given}.".startswith(f"{key}.") for given in self.overrides for key in keys)

    def require_trust(self, key: str) -> None:
        if not self.is_trusted:
            raise InputError(
                f"{key}: that needs the run's own Python, and nothing shows that you trained this run. If "
                f"you trust whoever made {self.run_dir}, pass --trust (from Python, trust=True)."
            )

    def require_own_or_trusted(self, key: str, setting: Any) -> None:
        """Takes a setting that is about to be used. What the user has given for it needs no trust."""
        given = [own for name, value in self.overrides.items() for own in named_code(name, value)]
        for named in named_code(key, setting):
            if is_from_python(named):
                remedy = GIVE_MODEL if key == "model" else give_again(key)
                raise InputError(
                    f"{key}: {named.removeprefix(PYTHON_OBJECT)} was passed from Python. {remedy}"
                )
            if is_reference(named) and named in named_code(key, self._recorded(key)) and named not in given:
                self.require_trust(key)

    def _recorded(self, key: str) -> Any:
        config = self.manifest.definition.config
        return config["data"]["transform"] if key == "data.transform" else config[key]

    def _differences(self, recorded: Facts, now: Facts, *prefixes: str) -> list[str]:
        before, after = _within(recorded, *prefixes), _within(now, *prefixes)
        if self.manifest.definition.identity.python != PYTHON:  # It compiles the same source otherwise.
            after.firm |= {key: own for key, own in before.firm.items() if own.startswith(CODE)}
        loose = {key: line for key, line in loose_changes(before, after).items() if "generator" not in line}
        return shown(firm_changes(before, after) | loose)

    def transform(self) -> Any:
        key, setting = "data.transform", self.settings["data"]["transform"]
        if setting is None or self.is_overridden(key):
            return setting
        self.require_trust(key)
        candidates = self._definitions.transforms() if is_from_python(setting) else [setting]
        first = None
        for candidate in candidates:
            now = describe_objects(keras.Model(), {key: resolve(candidate, key)})
            if not (differences := self._differences(self.manifest.definition.identity.rest, now, key)):
                return candidate
            first = first or f" ({differences[0]})"
        raise InputError(
            f"{key}: the copy of the run's code does not give it as it was{first or ''}. {give_again(key)}"
        )

    def transform_changes_inputs(self) -> bool:
        return "data.transform" in self.manifest.definition.beside_model

    def config(self, reads_data: bool = False) -> Config:
        """It has the transform if data is read."""
        transform = {"transform": self.transform()} if reads_data else {}
        return Config.parse(self.settings | {"data": self.settings["data"] | transform})

    def built(self, config: Config, scores: bool, model: Any = None) -> Task:
        """`model` takes the place of the config's."""
        if model is None:
            self.require_own_or_trusted("model", config.model)
        else:
            config = config.model_copy(update={"model": model, "model_args": {}})
        if self.is_of_fit:
            return self._fitted(make_task(config.model, config.model_args, config.precision).model)
        brings_its_loss = (
            isinstance(config.model, Task) and getattr(config.model, "loss_setting", True) is not None
        )
        if not scores or (brings_its_loss and not self.is_overridden("loss", "metrics")):
            config = config.model_copy(update={"loss": None, "metrics": []})
        for key in ("loss", "metrics"):
            self.require_own_or_trusted(
                key, [own and dict(own) for own in tf.nest.flatten([getattr(config, key)])]
            )
        task = build.task(config, self.manifest.definition.assets)
        build_model(task, self.manifest.definition.fields)
        return self._with_values(task)

    def _fitted(self, model: keras.Model) -> Task:
        task = Fitted(model, (self.manifest.definition.fit or {})["x"])
        if not model.weights and task.specs:
            model(tf.nest.map_structure(lambda spec: tf.zeros([1, *spec.shape[1:]], spec.dtype), task.specs))
        return self._with_values(task)

    def _with_values(self, task: Task) -> Task:
        if list(describe_weights(task.model).values()) != list(
            self.manifest.definition.identity.weights.values()
        ):
            raise InputError(
                f"The model's weights are not those of step {self.manifest.step}. Has its code or model_args "
                "changed?"
            )
        if self.checkpoint:
            with self.checkpoint.values() as values:
                Variables(task.model).load_model(values)
        return task

    def _require_same(self, task: Task, scores: bool) -> None:
        identity = self.manifest.definition.identity
        now = describe_model(task.model).facts + (
            Facts() if self.is_of_fit else sum(describe_task(task)[:2], Facts())
        )
        parts = ("model", "layers.", "task", *(("loss", "metrics") if scores else ()))
        recorded = identity.step + identity.scoring
        if self.is_of_fit:  # It lacks what its own `compile` has set.
            unset = {key for key in (*recorded.firm, *recorded.sketches) if key.startswith("model.")} - {
                *now.firm,
                *now.sketches,
            }
            unset = {key for key in unset if not key.startswith("model.call")}
            recorded = Facts(
                firm={key: own for key, own in recorded.firm.items() if key not in unset},
                loose={key: own for key, own in recorded.loose.items() if key in now.loose},
                sketches={key: own for key, own in recorded.sketches.items() if key not in unset},
            )
        if INDEX in self.computation and (name := trained_beside_weights(self.computation)):
            raise InputError(f"The model's code reads a variable that is not among its weights ({name}).")
        if differences := self._differences(recorded, now, *parts):
            raise InputError(
                f"The copy of the run's code does not give the model as it was ({differences[0]})."
            )

    def _from_stock_config(self, config: Config, scores: bool) -> Task:
        if scores and COMPILE not in self.computation and not self.is_overridden("loss", "metrics"):
            raise InputError("Its loss or its metrics are not Keras's.")
        with blamed_on("Keras cannot make the checkpoint's model again"):
            model = keras_configs.model_from(self.computation)
            if scores and self.is_of_fit:
                arguments = json.loads(self.computation[COMPILE])
                if not keras_configs.is_stock(arguments):
                    raise ValueError("its config names code that is not Keras's")
                keras.Model.compile(model, None, jit_compile=False, **keras_objects.deserialized(arguments))
        return self.built(config, scores, Supervised(model))

    def _from_kept_files(self, config: Config, scores: bool) -> Task:
        """They may read other files or the environment, and so build another model than they did."""
        task = self.built(config, scores)
        self._require_same(task, scores and not self.is_overridden("loss", "metrics"))
        return task

    def _from_definitions(self, config: Config, scores: bool) -> Task:
        self.require_trust("model")
        if keras_configs.MODEL not in self.python:
            has_copy = self.python or not self.manifest.definition.python
            why = (
                "Keras has no config of it"
                if has_copy
                else "the copy of its code is gone, or not yours to read"
            )
            raise InputError(f"model: {why}. {GIVE_MODEL}")
        if scores and (self.is_of_fit or not self.is_overridden("loss")):
            raise InputError("model: its loss is not kept. From Python, pass the compiled model as model=.")
        failures = []
        for takes_live_ones in (True, False):
            try:
                with blamed_on(f"model: Keras cannot make it again. {GIVE_MODEL} It says"):
                    objects = self._definitions.custom_objects(takes_live_ones) | dict(self.custom_objects)
                    with (
                        keras_objects.lambdas_by_name(str, objects.__getitem__),
                        constructor_configs(objects.values()),
                    ):
                        model = keras_configs.model_from(self.python, objects)
                task = self.built(config, scores, Supervised(model))
                if not self.custom_objects:
                    self._require_same(task, scores=False)
                return task
            except InputError as error:
                failures.append(error)
        raise failures[-1]

    def _from_traces(self, scores: bool, otherwise: InputError) -> Task:
        if INDEX not in self.computation or self.is_overridden("model_args", "precision"):
            raise otherwise
        if scores and self.is_overridden("loss", "metrics"):
            raise otherwise
        traces = TraceReader(self.computation)
        stems = (LOSS, TEST_STEP) if scores else (PREDICT,)
        if not any(name.startswith(stems) for name in traces.index["functions"]):
            why = next(
                (own for name, own in traces.index["failures"].items() if name.startswith(stems)), None
            )
            raise InputError(
                f"{otherwise} The checkpoint has no trace for this{f', since {why}' * bool(why)}."
            )
        model = TracedModel(traces)
        if self.checkpoint:
            with self.checkpoint.values() as values:
                model.load(values)
        return Fitted(model, None) if self.is_of_fit else TracedTask(model)

    def made(self, config: Config, scores: bool, reads_data: bool) -> tuple[Task, InputError | None]:
        """Also returns why the traces had to serve, if they did."""
        ways = []
        is_built_in = isinstance(config.model, str) and not (
            is_reference(config.model) or is_from_python(config.model)
        )
        if is_built_in or self.is_overridden("model", "model_args", "precision"):
            task = self.built(config, scores) if not scores or INDEX not in self.computation else None
            if task and not (scores and self.is_of_fit and not task.model.compiled):
                return task, None
            ways.append(self._as_given)
        if keras_configs.MODEL in self.computation:
            ways.append(self._from_stock_config)
        if not self.is_overridden("model"):
            ways.append(self._from_kept_files if is_reference(config.model) else self._from_definitions)
        failures = []
        for way in ways:
            try:
                return way(config, scores), None
            except InputError as error:
                failures.append(error)
        if reads_data and self.manifest.definition.reads_own_data:
            raise InputError(f"The run's task reads its data itself. {failures[-1]}")
        return self._from_traces(scores, failures[-1]), failures[-1]

    def _as_given(self, config: Config, scores: bool) -> Task:
        task = self.built(config, scores)
        if self.is_of_fit and not task.model.compiled:
            raise InputError("model: compile it, since the checkpoint does not have its loss as an object.")
        return task

    def task(self, config: Config, cluster: Cluster | None = None, scores: bool = False) -> Task:
        """Returns one that reads data and predicts, and that also has its loss and metrics if it `scores`."""
        with precision(config.precision):
            task, _ = self.made(config, scores, reads_data=True)
        if cluster and isinstance(task.model, TracedModel):
            task.model.broadcast(cluster)
        elif cluster:
            Variables(task.model).broadcast(cluster)
        return task

    def task_for_raw_values(self, bare: bool, needs_layers: bool) -> Task:
        """Its model takes what the data holds, and gives what `predict` gives, unless it is to be `bare`."""
        config, definition = self.config(), self.manifest.definition
        if not bare and self.transform_changes_inputs():
            raise InputError(
                "data.transform: predict passes each sample through it, and a model cannot hold that Python. "
                f"Move its arithmetic into layers or data.normalize. {_BARE}, and transform the samples "
                "yourself."
            )
        with precision(config.precision):
            task, why_traced = self.made(config, scores=False, reads_data=False)
        if bare and why_traced and OWN_PREDICT in definition.beside_model:
            raise why_traced
        if not bare and (OWN_PREDICT in definition.beside_model or has_own_predict(task)):
            refusal = InputError(f"The task's predict is more than a call of its model. {_BARE}.")
            if needs_layers:
                raise refusal
            task = task if why_traced else self._from_traces(False, refusal)
        elif why_traced and needs_layers:
            warnings.warn(
                f"This model has the weights and the trace of predict, but no layers. {why_traced}",
                stacklevel=1,
            )
        schema = stored_schema(definition.data_schema) or Schema()
        preparation = Preparation.model_validate(schema.preparation) if schema.preparation else None
        if preparation is None or not preparation.changes_values:
            return task
        with blamed_on("The run's statistics and vocabularies cannot be put around its model"):
            return Task(for_raw_values(task.model, preparation, schema.columns))
