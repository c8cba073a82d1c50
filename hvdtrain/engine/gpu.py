"""The GPU that a rank trains on, if it has one."""

import tensorflow as tf

from hvdtrain.data.source import Rows


def own_gpu() -> str | None:
    """Start-up has made all others invisible."""
    return "GPU:0" if tf.config.get_visible_devices("GPU") else None


def copied_to(device: str, rows: Rows) -> Rows:
    """Text stays on the host, since GPUs have no kernels for it."""
    with tf.device(device):
        return {
            name: tf.identity(values) if values.dtype.kind in "biuf" else values
            for name, values in rows.items()
        }
