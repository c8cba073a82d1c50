"""From a batch's x, in its stored dtypes, to what the model is called with."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

from hvdtrain.tasks.supervised.target_ranges import first_too_large
from hvdtrain.upstream.keras_internals import all_layers, declares_inputs

ID_DTYPES = ("int32", "int64", "uint32", "uint64")
_TRIAL_SIZE = 64  # An axis that varies is tried at this size, which survives several halvings.


def largest_exact_integer(dtype: str) -> int:
    """Returns the number up to which a dtype holds every whole number."""
    if "int" in dtype:
        return int(np.iinfo(dtype).max)
    return 2 ** (ml_dtypes.finfo(tf.as_dtype(dtype).as_numpy_dtype).nmant + 1)


def _lossy_cast(values: np.ndarray, dtype: str, are_ids: bool) -> Iterator[str]:
    is_to_integers = "int" in dtype
    can_be_ids = are_ids or values.dtype.name in ID_DTYPES or is_to_integers
    if not can_be_ids or values.dtype.name == dtype or dtype in ("bool", "string"):
        return
    is_too_large = max(values.max().item(), -values.min().item()) > largest_exact_integer(dtype)
    if is_too_large or (is_to_integers and values.dtype.kind == "f" and (values % 1).any()):
        yield (
            f"data.x holds {values.dtype} values that the model's {dtype} input cannot hold. Give the model "
            f'a keras.Input(..., dtype="{values.dtype}"). If they are amounts, set data.normalize.'
        )


def _declare_input(model: keras.Sequential, spec: tf.TensorSpec, dtype: str | None) -> None:
    """Puts a `keras.Input` before the layers of a Sequential.

    Keras would take the first batch's sizes, and the first layer's dtype, which rounds large ids.
    """
    layers = model.layers
    for _ in layers:
        model.pop(rebuild=False)
    model.add(keras.Input(spec.shape[1:], dtype=dtype), rebuild=False)
    for layer in layers:
        model.add(layer, rebuild=layer is layers[-1])


def _rounds_ids(model: keras.Model) -> bool:
    if model.built or not isinstance(model, keras.Sequential) or not model.layers:
        return False
    first = model.layers[0]
    is_embedding = isinstance(first, keras.layers.Embedding)
    return is_embedding and first.input_dim > largest_exact_integer(first.compute_dtype)


def _would_fix_open_sizes(model: keras.Model, specs: Any) -> bool:
    is_unbuilt = isinstance(model, keras.Sequential) and not model.built and bool(model.layers)
    return is_unbuilt and isinstance(specs, tf.TensorSpec) and not specs.shape.is_fully_defined()


def _zeros_like(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([_TRIAL_SIZE if size is None else size for size in spec.shape], spec.dtype)


def has_embedding(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(model))


def has_preprocessor(model: keras.Model) -> bool:
    """Returns whether the model has a preprocessor, as keras-hub's tasks do.

    They apply it in `fit` and `predict`, but not when they are called.
    """
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def preprocessed(model: keras.Model, x: Any) -> Any:
    """Returns the inputs that the model's preprocessor makes of x. A language model's makes targets too."""
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))[0]


class ModelInputs:
    """Turns a batch's x into the model's inputs, and builds the model if that is still to do.

    `specs` are those of one sample, as a batch of one.
    """

    def __init__(self, model: keras.Model, specs: Any) -> None:
        self._model = model
        self.specs = specs
        self.has_preprocessor = has_preprocessor(model)
        self._has_embedding = has_embedding(model)
        self._keeps_integers = True
        if _rounds_ids(model) and isinstance(specs, tf.TensorSpec):
            _declare_input(model, specs, "int64")
        elif _would_fix_open_sizes(model, specs):
            _declare_input(model, specs, None)
        self._declared = self._declared_inputs()
        self._try_model()
        self._declared = self._declared_inputs()  # A Sequential has them once it is built.
        self._id_counts = [self._id_count(declared) for declared in self._declared]

    def _declared_inputs(self) -> list[Any]:
        """Returns the `keras.Input` for each of the flattened specs, or None where that cannot be told."""
        unknown = [None] * len(tf.nest.flatten(self.specs))
        if self.has_preprocessor or not declares_inputs(self._model):
            return unknown
        inputs = self._model.inputs
        if not isinstance(self.specs, Mapping):
            return inputs if len(inputs) == len(unknown) else unknown
        by_name = {tensor.name: tensor for tensor in inputs}
        if not isinstance(self._model, keras.Sequential) and isinstance(self._model.input, Mapping):
            by_name = dict(self._model.input)
        return [by_name.get(name) for name in sorted(self.specs)]

    def _id_count(self, declared: Any) -> int | None:
        """Returns the number of rows of the Embedding that an input goes straight into, or None."""
        if declared is None:
            return None
        for layer in self._model.layers:
            if isinstance(layer, keras.layers.Embedding) and getattr(layer, "input", None) is declared:
                return layer.input_dim
        return None

    def ids_by_input(self) -> list[bool | None]:
        """Returns for each input whether it goes straight into an Embedding, or None if that is unknown."""
        pairs = zip(self._declared, self._id_counts, strict=True)
        return [None if declared is None else bool(count) for declared, count in pairs]

    def _try_model(self) -> None:
        """Calls the model on zeros, to build it and to learn whether it takes integers.

        Integers stay integers, as in Keras, unless the model takes floats alone.
        """
        self._id_counts = [None] * len(self._declared)
        has_integers = any(spec.dtype.is_integer for spec in tf.nest.flatten(self.specs))
        is_undecided = has_integers and not declares_inputs(self._model)
        if self._model.built and not is_undecided:
            return
        zeros = tf.nest.map_structure(_zeros_like, self.specs)
        try:
            self._model(self(zeros), training=False)
            if is_undecided:
                with keras.StatelessScope():  # Dropout, for one, minds integers only in training.
                    self._model(self(zeros), training=True)
        except Exception:
            if not is_undecided:
                raise
            self._keeps_integers = False
            self._model(self(zeros), training=False)

    def _dtype_for(self, stored: tf.DType, declared: Any, id_count: int | None) -> Any:
        if id_count and stored.is_floating:
            return tf.int64  # Under mixed precision, a Sequential would round them.
        if declared is not None:
            return declared.dtype if "int" in declared.dtype else stored
        if declares_inputs(self._model) or stored.is_complex:
            return stored
        if self._keeps_integers and (stored.name in ID_DTYPES or self._has_embedding):
            return stored
        return self._model.variable_dtype

    def __call__(self, x: Any) -> Any:
        if self.has_preprocessor:
            return preprocessed(self._model, x)
        leaves = tf.nest.flatten(x)
        if len(leaves) != len(self._declared):  # A subclass of the task has rearranged the batch.
            return x
        cast = [
            tf.cast(values, self._dtype_for(tf.as_dtype(values.dtype), declared, id_count))
            for values, declared, id_count in zip(leaves, self._declared, self._id_counts, strict=True)
        ]
        return tf.nest.pack_sequence_as(x, cast)

    def with_targets(self, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Returns the model's inputs, the targets and the weights.

        A preprocessor may change the targets too, as when it resizes an image and its mask.
        """
        if self.has_preprocessor:
            return keras.utils.unpack_x_y_sample_weight(self._model.preprocess_samples(x, y, weight))
        return self(x), y, weight

    def first_bad_sample(self, x: Any) -> tuple[int, str] | None:
        """Returns the first row that the model cannot take, and why. XLA would clamp an id out of range."""
        for values, declared, id_count in zip(
            tf.nest.flatten(x), self._declared, self._id_counts, strict=False
        ):
            dtype = self._model.variable_dtype if declared is None else declared.dtype
            if fault := first_too_large(values, "data.x", dtype):
                return fault
            if id_count and values.max() >= id_count:
                place = np.unravel_index(values.argmax(), values.shape)
                return int(place[0]), (
                    f"data.x holds the id {values[place]:.17g}, but the Embedding has rows 0 to "
                    f"{id_count - 1}. Raise its input_dim, or mend the data."
                )
        return None

    def lossy_casts(self, x: Any) -> Iterator[str]:
        """Yields a message for each input whose ids or integers a cast would wrap, cut or round."""
        for values, declared, id_count in zip(
            tf.nest.flatten(x), self._declared, self._id_counts, strict=False
        ):
            if declared is not None:
                yield from _lossy_cast(values, declared.dtype, are_ids=bool(id_count))
            elif not self._keeps_integers:
                yield from _lossy_cast(values, self._model.variable_dtype, are_ids=False)
            elif self._has_embedding and values.dtype.kind == "f" and not (values % 1).any():
                # A table's integers come as floats, which Keras casts to what the model computes in.
                yield from _lossy_cast(values, self._model.compute_dtype, are_ids=True)
