"""Opens the training, validation and test data that a call of `fit` gives."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.config.settings import InitFromConfig
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.sharded import Sharded
from hvdtrain.data.splits import Splits
from hvdtrain.errors import InputError
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.inputs.arrays import ArrayInput, are_arrays, split_off_end, whole_batch
from hvdtrain.fitting.inputs.base import Input
from hvdtrain.fitting.inputs.input_choice import open_input
from hvdtrain.fitting.inputs.own_files import FileInput, SplitPlace, are_files
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.fitting.own_evaluate import OwnEvaluate
from hvdtrain.formats.schema import Schema
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.folder import RunFolder
from hvdtrain.tasks.supervised.model_inputs import has_preprocessor
from hvdtrain.train.resuming.fine_tuning import inherited_schema
from hvdtrain.train.step.keras_steps import overridden_methods
from hvdtrain.upstream.keras_internals import declares_inputs

_FOR_ANY_DATA = {"train", "valid", "test", "valid_fraction", "shuffle", "prefetch", "replay", "memory"}


class Inputs(NamedTuple):
    train: Input
    valid: Input | None
    test: Input | None
    schema: dict[str, Any]  # It holds the classes and columns of data from files.
    own_evaluate: OwnEvaluate | None


def reading_for(model: keras.Model, key: str, cluster: Cluster, data: DataConfig, seed: int) -> Reading:
    input_axes = None
    if declares_inputs(model) and len(model.inputs) == 1:
        input_axes = len(model.inputs[0].shape)
    preprocess = model.preprocess_samples if has_preprocessor(model) else None
    return Reading(key, cluster, data, seed, input_axes=input_axes, preprocess=preprocess)


def _unpacked(given: Any) -> tuple[Any, Any, Any]:
    """Returns x, y and sample_weight. Arrays come as a tuple or a list, and any other data is x alone."""
    is_several = isinstance(given, tuple) or (isinstance(given, list) and are_arrays(given))
    return keras.utils.unpack_x_y_sample_weight(given) if is_several else (given, None, None)


def open_for_scores(model: keras.Model, given: Any, reading: Reading) -> tuple[Input, OwnEvaluate | None]:
    data = _unpacked(given)
    if not overridden_methods(model, "evaluate") or isinstance(given, Sharded):
        return open_input(*data, reading), None
    batch_size = reading.batch_size if are_arrays(data[0]) else None
    own = OwnEvaluate(model, data, batch_size, is_in_fit=reading.key == "validation_data")
    return open_input(*own.prepared_data(), reading), own


def _either(argument: Any, setting: Any, names: str) -> Any:
    if argument is not None and setting is not None:
        raise InputError(f"{names} both give the data. Remove one.")
    return setting if argument is None else argument


def _earlier_split_seed(fits: Sequence[RunFolder], init_from: InitFromConfig | None) -> int | None:
    """Returns the seed by which this fit held samples out.

    If this fit has stored none, the seed is that of an earlier fit, or else of the run in `init_from`.
    """
    for folder in reversed(fits):
        newest = Store(folder.checkpoints).newest(lambda text: None)
        if newest and "split_seed" in (schema := newest.manifest.definition.data_schema):
            return schema["split_seed"]
    return inherited_schema(init_from).get("split_seed") if init_from else None


def open_inputs(
    model: keras.Model,
    arguments: FitArguments,
    data: DataConfig,
    seed: int,
    cluster: Cluster,
    cuts_pipelines: bool,
    fits: Sequence[RunFolder] = (),
    init_from: InitFromConfig | None = None,
) -> Inputs:
    """Opens the training, validation and test data of a fit.

    `fits` are the folders of the script's fits up to this one.
    """
    x, y, weight = _either(arguments.x, data.train, "x and data.train"), arguments.y, arguments.sample_weight
    if x is None:
        raise InputError("x: give the training data.")
    if arguments.x is None and isinstance(x, tuple):
        x, y, weight = keras.utils.unpack_x_y_sample_weight(x)
    valid = _either(arguments.validation_data, data.valid, "validation_data and data.valid")
    fraction = (arguments.validation_split or data.valid_fraction) if valid is None else None

    reading = partial(
        dataclasses.replace, reading_for(model, "x", cluster, data, seed), cuts_pipelines=cuts_pipelines
    )
    training = reading(
        batch_size=arguments.batch_size,
        steps=arguments.steps_per_epoch,
        shuffle=data.shuffle and ("batch" if arguments.shuffle == "batch" else bool(arguments.shuffle)),
        class_weight=arguments.class_weight,
        is_training=True,
    )
    scoring_size = arguments.validation_batch_size or arguments.batch_size
    validation = reading(key="validation_data", batch_size=scoring_size, steps=arguments.validation_steps)

    given = {"train": x, "valid": valid, "test": data.test}
    files = {split: value if are_files(value) else None for split, value in given.items()}
    if (for_files := data.model_fields_set - _FOR_ANY_DATA) and not any(files.values()):
        raise InputError(
            f"data.{min(for_files)} applies to files and sources, and this fit has none. Remove it."
        )
    file_config = DataConfig.parse(
        dict(data) | files | {"valid_fraction": fraction if files["train"] else None}
    )
    schema = None
    if file_config.valid_fraction:
        schema = Schema(split_seed=cluster.from_chief(lambda: _earlier_split_seed(fits, init_from)))
    splits = Splits(file_config, seed, BatchShare(1), cluster, schema=schema)

    def for_scores(split: str, how: Reading) -> tuple[Input | None, OwnEvaluate | None]:
        is_in_files = files[split] or (split == "valid" and file_config.valid_fraction)
        if is_in_files and (dataset := splits.dataset(split)) is not None:
            return FileInput(dataset, how, SplitPlace(file_config, split, splits.schema)), None
        return (None, None) if given[split] is None else open_for_scores(model, given[split], how)

    train: Input
    if files["train"]:
        if y is not None or weight is not None:
            raise InputError("y: files bring their own targets. Name them with data={'y': NAME}.")
        samples = splits.training_samples()
        train = FileInput(samples, training, SplitPlace(file_config, "train", splits.schema))
    elif fraction:
        if not are_arrays(x):
            raise InputError(f"validation_split needs arrays or files, not a {type(x).__name__}.")
        kept, given["valid"] = split_off_end(whole_batch(x, y, weight, "x"), fraction)
        train = ArrayInput(kept, training)
        if not isinstance(given["valid"], tuple):
            given["valid"] = (given["valid"],)
    else:
        train = open_input(x, y, weight, training)
    valid_input, own_evaluate = for_scores("valid", validation)
    test_input, _ = for_scores("test", reading(key="data.test", batch_size=scoring_size))
    return Inputs(train, valid_input, test_input, splits.schema, own_evaluate)
