"""The command: look at the files, draft the settings, and write the folder."""

import math
import os
import shlex
import warnings
from argparse import Namespace
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

from hvdtrain.cli.starter.choosing_arrays import choose_arrays, suggest_one_sample_each
from hvdtrain.cli.starter.choosing_columns import choose_columns
from hvdtrain.cli.starter.choosing_files import choose_array_files, choose_sample_files
from hvdtrain.cli.starter.draft import Draft
from hvdtrain.cli.starter.example import pendulum_table
from hvdtrain.cli.starter.first_look import PICTURE_FORMATS, Samples, even_out_images
from hvdtrain.cli.starter.networks import Network, choose_network, suggest_loss
from hvdtrain.config.loading import apply_overrides
from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.units import counted
from hvdtrain.data.files.listing import kind_of
from hvdtrain.data.files.membership import data_files
from hvdtrain.errors import EXIT_FINISHED, InputError
from hvdtrain.files import is_url
from hvdtrain.formats.detect import format_name, inventory
from hvdtrain.formats.info import Inventory
from hvdtrain.formats.selection import leaves
from hvdtrain.redaction import without_secrets

_RUN_DIR = "run"
_STEPS = 1000  # A first run takes about so many, within the following numbers of epochs.
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 40
_BATCH_SIZES = {"unet": 8, "forecast": 8}


def _given_settings(words: list[str]) -> dict[str, Any]:
    settings = apply_overrides({}, parse_overrides(words), Path.cwd())
    if others := set(settings) - {"data"}:
        raise InputError(
            f"init takes only keys of data, such as data.y=NAME. Set {min(others)} in the config."
        )
    return settings.get("data") or {}


def _inventory(path: str, data: Draft) -> Inventory:
    held = inventory(path, data.selection(targets=False, x=None, y=None, categorical=[], text=[]))
    if held is None:
        raise InputError(
            f"init cannot list what {path} holds. Write its config by hand, as docs/data.md shows."
        )
    return held


def _shared_columns(names: list[str], others: list[str], data: Draft) -> list[str]:
    """Returns the columns that the other files have too, and those that the user has named."""
    shared = set(names).intersection(*(_inventory(path, data).names for path in others))
    named = leaves([data.values.get(key) or [] for key in ("x", "y")])
    if not shared:
        raise InputError("The files have no column in common. Give --data those of one table.")
    return [name for name in names if name in shared or name in named]


def _choose_among_names(paths: list[str], data: Draft, may_be_one_sample: bool) -> None:
    path, *others = paths
    held = _inventory(path, data)
    if held.is_plain_table:
        choose_columns(path, _shared_columns(held.names, others, data), data)
        return
    if may_be_one_sample and "time" not in data.values:
        suggest_one_sample_each(path, held.names, data)
    choose_arrays(path, held.names, data)


def _choose_inputs_and_targets(data: Draft) -> None:
    paths = data_files(data.values["train"], "data.train", data.selection())
    ((usual, _),) = Counter(kind_of(Path(path).name) for path in paths).most_common(1)
    alike = [path for path in paths if kind_of(Path(path).name) == usual]
    found = format_name(alike[0])
    if found in PICTURE_FORMATS:
        choose_sample_files(paths, data)
    elif found in ("npy", "IDX"):
        choose_array_files(paths, data)
    else:
        _choose_among_names(alike, data, may_be_one_sample=found == "npz" and len(paths) > 1)


def _suggest_preparation(samples: Samples, data: Draft) -> None:
    if samples.may_have_gaps:
        data.suggest("missing", "mean", "a missing input gets the mean, and a missing target is left out")
    if samples.x:
        data.suggest("normalize", True, "each input gets a mean of 0 and a deviation of 1")
    if "valid" not in data.values:
        comment = "to keep related samples together, add split_by: file or a column"
        if "split_by" in data.values:
            comment = "this share is held out"
        elif "time" in data.values:
            comment = "the latest times are held out"
        data.suggest("valid_fraction", 0.2, comment)


