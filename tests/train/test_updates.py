"""The shared update, sparse rows and overlapped sums, on real ranks and against plain Keras."""

from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import hvdtrain
from hvdtrain.cluster.sums import Subtree, additions_after_each, cover, merge_subtrees
from hvdtrain.kernels.blocks import BLOCK, Blocks
from hvdtrain.kernels.library import library
from hvdtrain.train.step.op_order import run_in_turn
from tests.cluster.test_two_hosts import hosts  # noqa: F401
from tests.helpers.jobs import start
from tests.helpers.pool import Pool
from tests.helpers.toy import fit, hook
from tests.train import update_cases

slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _kernels(tensorflow):
    if library() is None:
        pytest.skip("the kernels are not built: hvdtrain install-kernels")


def findings_on(pool, folder):
    """Returns a function that runs a case once, and gives rank 0's findings."""
    return cache(lambda name: pool.run(update_cases.findings, folder, name)[0])


@pytest.fixture(scope="module")
def three_ranks(pools, tmp_path_factory):
    return findings_on(pools.of(3), tmp_path_factory.mktemp("updates"))


@slow
@pytest.mark.parametrize("name", update_cases.AGAINST_KERAS)
def test_three_ranks_give_the_dense_update_of_one_big_batch(three_ranks, name):
    found = three_ranks(name)
    assert found["difference"] < 1e-5 and found["moved"] > 1e-3
    way = {"rows": "one allreduce", "overlapped": "allreduces during the backward pass"}
    assert found["route"] == way.get(name.split("_")[0], "shared memory") + ", and embeddings by rows"


@slow
def test_sums_overlap_under_gloo_too(pools, tmp_path):
    found = findings_on(pools.of(2, "gloo"), tmp_path)("overlapped")
    assert found["difference"] < 1e-5 and found["route"].startswith("allreduces during")


def test_each_tensor_is_handed_over_before_the_next_is_computed():
    order = []

    def noted(name, value):
        return tf.numpy_function(lambda x: order.append(name) or x, [value], tf.float32, stateful=False)

    @tf.function(autograph=False)
    def chain(x):
        branches = []
        for number in range(3):
            x = noted(f"link {number}", x)
            branches.append(noted(f"branch {number}", x))
        run_in_turn(lambda _: order.append("sent"), branches)

    chain(tf.constant(1.0))
    assert order == [name for number in range(3) for name in (f"link {number}", f"branch {number}", "sent")]


@slow
@pytest.mark.parametrize(
    ("name", "route"), [("fit", "shared memory"), ("fit_overlapped", "allreduces during")]
)
def test_fit_leaves_the_weights_and_the_optimizer_as_keras_does(three_ranks, name, route):
    found = three_ranks(name)
    assert found["difference"] < 1e-5 and found["history"] < 1e-5 and found["route"].startswith(route)


@slow
def test_exact_has_the_same_bits_alone_and_in_shared_memory(three_ranks, tmp_path):
    assert three_ranks("exact")["route"].startswith("shared memory")
    assert update_cases.exact(tmp_path)["sha256"] == three_ranks("exact")["sha256"]


@slow
def test_two_hosts_sum_over_the_link_and_share_within_each(three_ranks, hosts, tmp_path_factory, request):  # noqa: F811
    pool = Pool(3, hosts.mpirun(2, 1), tmp_path_factory)
    request.addfinalizer(pool.close)
    two_hosts = findings_on(pool, tmp_path_factory.mktemp("hosts"))
    assert two_hosts("exact")["route"].startswith("a fixed tree")
    assert two_hosts("exact")["sha256"] == three_ranks("exact")["sha256"]
    assert two_hosts("adam")["difference"] < 1e-5 and two_hosts("overlapped")["difference"] < 1e-5


@slow
def test_a_resume_has_the_bits_of_an_unbroken_run(three_ranks):
    whole, *resumed = three_ranks("resumed")
    assert resumed == [whole, whole]


@slow
def test_neither_updates_nor_saves_copy_the_weights(three_ranks):
    assert len(set(three_ranks("stays_in_place"))) == 1


@slow
def test_an_update_that_is_not_finite_changes_nothing(three_ranks):
    (skipped, after_both), (_, after_first) = three_ranks("skipped")
    assert skipped == 1 and after_both == after_first


@slow
def test_weights_that_one_rank_changes_end_the_run(project):
    job = start(project, "shared_update=true", hook(project, "Drift"), ranks=2).wait(1)
    assert "the weights of rank 1 on" in job.output and "have drifted" in job.output


@slow
@pytest.mark.parametrize(
    ("settings", "need"),
    [({"optimizer": "sgd"}, "Adam or AdamW"), ({"optimizer": {"use_ema": True}}, "no use_ema")],
)
def test_a_shared_update_that_is_asked_for_is_refused_where_it_cannot_be(tmp_path, settings, need):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    with pytest.raises(hvdtrain.InputError, match=f"shared_update: true needs {need}"):
        fit(tmp_path, model, (np.ones((4, 2), "f"),) * 2, shared_update=True, **settings)


@given(st.lists(st.integers(1, 400_000), min_size=1, max_size=5), st.integers(1, 70))
def test_every_value_has_one_owner(sizes, ranks):
    for index, size in enumerate(sizes):
        owners = np.zeros(size, int)
        for rank in range(ranks):
            blocks = Blocks(sizes, rank, ranks)
            for part in blocks.own_slices(index):
                owners[part] += 1
                assert (blocks.firsts[index] + part.start // BLOCK) // blocks.run % ranks == rank
        assert (owners == 1).all()


class Term(str):
    def __add__(self, other):
        return Term(f"({self} {other})")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_the_stack_machine_follows_the_tree_whoever_holds_the_leaves(counts):
    def subtrees(leaves):
        return merge_subtrees(Subtree(leaf, 1, Term(leaf)) for leaf in leaves)

    *others, last = subtrees(range(sum(counts)))
    expected = last.total
    for tree in reversed(others):
        expected = tree.total + expected

    ends = np.cumsum(counts).tolist()
    shares = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
    additions = additions_after_each([place for leaves in shares for place in cover(leaves)])
    stack = []
    for tree, count in zip((tree for leaves in shares for tree in subtrees(leaves)), additions, strict=True):
        stack.append(tree.total)
        for _ in range(count):
            stack[-2:] = [stack[-2] + stack[-1]]
    assert stack == [expected]
