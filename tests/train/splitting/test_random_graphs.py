"""The split step against plain TensorFlow on the whole batch, in float64."""

import pytest

from tests.train.splitting import random_graphs
from tests.train.splitting.random_graphs import ACROSS, APART, compare

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", APART)
def test_an_op_with_a_rule_is_right_in_pieces_and_gathers_nothing(name, is_open):
    difference, gathered = compare([name], samples=5, micro_batch_size=2, is_open=is_open)
    # With an open size, TensorFlow loses the rank of one tensor in the second derivative of a product.
    assert difference < 1e-10 and gathered == (
        ["Reshape"] if (name, is_open) == ("second_derivative", True) else []
    )


@pytest.mark.parametrize("name", ACROSS)
def test_an_op_that_needs_other_samples_gathers_them(name):
    difference, gathered = compare(["product", name], samples=5, micro_batch_size=3)
    assert difference < 1e-10 and gathered


@pytest.mark.parametrize(("ranks", "count"), [(3, 12), pytest.param(4, 40, marks=pytest.mark.whole_walk)])
def test_random_chains_of_ops_are_right_on_uneven_and_idle_ranks(pools, ranks, count):
    for found in pools.of(ranks).run(random_graphs.compare_random, ranks, count, seconds=3000):
        assert [case for case, difference in found if not difference < 1e-9] == []