def _training(samples: Samples, network: Network, data: Draft) -> Draft:
    count = samples.count * (data.values.get("patch", {}).get("random") or 1)
    batch_size = max(2, min(_BATCH_SIZES.get(network.file, 32), count // 4))
    epochs = min(max(math.ceil(_STEPS * batch_size / count), _FEWEST_EPOCHS), _MOST_EPOCHS)
    training = Draft()
    training.suggest("batch_size", batch_size, "over all ranks together")
    training.suggest("epochs", epochs, "raise it later, and the same command trains on")
    training.suggest("optimizer", "adam")
    # With its end written out, the schedule stays the same when the run is lengthened.
    schedule = {"name": "cosine", "value": 0.003, "floor": 0.0001, "unit": "epochs", "end": epochs}
    training.suggest("schedule", schedule, "`hvdtrain find-rate` suggests a value")
    return training


def _seen_from(folder: Path, path: str) -> str:
    """Returns the path as the config must give it. A distant one stays absolute, so the folder can move."""
    if is_url(path):
        return path
    relative = os.path.relpath(path, folder.resolve())
    return path if relative.startswith("../../") else relative


def _config_text(folder: Path, samples: Samples, network: Network, data: Draft) -> str:
    head = Draft()
    head.suggest("run_dir", _RUN_DIR, "checkpoints, logs and scores go here")
    head.suggest("model", "model.py:build")
    head.suggest("model_args", network.arguments)
    suggest_loss(samples, head)
    for split in {"train", "valid", "test"} & data.values.keys():
        paths = [_seen_from(folder, path) for path in leaves(data.values[split])]
        data.values[split] = paths if len(paths) > 1 else paths[0]
    title = "# Paths are relative to this file. On the command line, KEY=VALUE overrides any key."
    lines = [title, *head.lines(), "data:", *data.lines("  "), *_training(samples, network, data).lines()]
    return "\n".join(lines) + "\n"


def _require_unused(folder: Path, names: list[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise InputError(f"{folder / taken[0]} exists, and init overwrites nothing. Choose another folder.")


def _write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None


def _say_next_steps(folder: Path, config_text: str, network: Network) -> None:
    config, run, output = (
        shlex.quote(str(folder / name)) for name in ("config.yaml", _RUN_DIR, network.predictions)
    )
    print(f"Wrote {folder / 'model.py'}, and {folder / 'config.yaml'}:\n\n{without_secrets(config_text)}")
    print("If the inputs and the target are the right ones, train, and predict the held-out samples:")
    print(f"  hvdtrain {config}\n  hvdtrain predict {run} -o {output}")


def init(options: Namespace) -> int:
    folder, patterns = options.folder, options.data
    data = Draft(_given_settings(options.overrides))
    _require_unused(folder, ["config.yaml", "model.py"])
    if not patterns and "train" not in data.values:
        _require_unused(folder, ["pendulums.csv"])
        _write_new(folder / "pendulums.csv", pendulum_table())
        patterns = [str(folder / "pendulums.csv")]
        print(f"Without --data, it makes an example: {patterns[0]} has the periods of simulated pendulums.")
    data.suggest("train", [path if is_url(path) else os.path.abspath(path) for path in patterns])  # noqa: PTH100

    print("Looking at the files.", flush=True)
    with warnings.catch_warnings(action="ignore"):  # The last reading repeats what is worth a warning.
        _choose_inputs_and_targets(data)
        input_shapes = even_out_images(data)
    samples = Samples.read(data, input_shapes)
    if samples.count < 2:
        raise InputError(f"The files hold {counted(samples.count, 'sample')}, which is too few to train on.")
    print(f"Found {samples.summary}.")
    network = choose_network(samples, data)
    _suggest_preparation(samples, data)

    config_text = _config_text(folder, samples, network, data)
    model = files("hvdtrain.cli.starter.models") / f"{network.file}.py"
    _write_new(folder / "model.py", model.read_text(encoding="utf-8"))
    _write_new(folder / "config.yaml", config_text)
    _say_next_steps(folder, config_text, network)
    return EXIT_FINISHED
