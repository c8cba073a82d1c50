"""The GPU that a rank trains on, if it has one."""

import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.formats.source import Rows


def own_gpu() -> str | None:
    """Start-up has made all others invisible."""
    return "GPU:0" if tf.config.get_visible_devices("GPU") else None


def way_off_gpu(cluster: Cluster, can_stay: bool = True) -> str:
    """The end of a route's description. `can_stay` is whether the sum is asked of the tensor on its GPU."""
    if not own_gpu() or cluster.size == 1:
        return ""
    link = cluster.backend.gpu_link
    return f", by {link}" if link and can_stay else ", through the host"


def copied_to(device: str, rows: Rows) -> Rows:
    """Text stays on the host, since GPUs have no kernels for it."""
    with tf.device(device):
        return {
            name: tf.identity(values) if values.dtype.kind in "biuf" else values
            for name, values in rows.items()
        }
