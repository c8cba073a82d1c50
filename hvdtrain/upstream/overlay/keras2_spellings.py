"""Recognizes from an error of Keras 3 that the script has used something that only Keras 2 has.

It goes by the error's words, since `tf.function` raises a new error that keeps nothing else.
"""

import linecache
import re
import traceback
from collections.abc import Iterator
from typing import Any

_OLD_LOSSES = """kl_divergence log_cosh mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error"""
# Each key is a module's name within Keras, and the empty key is `keras` itself.
REMOVED_FROM_MODULES = {
    "": "dtensor estimator experimental saving",
    "backend": """function get_value in_test_phase in_train_phase learning_phase learning_phase_scope
        placeholder print_tensor random_binomial set_learning_phase set_value""",
    "callbacks": "BaseLogger experimental",
    "layers": """AbstractRNNCell DenseFeatures LocallyConnected1D LocallyConnected2D ThresholdedReLU
        experimental""",
    "losses": _OLD_LOSSES,
    "metrics": f"MeanRelativeError MeanTensor experimental {_OLD_LOSSES}",
    "models": "experimental model_from_config model_from_yaml",
    "optimizers": "experimental",
    "preprocessing.image": "ImageDataGenerator",
    "utils": "GeneratorEnqueuer OrderedEnqueuer SequenceEnqueuer experimental",
}
REMOVED_FROM_CLASSES = {
    "Optimizer": """aggregate_gradients compute_gradients get_gradients get_scaled_loss get_slot
        get_slot_names get_unscaled_gradients get_updates get_weights loss_scale lr minimize weights""",
    "Model": """evaluate_generator fit_generator input_names output_names predict_generator reset_states
        submodules""",
    "Layer": "add_update get_input_at get_output_at inbound_nodes input_shape output_shape updates",
    "Metric": "reset_states",
    "Variable": """device experimental_ref get_shape initializer op read_value ref scatter_add
        scatter_nd_update scatter_sub scatter_update sparse_read""",
}
# Each key is the method that took the arguments. For a layer's or an optimizer's own, that is `__init__`.
REMOVED_ARGUMENTS = {
    "__init__": """batch_input_shape batch_size fused jit_compile lr period renorm time_major
        virtual_batch_size""",
    "apply_gradients": "experimental_aggregate_gradients name skip_gradients_aggregation",
    "compile": "experimental_run_tf_function sample_weight_mode",
    **dict.fromkeys(("fit", "evaluate", "predict"), "max_queue_size use_multiprocessing workers"),
}
# Keras 3 refuses some things with its own message. This maps each message to what the advice calls the thing.
_REFUSALS = {
    r"`keras\.optimizers\.legacy` is not supported": "optimizers.legacy",
    r"The `save_format` argument is deprecated": "save_format",
    r"must end in `\.(weights\.h5|keras)`|Invalid filepath extension for saving": "such a name for a save",
    r"A KerasTensor cannot be used as input to a TensorFlow function": "a TensorFlow op on a layer's output",
    r"Invalid value for argument `reduction`.*reduction=auto": "reduction='auto'",
}
_KERAS = r"(?:tensorflow\.|keras\._tf_keras\.|keras\.api\.(?:_tf_keras\.)?)?(?:keras|keras\.api)\b\.?"
_MISSING_IN_MODULE = (
    rf"module '{_KERAS}(?P<module>[\w.]*)' has no attribute '(?P<name>\w+)'",
    rf"cannot import name '(?P<name>\w+)' from '{_KERAS}(?P<module>[\w.]*)'",
    rf"No module named '{_KERAS}(?P<module>[\w.]*?)\.?(?P<name>\w+)'",
)


def _names_below(base: Any) -> Iterator[str]:
    yield base.__name__
    for subclass in base.__subclasses__():
        yield from _names_below(subclass)


def _removed_name(text: str, keras: Any) -> str | None:
    for pattern in _MISSING_IN_MODULE:
        found = re.search(pattern, text)
        if found and found["name"] in REMOVED_FROM_MODULES.get(found["module"], "").split():
            return f"keras.{found['module']}.{found['name']}".replace("..", ".")
    if found := re.search(r"'(\w+)' object has no attribute '(\w+)'", text):
        for base, names in REMOVED_FROM_CLASSES.items():
            if found[2] in names.split() and found[1] in _names_below(getattr(keras, base)):
                return f"{base}.{found[2]}"
    return None


def _removed_argument(text: str, keras: Any) -> str | None:
    method, given = "__init__", []
    if found := re.search(r"(\w+)\.(\w+)\(\) got an unexpected keyword argument '(\w+)'", text):
        bases = (keras.Model, keras.Optimizer, keras.callbacks.ModelCheckpoint)
        if found[1] in {kind.__name__ for base in bases for kind in base.__mro__}:
            method, given = found[2], [found[3]]
    elif found := re.search(
        r"(?:Argument\(s\) not recognized|Unrecognized keyword arguments .*?): (.*)", text
    ):
        given = re.findall(r"'(\w+)':", found[1])
    return next((f"{name}=" for name in given if name in REMOVED_ARGUMENTS.get(method, "").split()), None)


def _misused(error: BaseException, keras: Any) -> str | None:
    """Returns `keras.backend.set_value` or `optimizer.variables()` if that call caused the error, or None.

    Both calls fail with a general message of Python's that does not name them, so this also reads the source
    lines of the traceback.
    """
    text, frames = str(error), list(traceback.walk_tb(error.__traceback__))
    lines = [linecache.getline(frame.f_code.co_filename, number) for frame, number in frames]
    if "'str' object has no attribute 'name'" in text and re.search(
        r"\bset_value\(", "".join([*lines, text])
    ):
        return "keras.backend.set_value"
    if not re.search(r"'(list|TrackedList)' object is not callable", text):
        return None
    # Under `tf.function` the line is in the error's text.
    for owner in re.findall(r"([A-Za-z_][\w.]*)\.variables\(\)", "".join([*lines[-1:], text])):
        first, *path = owner.split(".")
        values = [(frame.f_globals | frame.f_locals).get(first) for frame, _ in frames]
        for name in path:
            values = [getattr(value, name, None) for value in values]
        if all(value is None for value in values) or any(isinstance(one, keras.Optimizer) for one in values):
            return "optimizer.variables()"
    return None


def keras_2_spelling(error: BaseException, keras: Any) -> str | None:
    """Returns what the script has used that only Keras 2 has, or None if the error has another cause.

    `keras` is Keras 3's module.
    """
    if not isinstance(error, AttributeError | ImportError | TypeError | ValueError):
        return None
    text = str(error)
    refused = next((what for pattern, what in _REFUSALS.items() if re.search(pattern, text)), None)
    return refused or _removed_name(text, keras) or _removed_argument(text, keras) or _misused(error, keras)
