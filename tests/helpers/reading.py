"""Reading files through the data layer, without TensorFlow."""

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.files.from_files import open_files
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.selection import Selection
from hvdtrain.runs.migrations.format_1_reading import Format1Rules

AS_RELEASED = Schema(rules=Format1Rules())


def open_data(files, schema=None, targets=True, ranks=None, **config):
    selection = Selection(DataConfig(**config), targets, schema or Schema())
    return open_files(DataConfig(train=files).train, "data.train", selection, ranks or Ranks())


def read_all(files, **config):
    """Every sample, read both in order and in scattered pieces."""
    dataset = open_data(files, **config)
    whole = dataset.gather(np.arange(len(dataset)))
    for piece in np.array_split(np.random.default_rng(0).permutation(len(dataset)), min(3, len(dataset))):
        for key, values in dataset.gather(piece[:200]).items():
            np.testing.assert_array_equal(values, whole[key][piece[:200]])
    return whole


def new_folder(tmp_path_factory):
    """For each of a property test's examples."""
    return tmp_path_factory.mktemp("example")
