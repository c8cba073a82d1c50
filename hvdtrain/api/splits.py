"""Opening the training, validation and test data."""

from functools import cached_property
from typing import Any

from hvdtrain.api.wiring import blamed_on
from hvdtrain.core.config import PYTHON_OBJECT, Config
from hvdtrain.core.errors import InputError
from hvdtrain.core.team import Team
from hvdtrain.data.dataset import Cache, Dataset
from hvdtrain.data.feeds import PassFeed, TrainFeed
from hvdtrain.data.from_files import describe, open_files
from hvdtrain.data.from_python import open_objects
from hvdtrain.data.listing import list_files
from hvdtrain.data.loader import Loader
from hvdtrain.data.selection import Selection
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.task import Task


def _is_files(given: Any) -> bool:
    return isinstance(given, str) or (
        isinstance(given, list) and all(isinstance(item, str) for item in given)
    )


class Splits:
    """`settled` holds the classes and columns that the training data settled, if they are known already."""

    def __init__(
        self,
        config: Config,
        task: Task,
        team: Team,
        settled: dict[str, Any] | None = None,
        targets: bool = True,
    ) -> None:
        self._config, self._task, self._team, self._targets = config, task, team, targets
        self.settled = dict(settled or {})
        self._cache = Cache(config.data.cache) if config.data.cache else None
        self.share = BatchShare(
            config.batch_size, config.micro_batch_size, config.exact, team.size, team.rank
        )

    def _open(self, split: str) -> Dataset | None:
        data, key = self._config.data, f"data.{split}"
        given = getattr(data, split)
        if isinstance(given, str) and PYTHON_OBJECT in given:
            raise InputError(
                f"{key} was passed from Python, so the run folder does not hold it. Give the data again."
            )
        if type(self._task).open is not Task.open and (given is None or _is_files(given)):
            files = self._team.from_chief(lambda: [] if given is None else list_files(given, key))
            with blamed_on(f"{key}: the task failed to open it"):
                own = self._task.open(split, files)
            given = given if own is None else own
        if given is None:
            return None
        classes = data.classes or self.settled.get("classes", [])
        selection = Selection(data, self._targets, classes, self.settled.get("columns", {}))
        if _is_files(given):
            dataset = open_files(given, key, selection, self._team)
        else:
            with blamed_on(f"{key}: reading the first sample failed"):
                dataset = open_objects(given, key, selection)
        dataset.cache = self._cache
        if split == "train":
            self.settled = {
                name: dataset.about[name] for name in ("classes", "columns") if name in dataset.about
            }
        return dataset

    @cached_property
    def _train_and_held_out(self) -> tuple[Dataset, Dataset | None]:
        if (train := self._open("train")) is None:
            raise InputError(
                "data.train: this key is required. Give a glob, a folder, a file or a list of them."
            )
        fraction = self._config.data.valid_fraction
        return train.split(fraction, self._config.seed) if fraction else (train, None)

    def dataset(self, split: str) -> Dataset | None:
        if split == "train":
            return self._train_and_held_out[0]
        if split == "valid" and self._config.data.valid is None and self._config.data.train is not None:
            return self._train_and_held_out[1] or self._open(split)
        return self._open(split)

    def train_feed(self) -> TrainFeed:
        config, ranks = self._config, self._team.size
        if ranks > config.batch_size:
            raise InputError(
                f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks. Raise "
                "it, or use fewer."
            )
        if config.sync_batchnorm and self.share.largest_piece * ranks < config.batch_size:
            raise InputError(
                "sync_batchnorm needs the whole batch in one pass. Add ranks, or raise micro_batch_size."
            )
        feed = TrainFeed(
            Loader(self._train_and_held_out[0], config.data, config.seed, training=True), self.share
        )
        feed.require_room()
        return feed

    def pass_feed(self, split: str, like: TrainFeed | None = None) -> PassFeed | None:
        if (dataset := self.dataset(split)) is None:
            return None
        loader = Loader(dataset, self._config.data, self._config.seed, training=False)
        if like and type(self._task).open is Task.open:
            theirs = like.loader.dataset.fields
            if any(
                key in theirs and theirs[key].shape != found.shape for key, found in dataset.fields.items()
            ):
                raise InputError(
                    f"data.{split} has samples of {describe(dataset.fields)}, but data.train has "
                    f"{describe(theirs)}."
                )
        return PassFeed(loader, self.share.largest_piece, self._team.size, self._team.rank)
