"""A script's pipelines on three ranks: Keras's batches, with a third of the reading on each."""

import numpy as np
import pytest

from tests.fitting import pipeline_runs
from tests.fitting.pipeline_runs import AUTO, IMAGES, from_files
from tests.fitting.test_fit import assert_like_keras

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]

SHARED = ["shuffled_after_decoding", "from_a_directory", "mixed_within_batches", "a_py_dataset"]


@pytest.fixture
def folder(tmp_path):
    pipeline_runs.write_images(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        *SHARED,
        "records",
        "one_series_of_draws",
        "files_that_only_the_lead_has",
        "a_py_dataset_that_changes_itself",
    ],
)
def test_a_pipeline_gives_kerass_batches_and_is_left_as_keras_leaves_it(pools, folder, name):
    lead, *helpers = ranks = pools.of(3).run(pipeline_runs.findings, name, folder)
    assert lead["resumed"] == lead["unbroken"] and not lead["warnings"]
    assert_like_keras(lead["unbroken"], lead["keras"])
    assert lead["unbroken"]["afterwards"] == lead["keras"]["afterwards"]
    if name in SHARED:
        assert min(rank["images read"] for rank in ranks) >= 0.8 * IMAGES
        assert max(rank["images read"] for rank in helpers) <= 1.5 * IMAGES
        assert (
            lead["images read"] <= 2.2 * IMAGES
        )  # It also reads a first batch, and the script looks at two.


def test_draws_in_a_parallel_map_are_independent_and_the_same_on_any_ranks_through_a_stop(pools, folder):
    shared, *_ = pools.of(3).run(pipeline_runs.draws_seen_on_all_ranks, folder)
    (alone,) = pools.of(1).run(pipeline_runs.draws_seen, folder, "alone")
    assert shared == alone
    uniform, of_image, of_mask, of_second_use = np.transpose(shared)
    assert 0.3 < np.mean(of_image == of_second_use) < 0.7
    assert len(set(uniform)) == 2 * IMAGES and 0.4 < uniform.mean() < 0.6
    assert np.array_equal(of_image, of_mask) and 0.3 < np.mean(of_image > 0) < 0.7


def test_predict_and_evaluate_are_shared_out_and_give_what_keras_gives(pools, folder):
    (ours, theirs, _), *_ = ranks = pools.of(3).run(pipeline_runs.passes, folder)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, 1e-5, 1e-6)
    assert all(0.5 * IMAGES <= read <= 1.25 * IMAGES for *_, read in ranks)  # Of two passes.


def test_a_pipeline_that_cannot_be_cut_names_the_stage_in_the_way(folder):
    import tensorflow as tf

    from hvdtrain.fitting.inputs.decoding.cutting_pipelines import cut_pipeline

    def in_python(image, label):
        return tf.numpy_function(np.flip, [image], tf.float32), label

    images, strength = from_files(folder), tf.Variable(1.0)
    expected = {
        "its Cache stage cannot be shared out": images.cache(),
        "its Filter stage cannot be shared out": images.filter(lambda image, label: label > 0),
        "its map of in_python needs the script's process": images.map(in_python, AUTO),
        "uses variables or tables that may change": images.map(lambda x, y: (x * strength, y)),
        "Give that map num_parallel_calls": images.map(lambda x, y: (x * tf.random.uniform([]), y)),
    }
    for text, dataset in expected.items():
        cut = cut_pipeline(dataset.batch(4))
        assert not cut.maps and text in cut.in_the_way
