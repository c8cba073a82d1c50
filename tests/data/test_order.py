"""Pure logic: the sample order, shares of a batch, and the summation tree."""

import itertools
import time
import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.cluster.ranks import even_part
from hvdtrain.cluster.sums import Subtree, cover, merge_subtrees
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.feeding.dataset_feeds import PassFeed, ScoringFeed, TrainFeed
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.part import Part
from hvdtrain.formats.source import Field, Source


class Numbers(Source):
    def __init__(self, first, length, reads):
        self.first, self.length, self.reads = first, length, reads

    def __len__(self):
        return self.length

    def read(self, start, stop):
        self.reads.append((self.first + start, self.first + stop))
        return {"x": np.arange(self.first + start, self.first + stop)}


def numbered(sizes, chunk=1, reads=None):
    sources = map(
        Numbers,
        itertools.accumulate(sizes, initial=0),
        sizes,
        itertools.repeat([] if reads is None else reads),
    )
    parts = [Part("numbers", len(source), chunk, lambda source=source: source) for source in sources]
    return Dataset(parts, {"x": Field((), "int64")})


def feed_of(dataset, batch_share, seed=0, **config):
    return TrainFeed(
        Loader(dataset, DataConfig(**{"prefetch": False, "readers": 1, **config}), seed, True), batch_share
    )


def steps_of(dataset, batch, ranks, first, count, micro=None, exact=False, **config):
    """[step][rank] -> samples."""
    feeds = [
        feed_of(dataset, BatchShare(batch, micro, exact, ranks, rank), **config) for rank in range(ranks)
    ]
    order = feeds[0].order
    streams = [feed.batches(*divmod(first, order.steps_per_epoch)) for feed in feeds]
    lengths = (order.batch_length(step % order.steps_per_epoch) for step in range(first, first + count))
    return [
        [
            [int(x) for _ in feed.share.pieces(length) for x in next(stream)["x"]]
            for feed, stream in zip(feeds, streams, strict=True)
        ]
        for length in lengths
    ]


def joined(steps):
    return [list(itertools.chain(*step)) for step in steps]


layouts = st.fixed_dictionaries(
    {
        "sizes": st.lists(st.integers(1, 60), min_size=1, max_size=5),
        "chunk": st.sampled_from([1, 1, 3, 16, 100]),
        "batch": st.integers(1, 24),
        "window": st.sampled_from([8, 200, 1000, 1 << 28]),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 2**32 - 1),
    }
)


