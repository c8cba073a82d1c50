"""What layers have learnt and keep outside their weights, which assigning the weights does not restore."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from hvdtrain.runs.checkpoints.stable_names import named_layers
from hvdtrain.upstream.keras_internals import all_layers

Tables = dict[str, dict[str, Any]]  # JSON values, by the layer's name.

_LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup)


def refresh_from_weights(model: keras.Model) -> None:
    """Has layers work out again what they derive from their weights when Keras loads them."""
    for layer in all_layers(model):
        # The other stock layers derive nothing, and saving one with LoRA would merge its adapter.
        is_stock = type(layer).load_own_variables.__module__.startswith("keras")
        if layer.built and (isinstance(layer, keras.layers.Normalization) or not is_stock):
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            layer.load_own_variables({key: np.asarray(value) for key, value in store.items()})


def _table_of(layer: keras.Layer) -> dict[str, Any] | None:
    if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
        return {"boundaries": np.asarray(layer.bin_boundaries).tolist()}
    if not isinstance(layer, _LOOKUPS):
        return None
    table = {"vocabulary": np.asarray(layer.get_vocabulary()).tolist()}
    if layer.output_mode == "tf_idf" and hasattr(layer, "idf_weights_const"):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        table["idf_weights"] = store["idf_weights"].tolist()
    return table


def tables_of(model: keras.Model) -> Tables:
    """Returns the vocabularies and bin boundaries that `adapt` found."""
    return {name: table for name, layer in named_layers(model) if (table := _table_of(layer))}


def set_tables(model: keras.Model, tables: Mapping[str, dict[str, Any]]) -> None:
    for name, layer in named_layers(model):
        table = tables.get(name)
        if table is None or table == _table_of(layer):
            continue
        if isinstance(layer, keras.layers.Discretization):
            layer.bin_boundaries = table["boundaries"]
        elif isinstance(layer, _LOOKUPS):
            layer.set_vocabulary(table["vocabulary"], table.get("idf_weights"))


def from_bytes(content: np.ndarray) -> Tables:
    return json.loads(content.tobytes())
