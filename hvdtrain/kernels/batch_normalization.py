"""BatchNorm in training and its gradient, with the sum and the ReLU that follow it."""

import tensorflow as tf

from hvdtrain.kernels.library import Output, call
from hvdtrain.kernels.rewriting import Rewriting, has_channels_last, is_known

_ACTIVATIONS = {"Relu": 1, "Relu6": 2}
_GRADIENT = "FusedBatchNormGradV3"


def _gradients_of(graph: Rewriting, op: tf.Operation) -> list[tf.Operation] | None:
    """None unless we can serve them all, since what TensorFlow's op keeps for them is its own affair."""
    is_usual = op.get_attr("is_training") and op.get_attr("exponential_avg_factor") == 1
    if not (is_usual and has_channels_last(op) and is_known(*op.inputs[:3])):
        return None
    found = graph.readers(op.outputs[3], _GRADIENT)
    has_other_readers = any(graph.reader_count(kept) > len(found) for kept in op.outputs[3:])
    are_own = all(other.inputs[1] is op.inputs[0] and other.inputs[2] is op.inputs[1] for other in found)
    return found if are_own and not has_other_readers else None


def _after_reshape(graph: Rewriting, tensor: tf.Tensor) -> tf.Tensor:
    reshape = graph.only_reader(tensor, "Reshape")
    return reshape.outputs[0] if reshape and is_known(reshape.outputs[0]) else tensor


def _take_activation_gradient(
    graph: Rewriting, gradient: tf.Tensor, activation: tf.Operation
) -> tf.Tensor | None:
    """The gradient of the activation's output, if `gradient` is that of its input."""
    if gradient.op.type == "Reshape" and graph.reader_count(gradient) == 1:
        gradient = gradient.op.inputs[0]
    gating = gradient.op
    if not graph.is_free(gating, f"{activation.type}Grad") or gating.inputs[1] is not activation.outputs[0]:
        return None
    if graph.reader_count(gradient) > 1:
        return None
    graph.take(gating)
    return gating.inputs[0]


def _replace(graph: Rewriting, op: tf.Operation, gradients: list[tf.Operation]) -> None:
    x, scale, offset = op.inputs[:3]
    result, addend = graph.take_sum(_after_reshape(graph, graph.take(op)))
    if activation := graph.only_reader(result, *_ACTIVATIONS):
        result = graph.take(activation)
    code = _ACTIVATIONS[activation.type] if activation else 0
    of_channels = Output(scale.shape)
    y, mean, variance, inverse_deviation = call(
        "batch_normalization",
        [x, scale, offset] + ([] if addend is None else [addend]),
        [Output(result.shape, -1 if addend is None else 3), of_channels, of_channels, of_channels],
        [code],
        [op.get_attr("epsilon")],
    )
    for old, new in zip((result, *op.outputs[1:3]), (y, mean, variance), strict=True):
        graph.replace(old, new)
    for gradient in gradients:
        of_y, ungated = gradient.inputs[0], None
        if activation and addend is None:  # Then x tells where the activation lets a gradient pass.
            ungated = _take_activation_gradient(graph, of_y, activation)
        found = call(
            "batch_normalization_gradient",
            [of_y if ungated is None else ungated, x, scale, offset, mean, inverse_deviation],
            [Output(x.shape, reuses=0), of_channels, of_channels],
            [0 if ungated is None else code],
        )
        for old, new in zip(gradient.outputs[:3], found, strict=True):
            graph.replace(old, new)


def replace_batch_normalizations(graph: Rewriting) -> None:
    for op in graph.ops("FusedBatchNormV3"):
        if (gradients := _gradients_of(graph, op)) is not None:
            _replace(graph, op, gradients)
