"""`hvdtrain.fit`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hvdtrain.cluster.startup import connect
from hvdtrain.config.for_fit import checked_settings

if TYPE_CHECKING:
    import keras


def fit(
    model: "keras.Model",
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "keras.callbacks.History":
    """`model.fit` on all ranks, with global batches. The same call resumes a run that was cut off.

    The settings are a config's keys. If the run is stopped, it saves and raises `Stopped`, or
    KeyboardInterrupt for Ctrl-C.
    """
    arguments = {
        name: value for name, value in locals().items() if name not in ("model", "run_dir", "settings")
    }
    if run_dir is not None:
        settings["run_dir"] = run_dir
    config = checked_settings(settings)
    connect(None, config.thread_count)
    from hvdtrain.fitting.replacement import fit_model  # It imports TensorFlow, which had to be set up first.

    return fit_model(model, arguments, settings)