def unpack(layout):
    layout = dict(layout)
    dataset, batch = numbered(layout.pop("sizes"), layout.pop("chunk")), layout.pop("batch")
    return dataset, batch, -(-len(dataset) // batch), layout


@given(layouts)
def test_every_sample_comes_once_per_epoch(layout):
    dataset, batch, per_epoch, config = unpack(layout)
    for epoch in range(2):
        steps = joined(steps_of(dataset, batch, 1, epoch * per_epoch, per_epoch, **config))
        samples = list(itertools.chain(*steps))
        assert (sorted(samples) if config["shuffle"] else samples) == list(range(len(dataset)))
        assert all(len(step) == batch for step in steps[:-1])


@given(layouts, st.data())
def test_the_order_is_the_same_on_any_ranks_and_resumes_anywhere(layout, data):
    dataset, batch, per_epoch, config = unpack(layout)
    ranks, first = data.draw(st.integers(1, batch)), data.draw(st.integers(0, 2 * per_epoch))
    micro, exact = data.draw(st.integers(1, batch)), data.draw(st.booleans())
    alone = joined(steps_of(dataset, batch, 1, 0, first + 5, **config))
    assert joined(steps_of(dataset, batch, ranks, first, 5, micro, exact, **config)) == alone[first:]


def test_the_order_of_released_runs_never_changes():
    steps = joined(steps_of(numbered([9, 14], chunk=4), 6, 1, 3, 2, window=100, seed=7))
    assert steps == [[2, 9, 12, 14, 15], [12, 6, 7, 2, 8, 13]]


def test_files_sorted_by_class_are_mixed_anew_each_epoch():
    steps = steps_of(numbered([3000] * 4, chunk=16), 48, 3, 0, 750, window=30_000)
    assert all(len({sample // 3000 for sample in step}) > 1 for step in joined(steps))
    for rank in range(3):
        shares = [
            {sample for step in steps[first : first + 250] for sample in step[rank]}
            for first in (0, 250, 500)
        ]
        assert all(len(one & other) < 0.5 * len(one) for one, other in itertools.combinations(shares, 2))


def test_a_resume_reads_nothing_of_earlier_steps():
    reads = []
    dataset = numbered([100, 140], chunk=1, reads=reads)
    expected = joined(steps_of(dataset, 12, 1, 0, 20))
    reads.clear()
    batches = feed_of(dataset, BatchShare(12), prefetch=True).batches(0, 7)
    assert next(batches)["x"].tolist() == expected[7]
    batches.close()
    first_epoch = [sample for start, stop in reads for sample in range(start, stop)][: 13 * 12]
    assert not set(first_epoch) & set(itertools.chain(*expected[:7]))


def test_ranks_together_read_each_sample_about_once_and_in_large_pieces():
    for ranks in (1, 3, 7, 8):
        reads = []
        steps_of(
            numbered([30_000, 50_001, 19_999], chunk=64, reads=reads), 200, ranks, 0, 500, window=400_000
        )
        chunks = sum(-(-(stop - start) // 64) for start, stop in reads)
        assert chunks * 64 <= 1.1 * 100_000 and len(reads) < 100_000 / 50


def test_planning_a_billion_samples_for_1024_ranks_needs_no_array_of_that_length():
    tracemalloc.start()
    feed = feed_of(numbered([100_000] * 10_000), BatchShare(65536, ranks=1024, rank=1000))
    batch = next(feed.batches(3, 12_345))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch["x"])) == 64 and peak < 100 << 20


def test_prefetching_runs_ahead_across_epochs_within_its_budget():
    reads = []
    batches = feed_of(numbered([30], reads=reads), BatchShare(10), prefetch=True, memory=600).batches(0, 0)
    next(batches)
    deadline = time.monotonic() + 10
    while sum(stop - start for start, stop in reads) < 50 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    batches.close()
    assert sum(stop - start for start, stop in reads) == 50  # Five batches of 80 bytes fit in 450.


@given(
    st.lists(st.integers(1, 3000), min_size=1, max_size=4),
    st.floats(0.05, 0.9),
    st.integers(0, 9),
    st.sampled_from([1, 64]),
)
def test_a_split_by_fraction_is_a_partition_spread_over_the_files(sizes, fraction, seed, chunk):
    dataset = numbered([*sizes, 40], chunk)
    train, valid = dataset.split(fraction, seed)
    held = valid.gather(np.arange(len(valid)))["x"].tolist()
    rest = list(itertools.chain(*joined(steps_of(train, 500, 1, 0, -(-len(train) // 500)))))
    assert sorted(held + rest) == list(range(len(dataset))) and len(held) == round(len(dataset) * fraction)
    assert np.diff([0, *held, len(dataset)]).max() < 2 / fraction + 12


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 6), st.sampled_from([500, 1 << 30]))
def test_passes_cover_the_data_in_order(count, size, ranks, memory):
    loader = Loader(numbered([count]), DataConfig(prefetch=False, readers=1, memory=memory), 0, False)
    feeds = [PassFeed(loader, size, ranks, rank) for rank in range(ranks)]
    scoring = [ScoringFeed(feed, BatchShare(size, ranks=ranks, rank=feed.rank)) for feed in feeds]
    for _ in range(2):
        steps = zip(*(feed.one_pass() for feed in scoring), strict=True)
        seen = [x for step in steps for own in step for rows, _ in own.micro_batches for x in rows["x"]]
        assert seen == list(range(count))
    dealt = [feed.in_turns() for feed in feeds]
    turns = range(len(dealt[0][1]))
    assert [
        x for turn in turns for batches, own in dealt for _ in range(own[turn]) for x in next(batches)["x"]
    ] == list(range(count))


class Bracketed(str):
    def __add__(self, other):
        return Bracketed(f"({self} {other})")


@given(st.integers(1, 70), st.integers(1, 20))
def test_the_summation_tree_does_not_depend_on_who_holds_the_leaves(count, ranks):
    leaves = [Subtree(index, 1, Bracketed(index)) for index in range(count)]
    owned = [even_part(count, ranks, rank) for rank in range(ranks)]
    partial = [merge_subtrees(leaves[own.start : own.stop]) for own in owned]
    assert [[tree[:2] for tree in trees] for trees in partial] == [cover(own) for own in owned]
    assert merge_subtrees(itertools.chain(*partial)) == merge_subtrees(leaves)
