"""What can be shown of the GPU step without a GPU: by the list of kernels, and on logical devices."""

import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import hvdtrain
from hvdtrain.tasks import build
from hvdtrain.train.step import making, tracing, xla
from hvdtrain.train.updaters import by_optimizer
from tests.helpers.toy import compiled_step, fit, train

pytestmark = pytest.mark.usefixtures("tensorflow")

ON_A_SECOND_DEVICE = """
import numpy as np, tensorflow as tf
from hvdtrain.train.step.gpu import copied_to

cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
rows = copied_to("CPU:1", {"x": np.ones(3, np.float32), "text": np.array([b"a"], object)})
assert rows["x"].backing_device.endswith("CPU:1") and isinstance(rows["text"], np.ndarray)
"""


@pytest.mark.slow
def test_numbers_are_copied_to_the_device_and_text_is_not():
    subprocess.run([sys.executable, "-c", ON_A_SECOND_DEVICE], check=True, timeout=120)


def test_one_batch_is_copied_ahead_and_the_run_is_the_same(project, tmp_path, monkeypatch):
    usual = train(project, run_dir=tmp_path / "usual", steps=3)
    copies, copied_to = [], build.copied_to
    monkeypatch.setattr(build, "own_gpu", lambda: "CPU:0")
    monkeypatch.setattr(build, "copied_to", lambda *given: (copies.append(1), copied_to(*given))[1])

    class OneAhead(hvdtrain.Hook):
        def after_step(self, run):
            deadline = time.monotonic() + 20
            while len(copies) <= run.progress.step and time.monotonic() < deadline:
                time.sleep(0.01)
            assert len(copies) == run.progress.step + 1

    ahead = train(project, run_dir=tmp_path / "ahead", steps=3, hooks=[OneAhead()])
    assert ahead["weights_sha256"] == usual["weights_sha256"]


@pytest.mark.slow
def test_no_op_of_the_step_needs_the_host(tmp_path, monkeypatch):
    for module in (tracing, by_optimizer, making):
        monkeypatch.setattr(module, "own_gpu", lambda: "GPU:0")
    monkeypatch.setattr(tracing, "library", lambda: None)
    found = {}

    class Looks(hvdtrain.Hook):
        def after_step(self, run):
            step = run.step
            functions = [
                *compiled_step(run),
                *(own.updater.applier._compiled_update for own in step.updates),
            ]
            found.update(xla=step.xla, ops=set().union(*(function.op_types() for function in functions)))

    layers = keras.layers
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.1), layers.Flatten()]
    model = keras.Sequential([keras.Input((6, 6, 2)), *body, layers.Dense(1)])
    data = np.ones((4, 6, 6, 2), np.float32), np.ones((4, 1), np.float32)
    fit(tmp_path, model, data, hooks=[Looks()], clip_norm=1)

    def runs_on_gpus(op):
        return any(
            kernel.device_type in ("GPU", "DEFAULT") for kernel in get_registered_kernels_for_op(op).kernel
        )

    assert found["xla"] and "Conv2DBackpropFilter" in found["ops"]
    if tf.test.is_built_with_cuda():
        assert not [op for op in found["ops"] if not runs_on_gpus(op)]


@pytest.mark.parametrize(
    ("ops", "on_cpu", "on_gpu"),
    [
        ({"Conv2D"}, False, True),
        ({"Softmax", "Einsum"}, True, True),
        ({"CudnnRNNV3"}, False, False),
        ({"Softmax", "Einsum", "While"}, False, False),
    ],
)
def test_when_xla_is_chosen(ops, on_cpu, on_gpu):
    assert (xla.pays_by_rule(ops, False), xla.pays_by_rule(ops, True)) == (on_cpu, on_gpu)
