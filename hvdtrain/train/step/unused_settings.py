"""Parts of a user's model that a run cannot honour. None of them is passed over in silence."""

import warnings

import keras

from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoints.stable_names import named_layers

_KERAS_LOOP = ("train_step", "test_step", "compute_loss", "compute_metrics", "predict_step")


def is_stateful(layer: keras.Layer) -> bool:
    return getattr(layer, "stateful", False) is True


def overridden_methods(model: keras.Model, *methods: str) -> list[str]:
    return [
        name
        for name in methods
        if name in vars(model) or getattr(type(model), name) is not getattr(keras.Model, name)
    ]


def warn_of_keras_loop(model: keras.Model) -> None:
    """For a model that is trained as it is, without a task of the user's."""
    if overridden := overridden_methods(model, *_KERAS_LOOP):
        warnings.warn(
            f"{type(model).__name__} overrides {' and '.join(overridden)}, which `model.fit` would call and "
            "Trainer does not: it calls the model and the `loss` setting. To keep that code, train with "
            "hvdtrain.fit.",
            stacklevel=2,
        )
    elif model.compiled:
        warnings.warn(
            "The model is compiled, but its optimizer, loss and metrics are not used: those of the run's "
            "settings are. hvdtrain.fit uses the model's.",
            stacklevel=2,
        )


def require_trainable_in_pieces(model: keras.Model) -> None:
    faults = [
        f"model: {name} is stateful, but a sample's place in the batch does not follow its sequence from "
        "step to step or rank to rank, so every sample starts from the initial state. Remove stateful=True, "
        "and make the samples long enough."
        for name, layer in named_layers(model)
        if is_stateful(layer)
    ]
    faults += [
        f"model: {weight.path} is set from its gradient, as in float8 training, and that cannot be averaged "
        "over micro-batches. Use precision: mixed_bfloat16 instead."
        for weight in model.trainable_weights
        if weight.overwrite_with_gradient
    ]
    if faults:
        raise InputError(faults[0])
