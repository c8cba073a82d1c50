"""The arguments of `fit` that say how one of its data sets is read."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.seeds import Purpose, derive, scramble
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import Batch, standardized


@dataclass(frozen=True)
class Reading:
    key: str  # Messages call the argument by this name.
    cluster: Cluster
    data: DataConfig
    seed: int
    batch_size: int | None = None
    steps: int | None = None
    shuffle: bool | str = False  # Keras's "batch" only shuffles within each batch of arrays.
    class_weight: Mapping[Any, float] | None = None
    is_training: bool = False
    input_axes: int | None = None  # A batch of the model's input has so many axes, if it declares one input.
    preprocess: Callable[..., Batch] | None = None  # It is for data that a model's own `fit` cannot take.
    cuts_pipelines: bool = False  # If so, the maps of a tf.data pipeline may run apart from it.

    def prepared(self, batch: Batch) -> Batch:
        batch = standardized(batch)
        if not self.class_weight:
            return batch
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        if weight is not None:
            raise InputError("class_weight: the samples already have weights. Give one of the two.")
        if not isinstance(y, np.ndarray):
            raise InputError("class_weight needs one array of labels as y.")
        return x, y, _weights_of(y, self.class_weight)

    def seeded_order(self, count: int, pass_number: int) -> np.ndarray:
        """Returns the numbers below `count`, shuffled by the run's seed for this pass."""
        return np.argsort(scramble(derive(self.seed, Purpose.BLOCKS, pass_number), np.arange(count)))

    def warn_of_unused_batch_size(self, first_samples: int) -> None:
        if self.batch_size not in (None, first_samples) and self.is_training and not self.cluster.rank:
            warnings.warn(
                f"batch_size={self.batch_size} is not used, as in Keras: the batches of {self.key} are "
                f"taken as they come, and the first has {first_samples} samples.",
                stacklevel=1,
            )

    def require_same_on_all_ranks(self, description: str) -> None:
        descriptions = self.cluster.gather(description)
        for rank, own in enumerate(descriptions):
            if own != descriptions[0]:
                raise self.different_data(f"Rank 0 has {descriptions[0]}, and rank {rank} has {own}.")

    def different_data(self, evidence: str) -> InputError:
        return InputError(
            f"{self.key}: the ranks hold different data. {evidence} Every rank must pass all of it: seed "
            "whatever draws or splits it (np.random.default_rng needs a seed of its own), and sort lists of "
            "files. To give each rank its own part, use hvdtrain.Sharded."
        )


def _weights_of(labels: np.ndarray, class_weight: Mapping[Any, float]) -> np.ndarray:
    if labels.ndim > 1:
        labels = labels.argmax(axis=-1) if labels.shape[-1] > 1 else labels[..., 0]
    classes = np.round(labels.astype(np.float64))
    weights = np.ones(classes.shape, keras.config.floatx())
    for number, weight in class_weight.items():
        try:
            weights[classes == int(number)] = weight
        except ValueError:
            raise InputError(f"class_weight: expected the numbers of classes, but got {number!r}.") from None
    return weights
