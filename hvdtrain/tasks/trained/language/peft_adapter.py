"""An adapter as Hugging Face's PEFT has it.

Keras gives each head of an attention layer a first factor of its own. As one matrix, such an adapter has
that many times its rank.
"""

from collections.abc import Set

import keras
import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.tasks.trained.language.export_folder import FileWriters, json_file, safetensors_file
from hvdtrain.tasks.trained.language.lora import Factors, factors_of
from hvdtrain.tasks.trained.language.transformers_weights import Counterpart, HeldWeight, as_matrix

_INSTEAD = "Export the whole model instead."
_PREFIX = "base_model.model."


def _as_matrices(layer: keras.Layer, kernel: keras.Variable) -> Factors:
    """Returns a layer's factors as two matrices. A layer without an adapter gets factors of rank 0."""
    if (factors := factors_of(layer, kernel)) is None:
        inputs, outputs = as_matrix(layer, kernel.numpy()).shape
        return Factors.of_rank_0([inputs], outputs)
    first = as_matrix(layer, factors.first)
    return Factors(first, np.kron(np.eye(first.shape[1] // factors.rank, dtype=first.dtype), factors.second))


def _joined(sources: list[HeldWeight]) -> Factors:
    """Returns the factors of layers whose outputs lie side by side."""
    parts = [_as_matrices(*source) for source in sources]
    rows = [
        [own.second if own is other else np.zeros((own.rank, other.second.shape[1])) for other in parts]
        for own in parts
    ]
    first = np.concatenate([own.first for own in parts], axis=1)
    return Factors(first, np.block(rows).astype(first.dtype))


def files_for_peft(model: keras.Model, further: Set[int]) -> FileWriters:
    """Returns the writers of PEFT's files, and refuses what PEFT cannot hold.

    `further` has the ids of the weights that were trained beside the adapter.
    """
    counterpart = Counterpart.of(model)
    adapted, biases = {}, {}
    for name, sources in counterpart.sources.items():
        module, _, kind = name.rpartition(".")
        if any(factors_of(*source) for source in sources):
            adapted[module] = _joined(sources)
        if any(id(source.weight) in further for source in sources):
            biases[module] = name
            if kind != "bias":
                raise InputError(
                    f"model: the run has trained {name}, which is no part of an adapter. {_INSTEAD}"
                )
    if beside := sorted(biases.keys() - adapted.keys()):
        raise InputError(
            f"model: the run has trained {biases[beside[0]]}, which is no part of an adapter. {_INSTEAD}"
        )
    rank = max(factors.rank for factors in adapted.values())
    tensors = {}
    for module, factors in adapted.items():
        for letter, matrix in zip("AB", factors.widened(rank), strict=True):
            tensors[f"{_PREFIX}{module}.lora_{letter}.weight"] = np.ascontiguousarray(matrix.T)
        if biases and f"{module}.bias" in counterpart.sources:
            tensors[f"{_PREFIX}{module}.base_layer.bias"] = counterpart.tensor(f"{module}.bias")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(adapted),
        "bias": "lora_only" if biases else "none",
        "fan_in_fan_out": counterpart.has_inputs_as_rows,
    }
    return {"adapter_config.json": json_file(config), "adapter_model.safetensors": safetensors_file(tensors)}
