"""Every collective on real ranks, with the limit on a message lowered. Arguments: the backends."""

import sys

import ml_dtypes
import numpy as np

from hvdtrain.cluster import pieces, sums
from hvdtrain.cluster.background_sums import StreamedSums
from hvdtrain.cluster.mpi_transport import MpiTransport
from hvdtrain.cluster.startup import connect

LIMIT = 256


def refuse_large_messages(transport):
    def guarded(collective):
        def call(content, *counts):
            assert max([content.nbytes, *map(sum, counts)]) <= LIMIT, collective
            return collective(content, *counts)

        return call

    for name in ("_sum", "_max", "_broadcast", "_all_gather", "_all_to_all"):
        setattr(transport, name, guarded(getattr(transport, name)))


def check_cluster(cluster):
    rank, ranks = cluster.rank, range(cluster.size)
    values = np.arange(301.0)
    assert np.array_equal(cluster.sum(values + rank), sum(values + other for other in ranks))
    assert np.array_equal(cluster.max(values * rank), values * ranks[-1])
    assert cluster.broadcast([rank] * 400) == [0] * 400
    assert cluster.gather("x" * 300 * rank) == ["x" * 300 * other for other in ranks]
    rows = [np.arange(90 * other).reshape(-1, 3) + other for other in ranks]
    joined = np.concatenate(rows)
    assert np.array_equal(cluster.concatenate(rows[rank], np.array(list(map(len, rows)))), joined)
    assert np.array_equal(cluster.concatenate_on_chief(rows[rank]), joined[:0] if rank else joined)
    messages = [[part.ravel().view(np.uint8)] for part in rows]
    header, own = cluster.scatter([7 - rank], [] if rank else messages)
    assert header == [7] and np.array_equal(own, messages[rank][0])


def check_backend(cluster):
    import tensorflow as tf

    backend, rank, ranks = cluster.backend, cluster.rank, range(cluster.size)
    values = np.arange(301, dtype=np.float32) % 16
    own, total = values + rank, sum(values + other for other in ranks)
    assert np.array_equal(backend.sum_gradients(tf.constant(own)), total)

    assert np.array_equal(sums.tree_sum(backend, [own], [[(other, 1)] for other in ranks], own), total)
    assert np.array_equal(sums.narrow_sum(backend, own, ml_dtypes.bfloat16), total)
    # Only the last rank has much to send, so only the bound tells the others that it takes rounds.
    lengths = [1] * ranks[-1] + [700]
    content = np.repeat(np.arange(cluster.size, dtype=np.uint8) + 10 * rank, lengths[rank])
    received = backend.all_to_all(content, [lengths[rank]] * cluster.size, lengths, 700 * cluster.size)
    assert np.array_equal(received, np.repeat([rank + 10 * other for other in ranks], lengths))
    if isinstance(backend, MpiTransport):
        streamed = StreamedSums(cluster)
        for _ in range(2):
            streamed.start(own)
            streamed.start(own[:5])
            first, second = streamed.finish()
            assert np.array_equal(first, total) and np.array_equal(second, total[:5])


if __name__ == "__main__":
    pieces.MOST_BYTES = LIMIT
    for name in sys.argv[1:]:
        cluster = connect(name)
        refuse_large_messages(cluster.backend)
        check_cluster(cluster)
        check_backend(cluster)
        print(f"{cluster.backend.name} passed on rank {cluster.rank}", flush=True)
