"""Sending each rank its micro-batches of a batch that one rank has read."""

from collections.abc import Sequence

import numpy as np

from hvdtrain.cluster import array_messages
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.fitting.batch import BatchLayout


def _encoded(micro_batches: Sequence[MicroBatch]) -> list[np.ndarray]:
    return array_messages.encoded(
        [own for rows, start in micro_batches for own in (np.array(start), *rows.values())]
    )


def _decoded(content: np.ndarray, layout: BatchLayout) -> list[MicroBatch]:
    arrays, count = array_messages.decoded(content), 1 + len(layout.names)
    return [
        MicroBatch(
            dict(zip(layout.names, arrays[first + 1 : first + count], strict=True)), int(arrays[first])
        )
        for first in range(0, len(arrays), count)
    ]


def scattered(
    cluster: Cluster,
    layout: BatchLayout,
    header: Sequence[int],
    by_rank: Sequence[list[MicroBatch]],
    sender: int = 0,
) -> tuple[Sequence[int], list[MicroBatch]]:
    """Returns the sender's header and this rank's micro-batches. Only the sender's `by_rank` counts."""
    if cluster.size == 1:
        return header, by_rank[0]
    if cluster.rank == sender:
        messages = [[] if rank == sender else _encoded(own) for rank, own in enumerate(by_rank)]
        cluster.scatter(header, messages, sender)
        return header, by_rank[sender]
    header, content = cluster.scatter(header, [], sender)
    return header, _decoded(content, layout)
