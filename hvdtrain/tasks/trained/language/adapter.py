"""The files that turn a LoRA run's starting model into its trained one.

keras-hub's own file holds the adapter's factors alone, although `enable_lora` also lets the biases of those
layers train. So the file has its plain name only where `load_lora_weights` gives all that was trained.
"""

import warnings
from functools import partial
from pathlib import Path

import keras
import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.stable_names import named_layers, named_weights
from hvdtrain.runs.checkpoints.store import find_checkpoint
from hvdtrain.runs.checkpoints.variables import MODEL
from hvdtrain.runs.folder import RunFolder
from hvdtrain.tasks.trained.language.export_folder import README, FileWriters
from hvdtrain.tasks.trained.language.lora import Factors, base_weights, factors_of, has_adapter
from hvdtrain.tasks.trained.language.peft_adapter import files_for_peft
from hvdtrain.tasks.trained.restored import Restored
from hvdtrain.upstream.keras_hub_internals import layers_by_lora_number, write_lora_file

_WHOLE, _PART, _REST = "adapter.lora.h5", "partial.lora.h5", "rest.npz"
_INSTEAD = "Export the whole model instead."


def _adapted_layers(model: keras.Model) -> list[keras.Layer]:
    adapted = {path: layer for path, layer in named_layers(model) if has_adapter(layer)}
    if not adapted:
        raise InputError(f"model: it has no LoRA adapter, which `backbone.enable_lora` adds. {_INSTEAD}")
    backbone = getattr(model, "backbone", None)
    if not hasattr(backbone, "load_lora_weights"):
        raise InputError(f"model: a {type(model).__name__} has no keras-hub model as `backbone`. {_INSTEAD}")
    inside = layers_by_lora_number(backbone)
    for path, layer in adapted.items():
        if layer not in inside or not hasattr(layer, "lora_kernel_a"):
            raise InputError(f"model: keras-hub cannot load an adapter for its {path}. {_INSTEAD}")
    return list(adapted.values())


def _frozen_in(manifest: Manifest) -> set[str]:
    if manifest.frozen is None:
        raise InputError(
            f"The checkpoint of step {manifest.step} does not say which weights were frozen, since an "
            f"earlier release wrote it or it was recovered from memory. Choose another checkpoint. {_INSTEAD}"
        )
    return {name.removeprefix(MODEL) for name in manifest.frozen}


def _trained_names(run: Restored) -> set[str]:
    """Returns the names of the weights that this fit or an earlier fit of the script has trained."""
    weights, folder = run.manifest.definition.identity.weights, RunFolder(run.run_dir)
    trained = weights.keys() - _frozen_in(run.manifest)
    for fit in folder.first_fit.fits()[: folder.fit_number - 1]:
        # The first fit's own folder would stand for the last.
        earlier = find_checkpoint(
            fit.path / "fit-1" if fit.fit_number == 1 else fit.path, "last", warnings.warn
        ).manifest
        trained |= (earlier.definition.identity.weights.keys() & weights.keys()) - _frozen_in(earlier)
    return trained


def _further_weights(run: Restored, model: keras.Model) -> list[keras.Variable]:
    """Returns the weights trained beside the adapter, and those outside the backbone, which no preset has."""
    trained, of_backbone = _trained_names(run), set(map(id, model.backbone.weights))
    of_base = {id(own) for _, layer in [("", model), *named_layers(model)] for own in base_weights(layer)}
    saved_names = run.manifest.definition.identity.weights
    further = [
        weight
        for name, weight in zip(saved_names, named_weights(model).values(), strict=True)
        if id(weight) in of_base and (name in trained or id(weight) not in of_backbone)
    ]
    paths = [weight.path for weight in model.weights]
    for weight in further:
        if paths.count(weight.path) > 1:
            raise InputError(
                f"model: the run has trained {weight.path}, a name of several weights. {_INSTEAD}"
            )
    return further


def _numbered_factors(backbone: keras.Model, targets: list[str], rank: int) -> dict[int, Factors]:
    """Returns the factors of each target layer, under keras-hub's number for it.

    keras-hub adapts all layers of a name at one rank. Zeros fill in what the run did not have.
    """
    found = {}
    for number, layer in enumerate(layers_by_lora_number(backbone)):
        if layer.name in targets and hasattr(layer, "enable_lora"):
            kernel = next(own for own in base_weights(layer) if own.name == "kernel")
            *inputs, outputs = layer.kernel.shape
            factors = factors_of(layer, kernel) or Factors.of_rank_0(inputs, outputs)
            found[number] = factors.widened(rank)
    return found


def _write_rest(weights: list[keras.Variable], path: Path) -> None:
    """Writes the weights to an `.npz` file, with float32 for bfloat16, which NumPy's files cannot hold."""
    values = {
        own.path: own.numpy().astype("float32" if own.dtype == "bfloat16" else own.dtype) for own in weights
    }
    np.savez(path, **values)


def _instructions(lines: list[str], of_peft: str) -> str:
    code = "\n".join(lines)
    return (
        "# A LoRA adapter\n\nMake `model` as the run began with it, without LoRA. Then, in this folder:\n\n"
        f"```python\n{code}\n```\n\n{of_peft}\n"
    )


def adapter_files(run: Restored, model: keras.Model) -> FileWriters:
    adapted = _adapted_layers(model)
    further = _further_weights(run, model)
    rank, usual = max(layer.lora_rank for layer in adapted), model.backbone.default_lora_layer_names()
    names = sorted({layer.name for layer in adapted})
    has_usual_targets = set(names) <= set(usual)
    factors = _numbered_factors(model.backbone, usual if has_usual_targets else names, rank)
    file = _WHOLE if has_usual_targets and not further else _PART
    writers: FileWriters = {file: partial(write_lora_file, rank, factors)}
    lines = [] if has_usual_targets else [f"model.backbone.enable_lora({rank}, {names})"]
    lines.append(f'model.backbone.load_lora_weights("{file}")')
    if further:
        writers[_REST] = partial(_write_rest, further)
        lines += [
            "weights = {weight.path: weight for weight in model.weights}",
            f'for path, value in numpy.load("{_REST}").items():',
            "    weights[path].assign(value)",
        ]
    try:
        writers |= files_for_peft(model, set(map(id, further)))
        of_peft = "With `transformers`, call `peft.PeftModel.from_pretrained(base_model, this_folder)`."
    except InputError as error:
        of_peft = f"There are no files for PEFT: {str(error).removeprefix('model: ').partition('. ')[0]}."
    return writers | {README: lambda path: path.write_text(_instructions(lines, of_peft))}
