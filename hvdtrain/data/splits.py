"""Opening the training, validation and test data."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

from hvdtrain.config.data import DataConfig
from hvdtrain.config.references import blamed_on
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.data.cache import Cache
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.feeds import PassFeed, TrainFeed
from hvdtrain.data.from_files import open_files
from hvdtrain.data.from_python import open_objects
from hvdtrain.data.listing import list_files
from hvdtrain.data.loader import Loader
from hvdtrain.data.schema import Schema
from hvdtrain.data.selection import Selection
from hvdtrain.data.shares import BatchShare
from hvdtrain.data.source import Source, describe
from hvdtrain.errors import InputError
from hvdtrain.system.ranks import Ranks

OwnReader = Callable[[str, list[str]], Source | None]  # A task's `open`.


def _is_files(given: Any) -> bool:
    if isinstance(given, list):
        return all(isinstance(item, str) for item in given)
    return isinstance(given, str)


def _require_same_shapes(dataset: Dataset, train: Dataset, split: str) -> None:
    for key in dataset.fields.keys() & train.fields.keys():
        if dataset.fields[key].shape != train.fields[key].shape:
            raise InputError(
                f"data.{split} has samples of {describe(dataset.fields)}, but data.train has "
                f"{describe(train.fields)}."
            )


class Splits:
    """`schema` holds what the training data decided and other data must follow: see `Schema`.

    It is JSON, and is saved with each checkpoint. Pass it in where the training data is not opened.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        share: BatchShare,
        ranks: Ranks,
        own_reader: OwnReader | None = None,
        schema: dict[str, Any] | None = None,
        targets: bool = True,
    ) -> None:
        self._config = config
        self._seed = seed
        self.share = share
        self._ranks = ranks
        self._own_reader = own_reader
        self._targets = targets
        self._schema = Schema.from_json(schema)
        self._knows_training_data = bool(schema)
        self._cache = Cache(config.cache) if config.cache else None

    @property
    def schema(self) -> dict[str, Any]:
        return self._schema.to_json()

    def _open(self, split: str) -> Dataset | None:
        key = f"data.{split}"
        given = getattr(self._config, split)
        if isinstance(given, str) and PYTHON_OBJECT in given:
            raise InputError(
                f"{key} was passed from Python, so the run folder does not hold it. Give the data again."
            )
        if self._own_reader and (given is None or _is_files(given)):
            files = self._ranks.from_chief(lambda: [] if given is None else list_files(given, key))
            with blamed_on(f"{key}: the task failed to open it"):
                own = self._own_reader(split, files)
            if own is not None:
                given = own
        if given is None:
            return None
        selection = Selection(self._config, self._targets, self._schema)
        if _is_files(given):
            dataset = open_files(given, key, selection, self._ranks)
        else:
            with blamed_on(f"{key}: reading the first sample failed"):
                dataset = open_objects(given, key, selection)
        dataset.cache = self._cache
        if split == "train":
            self._schema = dataset.origin.schema
            self._knows_training_data = True
        elif self._knows_training_data and dataset.origin.schema.classes and not selection.classes:
            warnings.warn(
                f"{key} has class names as targets, but data.train has numbers. The names are numbered in "
                "alphabetical order. To be sure of their numbers, list them in data.classes.",
                stacklevel=2,
            )
        return dataset

    @cached_property
    def _train_and_held_out(self) -> tuple[Dataset, Dataset | None]:
        if (train := self._open("train")) is None:
            raise InputError(
                "data.train: this key is required. Give a glob, a folder, a file or a list of them."
            )
        fraction = self._config.valid_fraction
        return train.split(fraction, self._seed) if fraction else (train, None)

    def training_samples(self) -> Dataset:
        return self._train_and_held_out[0]

    def dataset(self, split: str) -> Dataset | None:
        if split == "train":
            return self.training_samples()
        if split == "valid" and self._config.valid is None and self._config.train is not None:
            return self._train_and_held_out[1] or self._open(split)
        return self._open(split)

    def train_feed(self) -> TrainFeed:
        loader = Loader(self.training_samples(), self._config, self._seed, training=True)
        feed = TrainFeed(loader, self.share)
        feed.require_room()
        return feed

    def pass_feed(self, split: str, like: TrainFeed | None = None) -> PassFeed | None:
        if (dataset := self.dataset(split)) is None:
            return None
        loader = Loader(dataset, self._config, self._seed, training=False)
        if like and self._own_reader is None:
            _require_same_shapes(dataset, like.loader.dataset, split)
        return PassFeed(loader, self.share.largest_piece, self._ranks.size, self._ranks.rank)
