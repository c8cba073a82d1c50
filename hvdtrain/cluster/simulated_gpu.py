"""The switch that makes a run on the CPU decide everything as it would on a GPU.

A second logical CPU stands in for the device. It shows our choices and our copies, and none of CUDA's.
"""

import os
from contextlib import ExitStack

SWITCH = "HVDTRAIN_SIMULATE_GPU"
SIMULATED_DEVICE = "CPU:1"
_for_ever = ExitStack()


def simulates_gpu() -> bool:
    return os.environ.get(SWITCH, "0") not in ("", "0")


def start_simulation() -> None:
    """Makes the device, puts this thread's work on it, and lets Keras choose XLA as it does on a GPU."""
    import tensorflow as tf

    from hvdtrain.upstream.keras_internals import xla_chosen_as_on_gpu

    (cpu,) = tf.config.list_physical_devices("CPU")
    if not tf.config.get_logical_device_configuration(cpu):
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        _for_ever.enter_context(tf.device(SIMULATED_DEVICE))
        _for_ever.enter_context(xla_chosen_as_on_gpu())
